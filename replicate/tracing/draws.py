"""Give each slice its own stream of random numbers, from seeds made outside any subgraph.

Every subgraph can then run again to the same result, and every process draws the same numbers for
what they all compute.
"""

import tensorflow as tf

from replicate._compat import tf_graphs

# Far apart, so that no slice's stream is that of a layer with a neighbouring seed.
_STRIDE = 982_451_653
_STATELESS_TWINS = {
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


def seed_inside(graphs: list[tf.Graph], state: tf.Tensor, stream: tf.Tensor) -> tf.Tensor:
    """Return a generator's state for a loop or a conditional, whose ops cannot be edited later."""
    turn = tf.zeros_like(stream)
    for graph in filter(tf_graphs.is_loop, graphs):  # traced once, yet each turn needs new numbers
        turn = (turn + tf.cast(tf_graphs.loop_counter(graph), stream.dtype) + 1) * _STRIDE
    return state + tf.cast(tf.stack([stream * _STRIDE, turn]), state.dtype)


def on_stream(state: tf.Tensor, stream: int) -> tf.Tensor:
    """Return a generator's state, moved to that stream."""
    return state + tf.cast(tf.constant([stream * _STRIDE, 0], tf.int64), state.dtype)


def give_own_stream(op: tf.Operation, stream: tf.Tensor) -> None:
    """Move the op's seed to the slice's stream. The first slice keeps the seed of one device."""
    names = [argument.name for argument in op.op_def.input_arg]
    position = names.index("key" if "key" in names else "seed")
    seed = op.inputs[position]
    signed = tf.bitcast(seed, tf.int64) if seed.dtype == tf.uint64 else seed
    moved = signed + tf.cast(stream * _STRIDE, signed.dtype)
    tf_graphs.set_input(op, position, tf.bitcast(moved, tf.uint64) if signed is not seed else moved)


def stateless_twin(op: tf.Operation, seed: tf.Tensor) -> tf.Tensor | None:
    """Draw what one of `tf.random`'s ops draws, from `seed`.

    Return None if no stateless op does that.
    """
    given, dtype = list(op.inputs), op.outputs[0].dtype
    if op.type in _STATELESS_TWINS:
        return getattr(tf.raw_ops, _STATELESS_TWINS[op.type])(
            shape=given[0], seed=seed, dtype=dtype
        )
    if op.type == "RandomUniformInt":
        return tf.random.stateless_uniform(given[0], seed, *given[1:], dtype=dtype)
    if op.type == "Multinomial":
        return tf.random.stateless_categorical(*given, seed, dtype)
    if op.type == "RandomShuffle":
        keys = tf.raw_ops.StatelessRandomUniform(shape=tf.shape(given[0])[:1], seed=seed)
        return tf.stop_gradient(tf.gather(given[0], tf.argsort(keys)))
    if op.type in ("RandomGamma", "RandomPoissonV2"):
        shape = tf.concat([tf.cast(given[0], tf.int32), tf.shape(given[1])], 0)
        draw = tf.random.stateless_gamma if "Gamma" in op.type else tf.random.stateless_poisson
        return draw(shape, seed, given[1], dtype=dtype)
    return None
