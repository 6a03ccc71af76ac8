"""Sum and gather tensors across the processes of a cluster, as a plan does across replicas."""

import weakref
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import tf_functions, tf_tapes, tf_variables
from replicate.cluster import agreement, state
from replicate.cluster.connection import Connection
from replicate.cluster.saves import Saves
from replicate.cluster.settings import of_mapping
from replicate.emit.process_group import ProcessGroup
from replicate.parameters import layer_traits

_DEVICE = "CPU:0"


class ClusterGroup(ProcessGroup):
    def __init__(self, connection: Connection, saves: Saves, sharded: bool) -> None:
        self.connection, self.saves, self.sharded = connection, saves, sharded
        self.index, self.count = connection.index, connection.count
        self._adopted: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()
        with tf.device(_DEVICE):
            self._turn = tf_variables.mark_as_scratch(tf.Variable(0, False, dtype=tf.int64))

    @property
    def stopping(self) -> bool:
        return self.connection.stopping

    def largest(self, point: str, own: int) -> int:
        return int(self.connection.meet(point, own).max())

    def everyones(self, own: list[float]) -> list[float]:
        parts = self.connection.gather(np.array(own, "float64").tobytes())
        return np.frombuffer(b"".join(parts), "float64").tolist()

    def from_chief(self, data: bytes) -> bytes:
        return self.connection.broadcast(data)

    def take_chiefs(self, template: keras.Model) -> None:
        state.take_chiefs(self.connection, template, optimizers=True)

    def replica_counts(self, own: int, settings: Mapping[str, object]) -> list[int]:
        given = of_mapping("the arguments", {**settings, "sharded": self.sharded})
        agreement.check_same(self.connection, "options", given)
        return [int(count) for (count,) in self.connection.meet("to_multi_gpu", own)]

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
            if own := [i for i, part in enumerate(parts) if _summed_in(part.dtype) == dtype]:
                sums.update(zip(own, self._sum([parts[i] for i in own], dtype), strict=True))
        return [
            tf.complex(*tf.unstack(sums[i], 2)) if tensor.dtype.is_complex else sums[i]
            for i, tensor in enumerate(tensors)
        ]

    def _sum(self, tensors: list[tf.Tensor], dtype: tf.DType) -> list[tf.Tensor]:
        flat = [tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors]
        vector = self._in_turn(self.connection.sum, tf.concat(flat, 0))
        sums = tf.split(vector, [tf.size(part) for part in flat])
        return [
            tf.ensure_shape(tf.reshape(tf.cast(total, like.dtype), tf.shape(like)), like.shape)
            for total, like in zip(sums, tensors, strict=True)
        ]

    def gather(self, tensors: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Return every process's tensors. Only their types and ranks must agree."""
        if not tensors:
            return [[] for _ in range(self.count)]

        def exchange(own: np.ndarray) -> np.ndarray:
            return np.array([self.connection.gather(data) for data in own], object)

        with tf_tapes.stop_recording(), tf.device(_DEVICE):
            packed = tf.io.serialize_tensor(tf.stack(list(map(tf.io.serialize_tensor, tensors))))
            everyones = tf.unstack(self._in_turn(exchange, packed[None])[0], self.count)
            return [
                tensors if i == self.index else _parsed(own, tensors)
                for i, own in enumerate(everyones)
            ]

    def _in_turn(self, exchange: Callable[[np.ndarray], np.ndarray], given: tf.Tensor) -> tf.Tensor:
        """Make an exchange, after all the earlier ones. Nothing else in a graph waits for it."""
        with tf_tapes.stop_recording(), tf.device(_DEVICE):
            if tf.executing_eagerly():
                return tf.constant(exchange(np.asarray(given)), given.dtype)
            turn, result = tf_functions.call_own_python(
                lambda turn, array: (turn + 1, exchange(array)), [self._turn.read_value(), given]
            )
            self._turn.assign(tf.ensure_shape(turn, ()), read_value=False)
            return result


def _parsed(packed: tf.Tensor, likes: list[tf.Tensor]) -> list[tf.Tensor]:
    parts = tf.unstack(tf.io.parse_tensor(packed, tf.string), len(likes))
    return [
        tf.ensure_shape(tf.io.parse_tensor(part, like.dtype), [None] * len(like.shape))
        for part, like in zip(parts, likes, strict=True)
    ]


def _summed_in(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype.is_floating and dtype.size <= 4 else tf.float64
