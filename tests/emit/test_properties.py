"""Seeded property tests of splitting and naming."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from replicate.emit.slices import Slices, slice_sizes
from replicate.model.replicas import new_name
from tests.rig import assert_close

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
names = st.lists(st.from_regex(r"[ab](_replica_[01])?(_[23])?", fullmatch=True), max_size=8)


@seeded
@given(st.integers(0, 300), st.integers(1, 9), st.integers(1, 9))
def test_slices_and_replicas_differ_by_at_most_one_row(rows, replicas, micro_batches):
    sizes = np.reshape(slice_sizes(rows, replicas, micro_batches), (replicas, micro_batches))
    assert sizes.sum() == rows
    assert np.ptp(sizes) <= 1 and np.ptp(sizes.sum(1)) <= 1


@seeded
@given(
    st.integers(1, 20),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(0, 1),
    st.sampled_from([int, tf.constant]),
)
def test_joining_undoes_splitting_and_no_slice_is_empty(rows, replicas, micro, axis, count):
    batch = tf.reshape(tf.range(1.0, 4 * rows + 1), (2, 2 * rows) if axis else (2 * rows, 2))
    slices = Slices(count(rows), replicas, micro)
    parts = slices.split(batch, axis)
    assert len(parts) == replicas * micro and all(tf.size(part) > 0 for part in parts)
    assert_close(batch, slices.join(parts, axis), 0)
    assert_close(1.0, sum(slices.fractions))


@seeded
@given(
    st.integers(0, 10**8), st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=9), st.integers(1, 4)
)
def test_shares_divide_all_the_rows_in_proportion(rows, shares, micro_batches):
    sizes = slice_sizes(rows, len(shares), micro_batches, shares)
    assert sizes == slice_sizes(tf.constant(rows), len(shares), micro_batches, shares)
    by_replica = np.reshape(sizes, (-1, micro_batches))
    assert by_replica.sum() == rows and by_replica.min() >= 0 and np.ptp(by_replica, 1).max() <= 1
    assert np.abs(by_replica.sum(1) - rows * np.divide(shares, sum(shares))).max() <= 1 + rows / 2e4


@seeded
@given(names, names)
def test_names_are_new_readable_and_repeatable(taken, originals):
    def give():
        own = set(taken)
        return [new_name(own, replica, name) for name in originals for replica in (0, 1)]

    given_names = give()
    assert given_names == give()
    assert len(set(given_names)) == len(given_names) and set(given_names).isdisjoint(taken)
    assert all(map(str.startswith, given_names[::2], originals))
