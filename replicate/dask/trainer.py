"""Train in a new process for each Dask worker, and feed that process from a task.

MPI starts only once in a process, and a process keeps its GPUs' memory until it ends.
"""

import dataclasses
import functools
import multiprocessing.connection
import os
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import distributed
import keras
import tensorflow as tf

from replicate.api import to_multi_gpu
from replicate.cluster import membership, processes
from replicate.cluster.secret import Secret
from replicate.dask.chunks import Chunks
from replicate.dask.snapshots import Snapshot
from replicate.dask.streaming import ChunkStream

_COMMAND = "from replicate.dask.trainer import serve; serve()"


class PeerLostError(RuntimeError):
    """A process failed only because another one had."""


@dataclasses.dataclass
class TrainingJob:
    model_fn: Callable[..., keras.Model]
    build_options: dict[str, Any]
    fit_options: dict[str, Any]
    data: dict[str, Chunks]  # by the argument of `fit` that they become
    stream: ChunkStream
    timeout: float


def supervise(
    job: bytes,
    data: bytes,
    secret: Secret,
    stop: str,
    addresses: list[str],
    index: int,
    gpus: list[str],
) -> Any:
    environment = processes.environment(addresses, index, gpus, secret)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # where `model_fn` may come from
    pipe, far_end = multiprocessing.Pipe()
    command = [sys.executable, "-c", _COMMAND, str(far_end.fileno())]
    options: Any = {"env": environment, "stdin": subprocess.PIPE, "pass_fds": [far_end.fileno()]}
    with distributed.worker_client() as client, pipe, subprocess.Popen(command, **options) as child:
        far_end.close()
        who = f"Training failed on the Dask worker {distributed.get_worker().address}"
        try:
            chunks, stopping = cloudpickle.loads(data), distributed.Event(stop, client)
            pipe.send_bytes(job)
            while not stopping.is_set():
                kind, content = pipe.recv() if pipe.poll(0.5) else (None, None)
                if kind in ("failed", "lost a peer"):
                    error = RuntimeError if kind == "failed" else PeerLostError
                    raise error(f"{who}:\n\n{content}")
                if kind == "done":
                    return content
                if kind:
                    pipe.send(chunks[kind].compute(content, client))
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise RuntimeError(f"{who}: its process died with exit code {child.wait()}.") from None
        finally:
            child.kill()


def serve() -> None:
    pipe, turn = multiprocessing.connection.Connection(int(sys.argv[1])), threading.Lock()
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def fetch(name: str, indices: Sequence[int]) -> Any:
        with turn:
            pipe.send((name, indices))
            return pipe.recv()

    try:
        message = "done", _train(pipe.recv_bytes(), fetch)
    except Exception as error:
        joined = membership.liveness()
        lost = joined and isinstance(error, ConnectionError) and error is joined.failure
        message = "lost a peer" if lost else "failed", traceback.format_exc()
    if message[0] == "done" and (joined := membership.liveness()):
        joined.leave()  # The task kills this process as soon as it has the result.
    sys.stdout.flush()
    with turn:
        pipe.send(message)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _train(pickled: bytes, fetch: Callable[[str, Sequence[int]], Any]) -> Any:
    job: TrainingJob = cloudpickle.loads(pickled)
    worker = membership.join_cluster(timeout=job.timeout)
    if job.stream.seed is not None:
        keras.utils.set_random_seed(job.stream.seed)
    build = job.build_options
    if not tf.config.list_physical_devices("GPU") and not {"gpus", "devices"} & set(build):
        build["devices"] = ["CPU:0"]
    parallel = to_multi_gpu(job.model_fn, **build)
    if not parallel.compiled:
        raise ValueError("Expected `model_fn` to return a compiled model. Call `compile` in it.")
    if parallel.built:  # find out now, not after training, if it cannot be sent back
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are of the optimizer, which has no slots yet.
            Snapshot.of(parallel.template, compiled=True).load()
    streams = {
        "x": job.stream,
        "validation_data": dataclasses.replace(job.stream, shuffle=False),
    }
    data = {
        n: streams[n].over(chunks, functools.partial(fetch, n)) for n, chunks in job.data.items()
    }
    history = parallel.fit(**data, **job.fit_options, shuffle=False)
    if worker.index:
        return None
    record = history.history, history.epoch, history.params
    return Snapshot.of(parallel.template, compiled=True), record
