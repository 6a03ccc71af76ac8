"""Merge across processes as across replicas.

A value is either the same everywhere or a part of a sum. Adding up parts, and handing a
common value to each part, are each other's backward pass, to any order of derivative.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from replicate import private
from replicate.cluster import agreement, packing
from replicate.cluster.link import Link
from replicate.graph import kinds
from replicate.runtime.gradients import SharedRows, add_up
from replicate.runtime.peers import Peers
from replicate.runtime.values import map_tensors, tensors_in

_NEEDS_TAPE = "In a cluster, open the gradient tape inside the tf.function that calls the model."


class ClusterPeers(Peers):
    def __init__(self, link: Link, sharded: bool) -> None:
        self.link, self.sharded = link, sharded
        self.index, self.count = link.index, link.count
        self._adopted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def replica_counts(self, own: int, settings: Any) -> list[int]:
        agreement.check_same(self.link, "options", [repr(settings), f"sharded={self.sharded}"])
        return [int(count) for (count,) in agreement.meet(self.link, "to_multi_gpu", own)]

    def adopt(self, template: keras.Model) -> None:
        count = len(kinds.variables_of(template))
        if self._adopted.get(template) != count:
            with tf.init_scope():
                agreement.take_chiefs(self.link, template)
            self._adopted[template] = count

    def total(self, structure: Any) -> Any:
        sums = iter(self._sum(tensors_in(structure), tf.float64))
        return map_tensors(lambda _: next(sums), structure)

    def gather(self, structure: Any) -> list[Any]:
        own = tensors_in(structure)
        with private.stop_recording():
            everyones = packing.gather_all(self.link, own)
        everyones[self.index] = _taped(own, _unchanged, list)
        return [_filled(structure, tensors) for tensors in everyones]

    def common(self, structure: Any) -> Any:
        return _filled(structure, _taped(tensors_in(structure), _unchanged, self._hand_out))

    def total_gradients(self, gradients: list[Any]) -> list[Any]:
        sparse = [g for g in gradients if isinstance(g, tf.IndexedSlices)]
        dense = iter(self._sum([g for g in gradients if isinstance(g, tf.Tensor)]))
        # Kept sparse: making them dense would change what Adam does.
        rows = zip(*self.gather([(g.values, g.indices) for g in sparse]), strict=True)
        return [
            _join_rows(g, next(rows))
            if isinstance(g, tf.IndexedSlices)
            else (None if g is None else next(dense))
            for g in gradients
        ]

    def _sum(self, tensors: Sequence[Any], dtype: tf.DType | None = None) -> list[Any]:
        dtype = dtype or (tf.float64 if any(t.dtype.size > 4 for t in tensors) else tf.float32)
        return _taped(tensors, lambda own: packing.sum_all(self.link, own, dtype), self._hand_out)

    def _hand_out(self, tensors: Sequence[Any]) -> list[Any]:
        return _taped(tensors, _unchanged, self._sum)


def _taped(
    tensors: Sequence[Any], forward: Callable[..., list[Any]], backward: Callable[..., list[Any]]
) -> list[Any]:
    """`forward(tensors)`, whose gradients an open tape gets from `backward`."""
    with private.stop_recording():
        results = forward(tensors)
    pairs = [(x, y) for x, y in zip(tensors, results, strict=True) if x.dtype.is_floating]
    if pairs:
        private.record_operation(
            [y for _, y in pairs],
            [x for x, _ in pairs],
            lambda *seeds: backward([tf.convert_to_tensor(seed) for seed in seeds]),
        )
    return results


def _unchanged(tensors: Sequence[Any]) -> list[Any]:
    """Without a tape, TensorFlow would find this process's part of a gradient alone."""
    return [
        tf.raw_ops.PreventGradient(input=t, message=_NEEDS_TAPE) if t.dtype.is_floating else t
        for t in tensors
    ]


def _filled(structure: Any, tensors: list[Any]) -> Any:
    remaining = iter(tensors)

    def fill(leaf: Any) -> Any:
        if not tf.is_tensor(leaf):
            return leaf
        filled = tf.nest.map_structure(lambda _: next(remaining), leaf, expand_composites=True)
        if isinstance(leaf, tf.SparseTensor):
            filled.set_shape([None, *leaf.shape[1:]])
        return filled

    return tf.nest.map_structure(fill, structure)


def _join_rows(own: tf.IndexedSlices, everyones: Sequence[Any]) -> Any:
    parts = [tf.IndexedSlices(values, indices, own.dense_shape) for values, indices in everyones]
    if isinstance(own, SharedRows):
        parts = [SharedRows.of(part, own.reader, own.lookup) for part in parts]
    return add_up(parts)
