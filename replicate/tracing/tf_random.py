"""Make `tf.random`'s draws from a seed that can be saved.

Their own kernels each keep a stream, which no backup can hold and no slice can take a part of.
"""

import random
import weakref
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_variables, tf_seeds
from replicate.tracing import draws
from replicate.tracing.draws import Draw, Numbers

NAME = "tf_random_state"
_BITS = 31  # XLA and TensorFlow read a seed alike only if it is a positive int32.

_STATELESS = {
    "Multinomial": draws.CATEGORICAL,
    "ParameterizedTruncatedNormal": "StatelessParameterizedTruncatedNormal",
    "RandomGamma": "StatelessRandomGammaV3",
    "RandomPoissonV2": "StatelessRandomPoisson",
    "RandomShuffle": draws.UNIFORM,
    "RandomStandardNormal": draws.NORMAL,
    "RandomUniform": draws.UNIFORM,
    "RandomUniformInt": draws.INTEGERS,
    "TruncatedNormal": draws.TRUNCATED,
}
_states: weakref.WeakKeyDictionary[object, keras.Variable] = weakref.WeakKeyDictionary()


def state() -> keras.Variable:
    """Return the variable that holds a key and a count of draws. `set_seed` starts a new one."""
    seeding, seed = tf_seeds.latest_seeding()
    if seeding not in _states:
        first = np.array([_key_of(seed), 0], "int64")
        _states[seeding] = keras_variables.of_no_model(first, NAME)
    return _states[seeding]


def _key_of(seed: int | None) -> int:
    """Scramble the seed, or the numbers would be those of a layer that was given the same one."""
    return random.Random(None if seed is None else int(seed)).getrandbits(_BITS)


def has_twin(op: tf.Operation) -> bool:
    return op.type in _STATELESS


def advanced(value: tf.Tensor) -> tf.Tensor:
    return value + tf.constant([0, 1], tf.int64)


class Twins:
    """This makes, for each of `tf.random`'s ops, a stateless one that draws the same kind."""

    def __init__(self) -> None:
        self._earlier: dict[tuple[tf.Graph, int, int], tuple[tf.Operation, tf.Tensor]] = {}

    def of(
        self,
        op: tf.Operation,
        inputs: list[tf.Tensor],
        take_state: Callable[[], tf.Tensor],
        numbers: Numbers = Numbers.PLAIN,
    ) -> tf.Tensor:
        """`take_state` returns the state's value, and advances it."""
        seed, dtype = self._seed(op, take_state), op.outputs[0].dtype
        kind = _STATELESS[op.type]
        if op.type == "Multinomial":
            arguments = dict(logits=inputs[0], num_samples=inputs[1], output_dtype=dtype, seed=seed)
        elif op.type == "ParameterizedTruncatedNormal":
            # These have an entry for each position along the first axis.
            shape = [-1, *[1] * (op.outputs[0].shape.rank - 1)]
            given = (tf.reshape(each, shape) for each in inputs[1:])
            arguments = dict(zip(("means", "stddevs", "minvals", "maxvals"), given, strict=True))
            arguments |= dict(shape=inputs[0], seed=seed)
        elif op.type == "RandomPoissonV2":
            arguments = dict(shape=_for_each(*inputs), lam=inputs[1], dtype=dtype, seed=seed)
        else:
            arguments = _keyed(seed) | _arguments(op, inputs)
        made = Draw(kind, arguments).made(numbers)
        if op.type == "RandomShuffle":
            made = tf.stop_gradient(tf.gather(inputs[0], tf.argsort(made)))
        made.set_shape(op.outputs[0].shape)
        return made

    def _seed(self, op: tf.Operation, take_state: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Ops of one graph that have equal seeds draw alike, as for an image and its mask."""
        key = op.graph, op.get_attr("seed"), op.get_attr("seed2")
        first, seed = self._earlier.get(key, (op, None))
        if first is op or not any(key[1:]):
            seed = tf.cast(take_state() % 2**_BITS, tf.int32)
            if key[1] == tf_seeds.OF_THE_OP_ALONE:
                seed = tf.stack([_key_of(key[2]), seed[1]])
            self._earlier[key] = op, seed
        return seed


def _keyed(seed: tf.Tensor) -> dict[str, object]:
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    return dict(key=key, counter=counter, alg=tf.random.Algorithm.PHILOX.value)


def _arguments(op: tf.Operation, inputs: list[tf.Tensor]) -> dict[str, object]:
    if op.type == "RandomShuffle":
        return dict(shape=tf.shape(inputs[0])[:1], dtype=tf.float32)
    if op.type == "RandomGamma":
        shape = _for_each(*inputs)
        return dict(shape=shape, alpha=tf.broadcast_to(inputs[1], shape))
    if op.type == "RandomUniformInt":
        return dict(shape=inputs[0], minval=inputs[1], maxval=inputs[2])
    return dict(shape=inputs[0], dtype=op.outputs[0].dtype)


def _for_each(shape: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    """Return the shape of so many draws for each of the parameters."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameters)], 0)
