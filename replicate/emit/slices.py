"""Split a batch into slices, and join the slices' results."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

Count: TypeAlias = int | tf.Tensor


# Shares are counted in so many parts. Up to 12 it has every divisor, and its square fits an int32.
_PARTS = 27720


def slice_sizes(
    rows: Count, replicas: int, micro_batches: int = 1, shares: Sequence[float] | None = None
) -> list[Count]:
    """Return the rows of each slice, replica by replica.

    A replica's slices differ by one row at most. With no `shares`, so do all the slices.
    """
    if shares:
        each = _in_proportion(rows, shares)
        return [size for own in each for size in slice_sizes(own, 1, micro_batches)]
    count = replicas * micro_batches
    return [
        (rows + (count - 1 - micro_batch * replicas - replica)) // count
        for replica in range(replicas)
        for micro_batch in range(micro_batches)
    ]


def _in_proportion(rows: Count, shares: Sequence[float]) -> list[Count]:
    sums = list(itertools.accumulate(share / max(shares) for share in shares))
    marks = (round(_PARTS * own / sums[-1]) for own in sums[:-1])
    bounds = [rows // _PARTS * m + (rows % _PARTS * m + _PARTS // 2) // _PARTS for m in marks]
    return [stop - start for start, stop in itertools.pairwise([0, *bounds, rows])]


def _for_each_row(length: Count, rows: Count) -> Count:
    problem = "Expected the same number of entries for each row. Received: entries, rows"
    if not tf.is_tensor(length) and not tf.is_tensor(rows):
        if length % rows:
            raise ValueError(f"{problem} {length}, {rows}")
        return length // rows
    with tf.device("CPU:0"):  # A GPU would have to send its answer back.
        with tf.control_dependencies([tf.Assert(length % rows == 0, [problem, length, rows])]):
            return length // rows


def _at_least_one(count: Count) -> Count:
    return max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)


def _at_most_one(count: Count) -> Count:
    return min(count, 1) if isinstance(count, int) else tf.minimum(count, 1)


def _length(tensor: tf.Tensor, axis: int) -> Count:
    known = tensor.shape[axis] if tensor.shape.rank else None
    return tf.shape(tensor)[axis] if known is None else known


def _between(tensor: tf.Tensor, axis: int, start: Count, stop: Count) -> tf.Tensor:
    return tensor[(*[slice(None)] * axis, slice(start, stop))]


def _copy_between(tensor: tf.Tensor, axis: int, start: Count, stop: Count) -> tf.Tensor:
    return tf.gather(tensor, tf.range(start, stop), axis=axis)


class Slices:
    """This says how one batch is divided, and which of its slices this process computes.

    No op should see an empty tensor: it aborts cuDNN, and gives NaN statistics. So a
    slice with no rows borrows the batch's first row, and has a share of zero. Only in a batch
    that has no rows itself are the slices empty, as one device's tensors would be.
    """

    def __init__(
        self,
        rows: Count,
        replicas: int,
        micro_batches: int = 1,
        own: range | None = None,
        own_rows: Mapping[int, tf.Tensor] | None = None,
        shares: Sequence[float] | None = None,
    ) -> None:
        """`own_rows` has this process's rows of the inputs whose other rows are blank, by id."""
        self.rows = rows
        self.sizes = slice_sizes(rows, replicas, micro_batches, shares)
        own = own or range(replicas)
        # The same division, of the same rows as another graph has them.
        self.of = functools.partial(
            Slices, replicas=replicas, micro_batches=micro_batches, own=own, shares=shares
        )
        self.own = range(own.start * micro_batches, own.stop * micro_batches)
        self._real = [_at_most_one(size) for size in self.sizes]
        self.all_real = len(self.sizes) == 1 or (isinstance(rows, int) and all(self._real))
        borrowed = _at_most_one(rows)
        self.held = [self.sizes[i] + (1 - self._real[i]) * borrowed for i in self.own]
        self.held = [rows] if len(self.sizes) == 1 else self.held
        self.starts = self._offsets(self.sizes)  # of this process's slices, in the whole batch
        self.first_row = sum(self.sizes[: self.own.start])
        self.own_rows = own_rows or {}

    def _offsets(self, sizes: list[Count]) -> list[Count]:
        starts, start = [], sum(sizes[: self.own.start])
        for i in self.own:
            starts.append(start * self._real[i])
            start += sizes[i]
        return starts

    @functools.cached_property
    def fractions(self) -> list[tf.Tensor]:
        """Return the fraction of the batch that each of this process's slices holds."""
        if isinstance(self.rows, int):
            return [tf.constant(self.sizes[i] / max(self.rows, 1), tf.float64) for i in self.own]
        rows = tf.cast(_at_least_one(self.rows), tf.float64)
        return [tf.cast(self.sizes[i], tf.float64) / rows for i in self.own]

    def split(
        self, tensor: tf.Tensor, axis: int = 0, copy: bool = False, parts: Sequence[int] = ()
    ) -> list[tf.Tensor]:
        """Return this process's slices of a tensor, or those in `parts`.

        The tensor must have the same number of entries for every row.
        """
        if len(self.sizes) == 1:
            return [tensor]
        take, parts = _copy_between if copy else _between, parts or range(len(self.own))
        if id(tensor) in self.own_rows and not axis:
            # A slice with no rows borrows this process's first.
            starts = ((self.starts[i] - self.first_row * self._real[self.own[i]], i) for i in parts)
            return [take(self.own_rows[id(tensor)], 0, n, n + self.held[i]) for n, i in starts]
        each = _for_each_row(_length(tensor, axis), _at_least_one(self.rows))
        return [
            take(tensor, axis, start * each, (start + held) * each)
            for start, held in ((self.starts[i], self.held[i]) for i in parts)
        ]

    def unstack(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Return this process's entries of a tensor that has one entry for each slice with rows."""
        return [tensor[start : start + 1] for start in self._offsets(self._real)]

    def without_borrowed(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return the parts with zeros in place of any borrowed row."""
        if self.all_real:
            return list(parts)
        pairs = zip(parts, self.own, strict=True)
        return [tf.where(self._real[i] > 0, p, tf.zeros((), p.dtype)) for p, i in pairs]

    def join(self, parts: Sequence[tf.Tensor], axis: int = 0) -> tf.Tensor:
        """Join this process's slices into one tensor, less any borrowed rows."""
        if not self.all_real:
            pairs = zip(parts, self.own, strict=True)
            parts = [_between(p, axis, 0, _length(p, axis) * self._real[i]) for p, i in pairs]
        return tf.concat(list(parts), axis)
