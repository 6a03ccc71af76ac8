"""Find the calls of layers that a model's own step makes. Nothing runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate._compat import keras_calls
from replicate.parameters import layer_traits
from replicate.tracing import scratch_traces, trace
from replicate.tracing.tensors import Nest, filled, tensors_in
from replicate.util.changes import around


class LayerCall(NamedTuple):
    layer: keras.Layer
    arguments: tuple[Sequence[Nest], dict[str, Nest]]

    @property
    def specs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors_in(self.arguments)]

    def again(self, tensors: Sequence[tf.Tensor]) -> Nest:
        args, kwargs = filled(self.arguments, tensors)
        return self.layer(*args, **kwargs)


def made_by(model: keras.Model, step: str, data: Nest, device: str) -> list[LayerCall]:
    """Return the step's outermost calls of layers that have weights. It builds no optimizer."""
    made: list[LayerCall] = []
    ongoing: list[keras.Layer] = []

    def record(
        layer: keras.Layer, call: Callable[..., Nest], /, *args: Nest, **kwargs: Nest
    ) -> Nest:
        if not ongoing and layer.weights and not keras_calls.in_symbolic_scope():
            made.append(LayerCall(layer, (args, kwargs)))
        ongoing.append(layer)
        try:
            return call(*args, **kwargs)
        finally:
            ongoing.pop()

    def traced(data: Nest) -> None:
        made.clear()  # A trace that builds layers is followed by another.
        with tf.device(device), trace.inside(), scratch_traces.updating_by(model, lambda *_: None):
            getattr(model, step)(data)

    layers = layer_traits.own_layers(model)[1:]
    with scratch_traces.uncached(model), around("call", layers, record):
        try:
            tf.function(traced, autograph=False).get_concrete_function(data)
        except Exception as error:  # the model's own code, which may raise anything
            raise trace.as_untraceable(error, model) from error
    return made
