"""This process's place in a cluster."""

import dataclasses
import numbers
import os

from replicate import devices
from replicate.cluster import config
from replicate.cluster.link import Link
from replicate.cluster.peers import ClusterPeers

_joined: list[ClusterPeers] = []


@dataclasses.dataclass(frozen=True)
class Worker:
    """One of `count` processes. The chief's `index` is 0."""

    index: int
    count: int


def join_cluster(*, sharded: bool = False, timeout: float = 300) -> Worker:
    """Make this process one worker of the cluster in `TF_CONFIG`; with none, do nothing.

    Call it before any model or tensor exists; it may follow `simulate_gpus`. TensorFlow's
    servers have no authentication: use it on a private network only.

    Args:
        sharded: Each worker is given its own rows, and the workers' batches together are the
            batch of a step. By default all are given the same data, and the whole batch.
        timeout: Seconds to wait for another worker, to start or at any step.

    Returns:
        The worker's `.index`, 0 for the chief, and the `.count` of workers.

    Example:

    >>> replicate.join_cluster()
    Worker(index=0, count=1)
    """
    devices.check_backend()
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < float("inf"):
        raise ValueError(f"`timeout` must be a positive number of seconds. Received: {timeout!r}")
    found = config.parse(os.environ.get("TF_CONFIG", ""))
    if found is None or len(found.addresses) == 1:
        return Worker(0, 1)
    # A second call keeps the connection, and sets `sharded` for the models made after it.
    link = _joined[0].link if _joined else Link(found, float(timeout))
    _joined[:] = [ClusterPeers(link, sharded)]
    return Worker(link.index, link.count)


def current_peers() -> ClusterPeers | None:
    return _joined[0] if _joined else None
