"""Emit changes of placement, within this process and then among the processes."""

import math
from collections.abc import Sequence

import tensorflow as tf

from replicate.emit.process_group import ProcessGroup
from replicate.emit.slices import Slices
from replicate.ir.graph import Transfer, Value, Way

_FLOAT16_OVERFLOW = 65520.0  # the least number that rounds to infinity


def scatter(
    transfer: Transfer, tensors: list[tf.Tensor], slices: Slices, parts: Sequence[int], pin: bool
) -> list[tf.Tensor]:
    """Cut out the parts for those slices.

    With `pin` a split makes new tensors, in pinned memory.
    """
    found = []
    for tensor, axis in zip(tensors, _axes(transfer), strict=True):
        if transfer.way is Way.SPLIT:
            found += slices.split(tensor, axis, pin, parts)
        elif transfer.way is Way.UNSTACK:
            found += slices.without_borrowed(slices.unstack(tensor))
        else:
            found += slices.without_borrowed(slices.split(tensor, axis, pin))
    return found


def merge(
    transfer: Transfer, tensors: list[tf.Tensor], slices: Slices, process_group: ProcessGroup
) -> list[tf.Tensor]:
    axes = _axes(transfer)
    count = len(tensors) // len(axes)
    groups = [tensors[start : start + count] for start in range(0, len(tensors), count)]
    if transfer.way is not Way.SUM:
        return list(map(slices.join, groups, axes))
    totals = list(map(tf.add_n, groups))
    return totals if process_group.count > 1 else list(map(_overflowed, totals, transfer.outputs))


def exchange(
    transfer: Transfer, tensors: list[tf.Tensor], process_group: ProcessGroup
) -> list[tf.Tensor]:
    if transfer.way is Way.SUM:
        return list(map(_overflowed, process_group.total(tensors), transfer.outputs))
    if transfer.way is Way.BROADCAST:
        own = list(map(tf.zeros_like, tensors)) if process_group.index else tensors
        return process_group.total(own)
    parts = zip(*process_group.gather(tensors), strict=True)
    return [tf.concat(own, axis) for own, axis in zip(parts, _axes(transfer), strict=True)]


def _axes(transfer: Transfer) -> list[int]:
    return [node.move.axis for node in transfer.nodes if node.move]


def _overflowed(total: tf.Tensor, value: Value) -> tf.Tensor:
    """Make a gradient infinite where one device's would be, since it makes that in float16.

    XLA would skip a cast to float16 and back.
    """
    if not (value.parameter and value.parameter.overflows):
        return total
    return tf.where(tf.abs(total) < _FLOAT16_OVERFLOW, total, total * math.inf)
