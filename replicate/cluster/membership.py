"""Join this process to a cluster."""

import dataclasses
import os

from replicate.cluster import config
from replicate.cluster import slurm as srun
from replicate.cluster.connection import Connection
from replicate.cluster.process_group import ClusterGroup
from replicate.cluster.saves import Saves
from replicate.util import devices, limits
from replicate.util.notices import warn

_joined: list[ClusterGroup] = []


@dataclasses.dataclass(frozen=True)
class Worker:
    """This is one of `count` processes. The chief's `index` is 0."""

    index: int
    count: int


def join_cluster(*, sharded: bool = False, timeout: float = 300, slurm: bool = False) -> Worker:
    """Make this process one worker of the cluster in `TF_CONFIG`; with none, do nothing.

    Call it before any model or tensor exists; it may follow `simulate_gpus`. TensorFlow's
    servers have no authentication: use it on a private network only.

    Args:
        sharded: Each worker is given its own rows, and the workers' batches together are the
            batch of a step. By default all are given the same data, and the whole batch.
        timeout: Seconds to wait for another worker, to start or at any step.
        slurm: The tasks of this `srun` are the cluster.

    Returns:
        The worker's `.index`, 0 for the chief, and the `.count` of workers.

    Examples:
        >>> replicate.join_cluster()
        Worker(index=0, count=1)
    """
    devices.check_backend()
    limits.check_seconds("timeout", timeout)
    limits.check_flags(sharded=sharded, slurm=slurm)
    if _joined:  # a second call keeps the connection, and sets `sharded` for later models
        connection, saves = _joined[0].connection, _joined[0].saves
    else:
        found = _find(slurm)
        if found is None or len(found.addresses) == 1:
            return Worker(0, 1)
        if found.shares_its_machine:
            devices.grow_into_memory()
        connection = Connection(found, float(timeout))
        saves = Saves(connection)
    _joined[:] = [ClusterGroup(connection, saves, sharded)]
    return Worker(connection.index, connection.count)


def _find(slurm: bool) -> config.Config | None:
    if slurm and srun.tasks() > 1:
        return srun.cluster()
    text = os.environ.get("TF_CONFIG", "")
    if not text and srun.tasks() > 1:
        warn(
            f"This is one of {srun.tasks()} tasks under `srun`, and it trains alone, as its own "
            "chief. To have them train one model, call `join_cluster(slurm=True)`."
        )
    elif not text and slurm and srun.is_outside_its_step():
        warn(
            "This job has asked SLURM for several tasks, but this process is the only one, and "
            "trains alone. Start it with `srun`."
        )
    return config.parse(text)


def current_group() -> ClusterGroup | None:
    return _joined[0] if _joined else None
