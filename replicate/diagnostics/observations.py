"""Hold the numbers that one side of a comparison has computed."""

from collections.abc import Hashable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.parameters import layer_traits
from replicate.tracing.tensors import Nest, tensors_in

LAYER_OUTPUTS, GRADIENTS, CHANGES = "layer outputs", "gradients", "changes in weights"


class Observed(NamedTuple):
    kind: str
    layer: str | None
    numbers: np.ndarray
    resolution: float = 0.0  # Smaller differences come of storing the numbers.


class Observation:
    def __init__(self, template: keras.Model) -> None:
        self.values: dict[Hashable, Observed] = {}  # in the order in which a difference spreads
        self.nodes: list[tf.compat.v1.NodeDef] = []  # that a training step ran
        self.layer_of = {  # by each variable's id
            id(variable): layer.name
            for layer in keras_graphs.layers_in(template)
            for variable in layer_traits.variables_of(layer)
        }

    def note(self, kind: str, key: Hashable, value: Nest, layer: str | None = None) -> None:
        for position, tensor in enumerate(dense(value)):
            self.values[kind, key, position] = Observed(kind, layer, _numbers(tensor))

    def note_change(
        self, kind: str, variable: keras.Variable, old: np.ndarray, new: np.ndarray, steps: int
    ) -> None:
        if (dtype := tf.as_dtype(variable.dtype)) == tf.string:
            return
        is_same = np.array_equal(old, new)  # A large model may be nearly all frozen.
        change = np.broadcast_to(0.0, np.shape(old)) if is_same else _numbers(new) - _numbers(old)
        resolution = 0.0 if is_same else steps * epsilon(dtype) * magnitude(_numbers(old))
        layer = self.layer_of.get(id(variable))
        self.values[kind, id(variable)] = Observed(kind, layer, change, resolution)


def epsilon(dtype: tf.DType) -> float:
    """Return the gap between 1 and the next number of that type. Whole numbers have none."""
    return {tf.bfloat16: 2**-7, tf.float16: 2**-10}.get(dtype, 2**-23 * dtype.is_floating)


def magnitude(numbers: np.ndarray) -> float:
    """Return the root mean square."""
    squares = np.square(np.abs(numbers), dtype="float64")
    return float(np.sqrt(squares.sum() / max(squares.size, 1)))


def dense(structure: Nest) -> list[tf.Tensor]:
    """Return the numbers in a structure, as dense tensors."""

    def convert(leaf: Nest) -> tf.Tensor | None:
        if isinstance(leaf, tf.RaggedTensor):
            return leaf.flat_values
        if isinstance(leaf, tf.SparseTensor):
            return leaf.values
        return tf.convert_to_tensor(leaf) if tf.is_tensor(leaf) else None

    found = tensors_in([convert(leaf) for leaf in tf.nest.flatten(structure)])
    return [tensor for tensor in found if tensor.dtype != tf.string]


def _numbers(tensor: tf.Tensor | np.ndarray) -> np.ndarray:
    array = np.asarray(tensor)
    return array if np.iscomplexobj(array) or array.dtype == "float64" else array.astype("float32")
