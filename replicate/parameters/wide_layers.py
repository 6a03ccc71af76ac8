"""Recognise the layers whose matrix is too large for a GPU, and say how to cut it into blocks.

A matrix is cut along an axis of the layer's output. Each block of the output then comes from one
block of the matrix, by the layer's own arithmetic.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import layers

from replicate.parameters import layer_traits

_ALIGNMENT = 16  # A block of so many columns begins where TensorFlow can share its memory.


class Capacity(NamedTuple):
    """The memory of the smallest GPU, in bytes."""

    total: int
    cuts: bool = True  # whether a matrix that is too large for it may be cut into blocks

    @property
    def largest_whole(self) -> int:
        """Return the size above which a weight is cut.

        It is a power of two, so that a little more or less free memory does not change the cut.
        """
        return 1 << max(self.total.bit_length() - 3, 0)

    @property
    def block(self) -> int:
        return max(self.largest_whole // 4, 1)


UNLIMITED = Capacity(2**62)


class Cut(NamedTuple):
    # The matrix comes first. Others, such as the bias, are cut with it. Each has its axis.
    weights: list[tuple[keras.Variable, int]]
    output_axis: int  # Axes are counted from the end.
    lengths: list[int]
    size: int  # These are the matrix's bytes in its arithmetic, which makes floats of int8.


def cut_of(layer: keras.Operation, kwargs: Mapping[str, object], capacity: Capacity) -> Cut | None:
    """Return the cut for this call of the layer, or None if it needs none, or cannot have one."""
    if not isinstance(layer, layers.Dense | layers.EinsumDense | layers.Embedding):
        return None
    # A user's own `call` or `kernel` may mix the outputs that the blocks keep apart.
    is_known = capacity.cuts and not layer_traits.own_methods(layer)
    if not is_known or layer.quantization_mode not in (None, "int8"):
        return None
    weights = {weight.name: weight for weight in layer.weights}
    axes, output_axis = _axes(layer, weights, bool(kwargs.get("reverse")))
    if not axes:
        return None
    (matrix, axis), *companions = ((weights[n], a) for n, a in axes.items() if n in weights)
    # The gradient of a product with int8 weights makes floats of them.
    item = max(tf.as_dtype(matrix.dtype).size, tf.as_dtype(layer.compute_dtype).size)
    size, length = math.prod(matrix.shape) * item, matrix.shape[axis]
    if size <= capacity.largest_whole or length == 1:
        return None
    step = max(length * capacity.block // size, 1)
    step -= step % _ALIGNMENT if step > _ALIGNMENT else 0
    lengths = [min(step, length - start) for start in range(0, length, step)]
    companions = [(v, a) for v, a in companions if len(v.shape) >= -a and v.shape[a] == length]
    return Cut([(matrix, axis), *companions], output_axis, lengths, size)


def _axes(
    layer: keras.Layer, weights: Mapping[str, keras.Variable], reverse: bool
) -> tuple[dict[str, int], int]:
    """Return the axis to cut in the matrix and in each other weight, and then in the output."""
    if isinstance(layer, layers.Embedding):
        if "reverse_embeddings" in weights:
            return {"reverse_embeddings": -1, "reverse_embeddings_scale": -1} if reverse else {}, -1
        tied = {"embeddings": -2, "embeddings_scale": -1, "lora_embeddings_a": -2}
        return tied if reverse and "embeddings" in weights else {}, -1
    if "kernel" not in weights:
        return {}, -1
    equation = getattr(layer, "equation", "ab,bc->ac")
    given, kernel, output = equation.replace("->", ",").split(",")
    free = [
        i - len(kernel) for i, label in enumerate(kernel) if label in output and label not in given
    ]
    if not free or output.endswith("..."):
        return {}, -1
    axis = max(free, key=weights["kernel"].shape.__getitem__)
    output_axis = output.index(kernel[axis]) - len(output)
    adapter = {"lora_kernel_b": -1} if axis == -1 else {"lora_kernel_a": axis}
    axes = {"kernel": axis, "bias": output_axis, "kernel_scale": output_axis}
    return axes | adapter, output_axis
