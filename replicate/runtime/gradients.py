"""Add up the parts of a gradient, keeping sparse ones sparse.

Keras's optimizers square sparse values before adding duplicates. So the sum must list
each row as often as one device's gradient would.
"""

import enum
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class Lookup(enum.Enum):
    """How the rows that a slice reads from a table relate to those of the other slices."""

    BY_ROW = enum.auto()  # each row of the batch makes its own look-ups
    SAME = enum.auto()  # every slice reads the same ones, such as a table of distances
    DISTINCT = enum.auto()  # each is read once, however many rows want it


class SharedRows(tf.IndexedSlices):
    """The gradient of look-ups that one device makes once, and here every slice made."""

    reader: Any = None
    lookup = Lookup.SAME

    @classmethod
    def of(cls, gradient: tf.IndexedSlices, reader: Any, lookup: Lookup) -> tf.IndexedSlices:
        if lookup is Lookup.BY_ROW:
            return gradient
        marked = cls(gradient.values, gradient.indices, gradient.dense_shape)
        marked.reader, marked.lookup = reader, lookup
        return marked


def add_up(parts: Sequence[Any]) -> Any:
    parts = merge_shared_rows(parts)
    if len(parts) < 2:
        return parts[0] if parts else None
    if all(isinstance(part, tf.IndexedSlices) for part in parts):
        return _side_by_side(parts)
    return tf.add_n([tf.convert_to_tensor(part) for part in parts])


def merge_shared_rows(parts: Sequence[Any]) -> list[Any]:
    groups: dict[Any, list[SharedRows]] = {}
    for part in parts:
        if isinstance(part, SharedRows):
            groups.setdefault(part.reader, []).append(part)
    others = [part for part in parts if not isinstance(part, SharedRows)]
    return others + [_merge(group) for group in groups.values()]


def _merge(group: list[SharedRows]) -> tf.IndexedSlices:
    first = group[0]
    if first.lookup is Lookup.SAME:
        values, indices = tf.add_n([part.values for part in group]), first.indices
    else:
        listed = _side_by_side(group)
        indices, positions = tf.unique(listed.indices)
        values = tf.math.unsorted_segment_sum(listed.values, positions, tf.size(indices))
    merged = tf.IndexedSlices(values, indices, first.dense_shape)
    return SharedRows.of(merged, first.reader, first.lookup)


def _side_by_side(parts: Sequence[tf.IndexedSlices]) -> tf.IndexedSlices:
    return tf.IndexedSlices(
        tf.concat([part.values for part in parts], 0),
        tf.concat([tf.cast(part.indices, parts[0].indices.dtype) for part in parts], 0),
        parts[0].dense_shape,
    )
