"""Join this process to a cluster."""

import dataclasses
import hashlib
import os
import uuid
from pathlib import Path

import keras
import tensorflow as tf

from replicate import model
from replicate.cluster import config, mpi, mpiexec
from replicate.cluster import slurm as srun
from replicate.cluster.connection import Connection
from replicate.cluster.liveness import Liveness
from replicate.cluster.model import ClusterModel
from replicate.cluster.process_group import ClusterGroup
from replicate.cluster.rendezvous import Rendezvous
from replicate.cluster.saves import Saves
from replicate.saving import file_claims
from replicate.util import devices, limits
from replicate.util.notices import warn


@dataclasses.dataclass(frozen=True)
class Worker:
    """One of `count` processes. The chief's `index` is 0."""

    index: int
    count: int


def join_cluster(*, sharded: bool = False, timeout: float = 300, slurm: bool = False) -> Worker:
    """Make this process one worker of the cluster in `TF_CONFIG`, or of this `mpiexec`.

    With no cluster it does nothing. Call it before any model or tensor exists; it may follow
    `simulate_gpus`. The workers prove a shared secret: `REPLICATE_SECRET`, or else a file in your
    home folder. What they then exchange is not encrypted.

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
    # A second call keeps the connection, and sets `sharded` for later models.
    if isinstance(group := model.process_group(), ClusterGroup):
        connection, saves = group.connection, group.saves
    elif joined := _join(slurm, float(timeout)):
        connection, saves = Connection(joined), Saves(joined)
    else:
        return Worker(0, 1)
    model.join(ClusterModel, ClusterGroup(connection, saves, sharded))
    return Worker(connection.index, connection.count)


def liveness() -> Liveness | None:
    group = model.process_group()
    return group.connection.liveness if isinstance(group, ClusterGroup) else None


def _join(slurm: bool, timeout: float) -> Liveness | None:
    """Meet the other workers and start MPI, if there are any."""
    by_mpiexec = mpiexec.ranks() > 1 and not os.environ.get("TF_CONFIG")
    starts_mpi = by_mpiexec and not mpi.load().Is_initialized()
    found = mpiexec.cluster(timeout) if by_mpiexec else _find(slurm)
    if found is None or len(found.addresses) == 1:
        return None
    if found.neighbours[1:]:
        devices.grow_into_memory()
    own = _versions()
    joined = Liveness(Rendezvous(found, timeout))
    everyones = joined.gather({**own, "job": uuid.uuid4().hex})
    for name, theirs in zip(found.names, everyones, strict=True):
        if part := next((part for part in own if theirs.get(part) != everyones[0][part]), None):
            raise joined.fail(
                ValueError(
                    f"The workers have different versions of {part}: {found.names[0]} has "
                    f"{everyones[0][part]}, and {name} has {theirs.get(part)}. They might compute "
                    "different things. Install the same packages on all of them."
                )
            )
    if not by_mpiexec:
        mpi.start_among(joined, everyones[0]["job"])
    elif starts_mpi:
        mpi.finalize_at_exit(joined)
    return joined


def _find(slurm: bool) -> config.Config | None:
    if slurm and srun.tasks() > 1:
        return srun.cluster()
    text = os.environ.get("TF_CONFIG", "")
    if not text and srun.tasks() > 1:
        warn(
            f"This is one of {srun.tasks()} tasks under `srun`, and it trains alone. To have them "
            "train one model, call `join_cluster(slurm=True)`."
        )
        file_claims.act_as(f"task {os.environ.get('SLURM_PROCID', 0)}")
    elif not text and slurm and srun.is_outside_its_step():
        warn(
            "This job has asked SLURM for several tasks, but this process is the only one, and "
            "trains alone. Start it with `srun`."
        )
    return config.parse(text)


def _versions() -> dict[str, str]:
    """Describe what must be the same on all. Two checkouts may have one version number."""
    source = sorted(Path(__file__).parents[1].rglob("*.py"))
    checksum = hashlib.sha256(b"".join(map(Path.read_bytes, source))).hexdigest()[:8]
    vendor, version = mpi.load().get_vendor()
    return {
        "replicate": f"source with the checksum {checksum}",
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "MPI": f"{vendor} {'.'.join(map(str, version))}",
    }
