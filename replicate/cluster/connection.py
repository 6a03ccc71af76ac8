"""Exchange arrays between the workers, through MPI.

MPI pairs calls by their order alone, and takes a message of the wrong kind or size in silence. So
each exchange begins with a header of one size, in which the workers say what they are about to do.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from replicate.cluster import mpi
from replicate.cluster.liveness import Liveness
from replicate.plan import cost
from replicate.util import termination

if TYPE_CHECKING:
    from mpi4py.MPI import Request

_ROOM = 3  # numbers in a header
_ALIGNMENT = 64  # bytes. TensorFlow copies an array that is not aligned so.
_POINTS = (
    "to_multi_gpu",
    "a comparison of models",
    "a call of `fit`",
    "a call of `evaluate`",
    "a call of `predict`",
    "the start of a call",
    "the count of batches",
    "a step that was done before",
    "a train step",
    "a test step",
    "a predict step",
    "the end of an epoch",
    "the end of a call",
    "a trial of settings",
    "a sum inside a step",
    "a gather inside a step",
    "a broadcast",
)


class Connection:
    def __init__(self, liveness: Liveness) -> None:
        """MPI must have started."""
        config, self._mpi = liveness.rendezvous.config, mpi.load()
        self.names, self.index, self.count = config.names, config.index, len(config.names)
        self.liveness, self._report = liveness, liveness.rendezvous.report
        self.stopping = False  # whether any process had a SIGTERM when they last met
        self._lock = threading.RLock()
        self._request: Request | None = None  # It holds the buffers, even if it is given up.
        self._last_error: RuntimeError | None = None
        world = self._mpi.COMM_WORLD
        if world.size != self.count:
            raise liveness.fail(
                RuntimeError(
                    f"Expected MPI to join {self.count} workers. Received: {world.size}. Call "
                    "`join_cluster` before anything imports `mpi4py.MPI`. Open MPI must be started "
                    "by its own `mpiexec`, or by `srun --mpi=pmix`."
                )
            )
        self._world = mpi.in_a_thread(lambda: world.Split(0, self.index), liveness.wait)
        self._world.Set_errhandler(self._mpi.ERRORS_RETURN)
        liveness.make_progress = self._make_progress

    def meet(self, point: str, *numbers: int) -> np.ndarray:
        """Wait for all the workers at that point, and return a row of numbers for each."""
        with self._exchange(point, *numbers) as rows:
            self.stopping = bool(rows[:, 1].any())
            return rows[:, 2 : 2 + len(numbers)]

    def sum(self, vector: np.ndarray) -> np.ndarray:
        """Return the sum of a vector of floats over the workers."""
        with self._exchange("a sum inside a step", vector.size, vector.itemsize) as rows:
            if other := first_to_differ(rows[:, 2] * rows[:, 3]):
                sizes = [f"a sum of {rows[i, 2]:,} numbers" for i in (0, other)]
                raise self._out_of_step(sizes[0], other, sizes[1])
            total, world = _aligned(vector.size, vector.dtype), self._world
            if not cost.sums_in_shards(self.count, vector.nbytes):
                self._finish(world.Iallreduce(vector, total))
                return total
            counts = np.diff(np.arange(self.count + 1) * vector.size // self.count).tolist()
            shard = total[sum(counts[: self.index]) :][: counts[self.index]]
            self._finish(world.Ireduce_scatter(vector, shard, counts))
            self._finish(world.Iallgatherv(self._mpi.IN_PLACE, [total, counts]))
            return total

    def gather(self, data: bytes) -> list[bytes]:
        with self._exchange("a gather inside a step", len(data)) as rows:
            lengths = rows[:, 2]
            received = np.empty(lengths.sum(), "uint8")
            self._finish(self._world.Iallgatherv(data, [received, lengths.tolist()]))
            return [part.tobytes() for part in np.split(received, lengths.cumsum()[:-1])]

    def broadcast(self, data: bytes, source: int = 0) -> bytes:
        """Return the data that one worker gave."""
        with self._exchange("a broadcast", len(data)) as rows:
            buffer = data if self.index == source else bytearray(int(rows[source, 2]))
            self._finish(self._world.Ibcast(buffer, source))
            return bytes(buffer)

    @contextlib.contextmanager
    def errors_unwrapped(self) -> Iterator[None]:
        """Raise an exchange's own error, where TensorFlow has wrapped it in one of a graph's."""
        self._last_error = None
        try:
            yield
        except tf.errors.OpError as error:
            if cause := self.liveness.failure or self._last_error:
                raise cause from error
            raise

    @contextlib.contextmanager
    def _exchange(self, point: str, *numbers: int) -> Iterator[np.ndarray]:
        """Give every worker's header, once all are known to be at the same point."""
        header = np.zeros(2 + _ROOM, "int64")
        header[: 2 + len(numbers)] = _POINTS.index(point), termination.is_requested(), *numbers
        rows = np.empty((self.count, len(header)), "int64")
        with self._lock:
            if self.liveness.failure:
                raise self.liveness.failure
            self._report.begun += 1
            try:
                self._finish(self._world.Iallgather(header, rows))
                if other := first_to_differ(rows[:, 0]):
                    raise self._out_of_step(_POINTS[rows[0, 0]], other, _POINTS[rows[other, 0]])
                yield rows
            finally:
                self._report.done += not self.liveness.failure

    def _finish(self, request: "Request") -> None:
        self._request, exchange = request, self._report.begun
        try:
            try:
                self.liveness.wait(request.Test, exchange)
            except self._mpi.Exception as error:  # A peer's end may cause it, and says more.
                raise self.liveness.fail(self.liveness.cause_of(error, exchange)) from error
        except BaseException as error:
            self.liveness.fail(
                RuntimeError(f"An exchange was cut short by {error!r}. Restart every worker.")
            )
            raise

    def _make_progress(self) -> None:
        with self._lock:
            if not self._mpi.Is_finalized():
                self._world.Iprobe()

    def _out_of_step(self, chiefs: str, other: int, others: str) -> RuntimeError:
        self._last_error = RuntimeError(
            f"The workers are out of step: {self.names[0]} is at {chiefs}, and "
            f"{self.names[other]} at {others}. All must make the same calls, on as many batches. "
            "Use `.template` for work on one worker alone."
        )
        return self._last_error


def first_to_differ(values: np.ndarray) -> int:
    """Return the first worker whose value is not the chief's, or 0 if there is none."""
    return int(np.argmax(values != values[0]))


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
    room = np.empty(size + math.ceil(_ALIGNMENT / dtype.itemsize), dtype)
    return room[-room.ctypes.data % _ALIGNMENT // dtype.itemsize :][:size]
