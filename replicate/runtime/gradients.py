"""Add up the parts of a gradient, keeping sparse ones sparse."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class SameRows(tf.IndexedSlices):
    """The gradient of a look-up that every slice makes alike, such as one of positions.

    One device looks those rows up once. Keras's optimizers square sparse values before
    adding duplicates, so the slices' values must be added here, not listed side by side.
    """

    lookup: Any = None

    @classmethod
    def of(cls, gradient: tf.IndexedSlices, values: Any, lookup: Any) -> "SameRows":
        marked = cls(values, gradient.indices, gradient.dense_shape)
        marked.lookup = lookup
        return marked


def merge_same_rows(parts: Sequence[Any]) -> list[Any]:
    groups: dict[Any, list[SameRows]] = {}
    for part in parts:
        if isinstance(part, SameRows):
            groups.setdefault(part.lookup, []).append(part)
    return [part for part in parts if not isinstance(part, SameRows)] + [
        SameRows.of(group[0], tf.add_n([part.values for part in group]), lookup)
        for lookup, group in groups.items()
    ]


def add_up(parts: Sequence[Any]) -> Any:
    parts = merge_same_rows(parts)
    if len(parts) < 2:
        return parts[0] if parts else None
    if not all(isinstance(part, tf.IndexedSlices) for part in parts):
        return tf.add_n([tf.convert_to_tensor(part) for part in parts])
    return tf.IndexedSlices(
        tf.concat([part.values for part in parts], 0),
        tf.concat([tf.cast(part.indices, parts[0].indices.dtype) for part in parts], 0),
        parts[0].dense_shape,
    )
