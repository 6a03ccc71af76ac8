"""Carry a tensor between devices together with what Keras attaches to it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from replicate._compat import keras_calls, tf_graphs, tf_tapes
from replicate.ir.graph import SmallForm, Value

_SMALL = 2**16  # bytes

# Whatever Keras lets a model take or return: tensors of any kind, in any containers.
Nest: TypeAlias = Any
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


class Carried(NamedTuple):
    """This holds a tensor and its attachments, as plain fields that can be split and joined alike.

    Cross-entropy also finds logits by looking at the op that made its input, so the
    output of such an op travels as that op's input, and is made again on arrival.
    """

    tensor: tf.Tensor | None = None
    mask: tf.Tensor | None = None
    logits: tf.Tensor | None = None
    softmax_of: tf.Tensor | None = None
    sigmoid_of: tf.Tensor | None = None


def pack(structure: Nest, *, logits: bool = True, as_made: bool = False) -> Nest:
    """Turn each tensor into a `Carried`.

    With `as_made`, a tensor that other ops read is not made again, so it stays their source.
    """
    return keras.tree.map_structure(lambda leaf: _pack(leaf, logits, as_made), structure)


def _pack(tensor: Nest, with_logits: bool, as_made: bool) -> Nest:
    if not tf.is_tensor(tensor):
        return tensor
    mask = keras_calls.get_mask(tensor)
    if isinstance(tensor, keras.Variable | tf.Variable):
        tensor = tf.convert_to_tensor(tensor)
    if not with_logits:
        return Carried(tensor, mask)
    logits = keras_calls.get_logits(tensor)
    if logits is None and tf.is_symbolic_tensor(tensor):
        if as_made and tensor.consumers() and tensor.op.type in ("Sigmoid", "Softmax"):
            return Carried(tensor, mask, tensor.op.inputs[0])
        if tensor.op.type == "Softmax":
            return Carried(mask=mask, softmax_of=tensor.op.inputs[0])
        if tensor.op.type == "Sigmoid":
            return Carried(mask=mask, sigmoid_of=tensor.op.inputs[0])
    return Carried(tensor, mask, logits)


def unpack(structure: Nest) -> Nest:
    return keras.tree.traverse(
        lambda node: _unpack(node) if isinstance(node, Carried) else None, structure
    )


def _unpack(carried: Carried) -> Nest:
    tensor = carried.tensor
    if carried.softmax_of is not None:
        tensor = tf.raw_ops.Softmax(logits=carried.softmax_of)
    elif carried.sigmoid_of is not None:
        tensor = tf.sigmoid(carried.sigmoid_of)
    keras_calls.set_mask(tensor, carried.mask)
    keras_calls.set_logits(tensor, carried.logits)
    return tensor


def tensors_in(structure: Nest) -> list[tf.Tensor]:
    """Return the dense tensors in a structure, those inside ragged and sparse ones included."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def tensors_named(graph: tf.Graph, values: Iterable[Value]) -> list[tf.Tensor]:
    """Return the tensors that these values name, less those that only keep ops in order."""
    return [graph.get_tensor_by_name(value.name) for value in values if not value.is_control]


def small_form(tensor: tf.Tensor) -> SmallForm | None:
    """Return the tensor's shape and type, if a copy of it takes about as long as one of nothing."""
    is_number = tensor.dtype.is_floating or tensor.dtype in (tf.int32, tf.int64)
    if not is_number or not 0 < (tensor.shape.num_elements() or 0) * tensor.dtype.size <= _SMALL:
        return None
    return tuple(tensor.shape), tensor.dtype.name


def map_tensors(function: Callable[..., Nest], *structures: Nest) -> Nest:
    """Map as `map_structure` does, but pass over the leaves that are not tensors."""
    return tf.nest.map_structure(
        lambda *leaves: function(*leaves) if tf.is_tensor(leaves[0]) else leaves[0], *structures
    )


def filled(structure: Nest, tensors: Iterable[tf.Tensor]) -> Nest:
    """Return the structure with other tensors, given in the order of `tensors_in`."""
    remaining = iter(tensors)

    def fill(leaf: Nest) -> Nest:
        if not tf.is_tensor(leaf) and not isinstance(leaf, tf_graphs.CompositeTensor):
            return leaf
        made = tf.nest.map_structure(lambda _: next(remaining), leaf, expand_composites=True)
        if isinstance(leaf, tf.SparseTensor):
            made.set_shape(leaf.shape)
        return made

    return tf.nest.map_structure(fill, structure)


def placeholder_for(spec: tf.TypeSpec) -> Nest:
    return tf.nest.map_structure(
        lambda part: tf.compat.v1.placeholder(part.dtype, part.shape), spec, expand_composites=True
    )


def leading_size(tensor: Nest) -> int | tf.Tensor:
    """Return the length of the first axis, as an int if it is known, or else as a tensor."""
    if tensor.shape[0] is not None:
        return int(tensor.shape[0])
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.nrows(tf.int32)
    return tf.shape(tensor)[0]


def local(tensor: tf.Tensor) -> tf.Tensor:
    """Capture the tensor in the graph at hand.

    The gradient of a conditional, a loop or a function can read only its own graph's tensors.
    """
    if tf.executing_eagerly() or tensor is None:
        return tensor
    if tf.is_symbolic_tensor(tensor) and tf_graphs.is_tracing(tensor.graph):
        return tensor
    with tf_tapes.stop_recording():
        return tf.compat.v1.get_default_graph().capture(tensor)
