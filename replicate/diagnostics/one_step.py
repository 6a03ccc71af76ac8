"""Note all that one step computes on its way, from each layer's outputs to the gradients."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, tf_graphs, tf_profiles
from replicate.diagnostics.observations import GRADIENTS, LAYER_OUTPUTS, Observation, dense
from replicate.diagnostics.sides import Side
from replicate.tracing import scratch_traces
from replicate.tracing.tensors import Gradient, Nest
from replicate.util.changes import around


class ForwardPass:
    """A call of the model in training mode."""

    def __init__(self, side: Side, x: Nest) -> None:
        self._template, self._layers = side.template, keras_graphs.layers_in(side.template)
        self._keys: list[list[tuple[str, ...]]] = []
        self._run = _traced(side, lambda: side.call(self._by_layer, x))

    def observe(self, into: Observation) -> None:
        *by_layer, result = self._run()
        for kind, keys, values in zip(
            (LAYER_OUTPUTS, "penalties"), self._keys, by_layer, strict=True
        ):
            for key, value in zip(keys, values, strict=True):
                into.note(kind, key, value, layer=key[0])
        into.note("outputs", "training", result)

    def _by_layer(self, x: Nest) -> Nest:
        with self._recording_layers() as outputs:
            result = keras_calls.call_as_keras_does(self._template, x, True)
        losses = {(layer.name, str(id(layer))): layer.losses for layer in reversed(self._layers)}
        sums = {key: sum(map(_sum, own)) for key, own in losses.items() if own}
        self._keys = [list(outputs), list(sums)]
        return list(outputs.values()), list(sums.values()), result

    @contextlib.contextmanager
    def _recording_layers(self) -> Iterator[dict[tuple[str, ...], list[tf.Tensor]]]:
        """Record each call's outputs, by the layer's name, its id and the number of the call."""
        found: dict[tuple[str, ...], list[tf.Tensor]] = {}
        uses, graph = collections.Counter[int](), tf.compat.v1.get_default_graph()

        def record(
            layer: keras.Layer, call: Callable[..., Nest], /, *args: Nest, **kwargs: Nest
        ) -> Nest:
            outputs = call(*args, **kwargs)
            if tf_graphs.is_tracing(graph):  # not in a loop
                uses[id(layer)] += 1
                found[layer.name, str(id(layer)), str(uses[id(layer)])] = dense(outputs)
            return outputs

        with around("call", self._layers[1:], record):
            yield found


class BackwardPass:
    """A training step, up to its update. With no optimizer it takes a loss of its own."""

    def __init__(self, side: Side, data: Nest, trains: bool) -> None:
        self._side, self._template, self._data = side, side.template, data
        self.updated_within: list[keras.Optimizer] = []  # by functions of the user's own
        self._run = _traced(side, self._step if trains else self._of_mean_square)

    def observe(self, into: Observation) -> None:
        results: list[Nest] = []
        into.nodes = tf_profiles.executed_nodes(lambda: results.extend(self._run()))
        logs, gradients = results
        into.note("loss and metrics", None, logs)
        for position, (key, gradient) in reversed(list(enumerate(gradients))):
            into.note(GRADIENTS, position, gradient, layer=into.layer_of.get(key))

    def _step(self) -> Nest:
        kept: list[tuple[int, Gradient | None]] = []

        def keep(
            _: keras.Optimizer, grads: Sequence[Gradient | None], weights: scratch_traces.Weights
        ) -> None:
            own = weights or self._template.trainable_weights
            kept.extend(zip(map(id, own), grads, strict=True))

        with scratch_traces.updating_by(self._template, keep) as self.updated_within:
            return self._side.step("train_step", self._data), kept

    def _of_mean_square(self) -> Nest:
        template, x = self._template, keras.utils.unpack_x_y_sample_weight(self._data)[0]
        with tf.GradientTape() as tape:
            outputs = dense(keras_calls.call_as_keras_does(template, x, True))
            squares = (tf.square(tf.cast(t, tf.float32)) for t in outputs if t.dtype.is_floating)
            terms = [*map(tf.reduce_mean, squares), *map(_sum, template.losses)]
            loss = sum(terms, tf.zeros(()))
        weights = template.trainable_weights
        return loss, list(zip(map(id, weights), tape.gradient(loss, weights), strict=True))


def _traced(side: Side, function: Callable[[], Nest]) -> Callable[[], Nest]:
    """Trace the function for that side. What is not a tensor comes back as it was."""
    structure = []

    def verified() -> list[Nest]:
        with side.tracing(), side.placed():
            structure.append(function())
        return [leaf for leaf in tf.nest.flatten(structure[-1]) if tf.is_tensor(leaf)]

    concrete = tf.function(verified, autograph=False).get_concrete_function()

    def run() -> Nest:
        results = iter(concrete())
        return tf.nest.map_structure(
            lambda x: next(results) if tf.is_tensor(x) else x, structure[-1]
        )

    return run


def _sum(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tensor, tf.float32))
