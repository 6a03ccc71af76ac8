"""Trace a wide layer as one call for each block of its matrix.

So LoRA and int8 need no code of ours. The split is an ordinary op, whose gradient joins the parts.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from replicate.ir.parameters import Block
from replicate.parameters.wide_layers import Cut
from replicate.tracing.tensors import Nest
from replicate.tracing.variables import Variables
from replicate.util.changes import Scope, overridden


class Blocks:
    """This holds the blocks of one trace. The host cuts them, and they travel as weights do."""

    def __init__(self, graph: tf.Graph, variables: Variables, on_host: Callable[[], Scope]) -> None:
        self._graph, self._variables, self._on_host = graph, variables, on_host
        self._made: dict[str, Sequence[tf.Tensor]] = {}
        self.found: dict[str, Block] = {}  # by the tensor's name
        # The position at which each block is first used, by its variable's id and its number
        self.starts: dict[tuple[int, int], int] = {}
        self.largest = 0  # the size of the largest cut

    def call(self, layer: keras.Layer, cut: Cut, call: Callable[[], Nest]) -> Nest:
        """Call the layer on each block, join the results, and then apply its activation."""
        wholes = [self._variables.get_current_value(variable) for variable, _ in cut.weights]
        if not all(tf.is_symbolic_tensor(t) and t.op.type == "Placeholder" for t in wholes):
            return call()  # The call has assigned one, or needs the variable itself.
        keys, activation = [id(v) for v, _ in cut.weights], getattr(layer, "activation", None)
        pairs = zip(wholes, cut.weights, strict=True)
        columns = [self._split(whole, axis, cut.lengths) for whole, (_, axis) in pairs]
        self.largest, parts = max(self.largest, cut.size), []
        for number, blocks in enumerate(zip(*columns, strict=True)):
            self.starts.setdefault((keys[0], number), self._graph.num_operations())
            own: dict[str, object] = {"activation": keras.activations.linear} if activation else {}
            if "kernel_shape" in vars(layer):  # The gradient of an int8 product reads it.
                own["kernel_shape"] = tuple(blocks[0].shape)
            with (
                self._variables.showing(dict(zip(keys, blocks, strict=True))),
                overridden(layer, **own),
            ):
                parts.append(call())
        joined = tf.concat(parts, cut.output_axis)
        return activation(joined) if activation else joined

    def _split(self, whole: tf.Tensor, axis: int, lengths: list[int]) -> Sequence[tf.Tensor]:
        if whole.name not in self._made:
            axis, start = axis % whole.shape.rank, 0
            with self._on_host():
                self._made[whole.name] = tf.split(whole, lengths, axis)
            for tensor in self._made[whole.name]:
                self.found[tensor.name] = Block(whole.name, tuple(whole.shape), axis, start)
                start += tensor.shape[axis]
        return self._made[whole.name]
