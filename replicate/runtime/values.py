"""Carry a tensor between devices together with what Keras attaches to it."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from replicate import private


class Carried(NamedTuple):
    """A tensor and its attachments, as plain fields that can be split and joined alike.

    Cross-entropy also finds logits by looking at the op that made its input, so the
    output of such an op travels as that op's input, and is made again on arrival.
    """

    tensor: Any = None
    mask: Any = None
    logits: Any = None
    softmax_of: Any = None
    sigmoid_of: Any = None


def pack(structure: Any, *, logits: bool = True) -> Any:
    return keras.tree.map_structure(lambda leaf: _pack(leaf, logits), structure)


def _pack(tensor: Any, with_logits: bool) -> Any:
    if not tf.is_tensor(tensor):
        return tensor
    mask = private.get_mask(tensor)
    if isinstance(tensor, keras.Variable | tf.Variable):
        tensor = tf.convert_to_tensor(tensor)
    if not with_logits:
        return Carried(tensor, mask)
    logits = private.get_logits(tensor)
    if logits is None and tf.is_symbolic_tensor(tensor):
        if tensor.op.type == "Softmax":
            return Carried(mask=mask, softmax_of=tensor.op.inputs[0])
        if tensor.op.type == "Sigmoid":
            return Carried(mask=mask, sigmoid_of=tensor.op.inputs[0])
    return Carried(tensor, mask, logits)


def unpack(structure: Any) -> Any:
    return keras.tree.traverse(
        lambda node: _unpack(node) if isinstance(node, Carried) else None, structure
    )


def _unpack(carried: Carried) -> Any:
    tensor = carried.tensor
    if carried.softmax_of is not None:
        tensor = tf.raw_ops.Softmax(logits=carried.softmax_of)
    elif carried.sigmoid_of is not None:
        tensor = tf.sigmoid(carried.sigmoid_of)
    private.set_mask(tensor, carried.mask)
    private.set_logits(tensor, carried.logits)
    return tensor


def tensors_in(structure: Any) -> list[Any]:
    """The dense tensors in a structure, those inside ragged and sparse ones included."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def map_tensors(function: Any, *structures: Any, expand_composites: bool = False) -> Any:
    """As `map_structure`, passing over the leaves that are not tensors."""
    mapped = tf.nest.map_structure(
        lambda *leaves: function(*leaves) if tf.is_tensor(leaves[0]) else leaves[0],
        *structures,
        expand_composites=expand_composites,
    )
    if expand_composites:
        tf.nest.map_structure(_restore_sparse_shape, mapped, structures[0])
    return mapped


def _restore_sparse_shape(rebuilt: Any, original: Any) -> None:
    if isinstance(rebuilt, tf.SparseTensor):
        rebuilt.set_shape(original.shape)
