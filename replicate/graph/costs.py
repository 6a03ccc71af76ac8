"""Estimates, from shapes alone, of what a call costs for one row."""

import math
from typing import Any

import keras
import tensorflow as tf

from replicate.graph.program import Call, Slot

UNKNOWN_LENGTH = 32  # stands for an axis of any length
# Reading or writing one value takes about as long as this many multiply-adds (ResNet50, on a CPU).
_WORK_PER_VALUE = 20


def elements(slot: Slot) -> int:
    shape = (slot.shape or ())[1 if slot.has_rows else 0 :]
    return math.prod(UNKNOWN_LENGTH if size is None else size for size in shape)


def row_bytes(slot: Slot) -> int:
    return elements(slot) * tf.as_dtype(slot.dtype or "float32").size


def weight_bytes(weights: Any) -> int:
    return sum(math.prod(weight.shape) * tf.as_dtype(weight.dtype).size for weight in weights)


def work(call: Call) -> int:
    """Multiply-adds: every matrix is applied at every position, and attention at every pair."""
    if call.is_plumbing:
        return 0
    layer = call.operation
    tensors = [slot for slot in call.inputs + call.outputs if slot.shape]
    if not tensors:
        return 0
    is_convolution = hasattr(layer, "strides") and not isinstance(layer, keras.layers.RNN)
    pick = min if is_convolution else max  # a stride skips positions
    positions = pick(_positions(slot, layer) for slot in tensors)
    matrices = [weight for weight in getattr(layer, "weights", []) if len(weight.shape) > 1]
    total = positions * sum(math.prod(matrix.shape) for matrix in matrices)
    if isinstance(layer, keras.layers.MultiHeadAttention | keras.layers.GroupQueryAttention):
        total += 2 * positions * elements(tensors[0])
    passes = 4 if "Normalization" in type(layer).__name__ else 1
    return total + passes * _WORK_PER_VALUE * sum(map(elements, tensors))


def memory(call: Call, rows: int) -> int:
    """The weights, their gradients, and the outputs that the backward pass needs."""
    if call.is_plumbing:
        return 0
    weights = weight_bytes(getattr(call.operation, "weights", []))
    return 2 * weights + rows * sum(map(row_bytes, call.outputs))


def _positions(slot: Slot, layer: Any) -> int:
    channels = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
    width = slot.spec.shape[channels] if len(slot.spec.shape) > 1 else 1
    return max(elements(slot) // (width or UNKNOWN_LENGTH), 1)
