"""Sum and gather across the processes of a cluster, as a plan does across replicas."""

import weakref
from collections.abc import Mapping

import keras
import tensorflow as tf

from replicate.cluster import agreement, packing, state
from replicate.cluster.connection import Connection
from replicate.cluster.saves import Saves
from replicate.cluster.settings import of_mapping
from replicate.parameters import layer_traits
from replicate.runtime.process_group import ProcessGroup


class ClusterGroup(ProcessGroup):
    def __init__(self, connection: Connection, saves: Saves, sharded: bool) -> None:
        self.connection, self.saves, self.sharded = connection, saves, sharded
        self.index, self.count = connection.index, connection.count
        self._adopted: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()

    @property
    def stopping(self) -> bool:
        return self.connection.stopping

    def largest(self, point: str, own: int) -> int:
        return int(agreement.meet(self.connection, point, own).max())

    def from_chief(self, data: bytes) -> bytes:
        return agreement.bytes_from(self.connection, 0, data)

    def take_chiefs(self, template: keras.Model) -> None:
        state.take_chiefs(self.connection, template, optimizers=True)

    def replica_counts(self, own: int, settings: Mapping[str, object]) -> list[int]:
        given = of_mapping("the arguments", {**settings, "sharded": self.sharded})
        agreement.check_same(self.connection, "options", given)
        return [int(count) for (count,) in agreement.meet(self.connection, "to_multi_gpu", own)]

    def adopt(self, template: keras.Model) -> None:
        count = len(layer_traits.variables_of(template))
        if self._adopted.get(template) != count:
            with tf.init_scope():
                state.take_chiefs(self.connection, template)
            self._adopted[template] = count

    def total(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sum in float32 where that loses nothing. Counts and statistics are summed in float64."""
        parts = [
            tf.stack([tf.math.real(t), tf.math.imag(t)]) if t.dtype.is_complex else t
            for t in tensors
        ]
        sums: dict[int, tf.Tensor] = {}
        for dtype in tf.float32, tf.float64:
            own = [i for i, part in enumerate(parts) if _summed_in(part.dtype) == dtype]
            sums.update(
                zip(
                    own,
                    packing.sum_all(self.connection, [parts[i] for i in own], dtype),
                    strict=True,
                )
            )
        return [
            tf.complex(*tf.unstack(sums[i], 2)) if tensor.dtype.is_complex else sums[i]
            for i, tensor in enumerate(tensors)
        ]

    def gather(self, tensors: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        everyones = packing.gather_all(self.connection, tensors)
        everyones[self.index] = tensors
        return everyones


def _summed_in(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype.is_floating and dtype.size <= 4 else tf.float64
