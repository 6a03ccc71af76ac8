"""Split a batch into slices, and join the slices' results."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def slice_sizes(rows: Any, replicas: int, micro_batches: int = 1) -> list[Any]:
    """Rows in each slice, replica by replica. Slices differ by one row at most; so do replicas."""
    count = replicas * micro_batches
    return [
        (rows + (count - 1 - micro_batch * replicas - replica)) // count
        for replica in range(replicas)
        for micro_batch in range(micro_batches)
    ]


def leading_size(tensor: Any) -> Any:
    """The length of the first axis: an int when it is known, else a tensor."""
    if tensor.shape[0] is not None:
        return int(tensor.shape[0])
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.nrows(tf.int32)
    return tf.shape(tensor)[0]


def _at_least_one(count: Any) -> Any:
    return max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)


def _at_most_one(count: Any) -> Any:
    return min(count, 1) if isinstance(count, int) else tf.minimum(count, 1)


class Slices:
    """How one batch is divided, and which of its slices this process computes.

    No op should see an empty tensor: it aborts cuDNN, and gives NaN statistics. So a
    slice with no rows borrows the batch's first row, and has a share of zero.
    """

    def __init__(
        self, rows: Any, replicas: int, micro_batches: int = 1, own: range | None = None
    ) -> None:
        self.rows = rows
        self.sizes = slice_sizes(rows, replicas, micro_batches)
        own = own or range(replicas)
        self.own = range(own.start * micro_batches, own.stop * micro_batches)

    @functools.cached_property
    def shares(self) -> list[Any]:
        """The fraction of the batch in each own slice."""
        rows = tf.cast(_at_least_one(self.rows), tf.float64)
        return [tf.cast(self.sizes[i], tf.float64) / rows for i in self.own]

    def split(self, tensor: Any) -> list[Any]:
        """The own slices of a tensor that has the same number of entries for every row."""
        if len(self.sizes) == 1:
            return [tensor]
        per_row = leading_size(tensor) // _at_least_one(self.rows)
        sizes = [size * per_row for size in self.sizes]
        if not isinstance(tensor, tf.Tensor):
            return [self._cut_composite(tensor, sizes, per_row, i) for i in self.own]
        parts = tf.split(tensor, sizes)
        return [self._fill(parts[i], tensor, per_row, self.sizes[i]) for i in self.own]

    @staticmethod
    def _fill(part: Any, whole: Any, per_row: Any, size: Any) -> Any:
        if isinstance(size, int) and size:
            return part
        borrowed = tf.stop_gradient(whole)[: per_row * (1 - _at_most_one(size))]
        return tf.concat([part, borrowed], 0)

    def _cut_composite(self, tensor: Any, sizes: list[Any], per_row: Any, i: int) -> Any:
        start = sum(sizes[:i]) * _at_most_one(self.sizes[i])
        length = per_row * _at_least_one(self.sizes[i])
        if isinstance(tensor, tf.RaggedTensor):
            return tensor[start : start + length]
        rest = tensor.dense_shape[1:]
        part = tf.sparse.slice(
            tensor,
            tf.concat([[tf.cast(start, tf.int64)], tf.zeros_like(rest)], 0),
            tf.concat([[tf.cast(length, tf.int64)], rest], 0),
        )
        part.set_shape([None, *tensor.shape[1:]])
        return part

    def join(self, parts: Sequence[Any]) -> Any:
        """The own slices as one tensor, less any borrowed rows."""
        if len(self.sizes) == 1:
            return parts[0]
        pairs = zip(parts, self.own, strict=True)
        return concatenate([_trim(part, self.sizes[i]) for part, i in pairs])

    def known_total(self, first_part: Any) -> int | None:
        """The joined length over all processes, from the first own slice, if it is static."""
        if not isinstance(self.rows, int) or first_part.shape[0] is None:
            return None
        return self.rows * (first_part.shape[0] // _at_least_one(self.sizes[self.own[0]]))


def _trim(part: Any, size: Any) -> Any:
    if isinstance(size, int) and size:
        return part
    keep = leading_size(part) * _at_most_one(size) if tf.is_tensor(size) else 0
    if not isinstance(part, tf.SparseTensor):
        return part[:keep]
    shape = tf.concat([[tf.cast(keep, tf.int64)], part.dense_shape[1:]], 0)
    trimmed = tf.sparse.slice(part, tf.zeros_like(shape), shape)
    trimmed.set_shape([None, *part.shape[1:]])
    return trimmed


def concatenate(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], tf.SparseTensor):
        return tf.concat(list(parts), 0)
    joined = tf.sparse.concat(0, list(parts))
    joined.set_shape([None, *parts[0].shape[1:]])
    return joined
