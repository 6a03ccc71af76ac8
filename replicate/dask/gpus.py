"""Have a Dask worker use its share of its machine's GPUs, and no more memory than it needs."""

import functools
import os
import threading

import distributed
import tensorflow as tf

from replicate.cluster import processes
from replicate.util import devices

_lock = threading.Lock()


def take_share() -> None:
    """Claim this worker's GPUs. Call it in a task, before the task's first tensor."""
    with _lock:
        _take_share()


@functools.cache
def _take_share() -> None:
    own = processes.gpus_by_name()
    try:
        worker = distributed.get_worker()
    except ValueError:  # the task runs in the caller's own process, or in a pool of them
        worker = None
    gpus = tf.config.list_physical_devices("GPU")
    if worker and gpus[1:] and tf.config.get_visible_devices("GPU") == gpus:  # or a user has chosen
        devices.keep_only([own[name] for name in _share_of(worker, list(own))])
    devices.grow_into_memory()


def _share_of(worker: distributed.Worker, own: list[str]) -> list[str]:
    """Work out this worker's GPUs.

    Its neighbours may be busy, so they are asked only for their `CUDA_VISIBLE_DEVICES`.
    """
    client, host_of = distributed.get_client(), distributed.comm.get_address_host
    near = [other for other in client.nthreads() if host_of(other) == host_of(worker.address)]
    name = "CUDA_VISIBLE_DEVICES"
    listed = client.run(os.getenv, name, workers=near, on_error="ignore")
    listed[worker.address] = os.getenv(name)

    def seen(value: str | None) -> list[str]:
        return own if value == os.getenv(name) else (value or "").replace(" ", "").split(",")

    order = sorted(listed)
    return processes.shares([seen(listed[other]) for other in order])[order.index(worker.address)]
