"""Start workers on this machine."""

import json
import os
from collections.abc import Sequence

import tensorflow as tf

from replicate.cluster import addresses, secret
from replicate.cluster.secret import Secret


def gpus_by_name() -> dict[str, tf.config.PhysicalDevice]:
    """Return the GPUs that this process may use, by the names that CUDA gives them."""
    gpus, listed = tf.config.list_physical_devices("GPU"), os.environ.get("CUDA_VISIBLE_DEVICES")
    numbered = {str(i): gpu for i, gpu in enumerate(gpus)}
    if listed is None:
        return numbered
    names = listed.replace(" ", "").split(",")
    if len(names) < len(gpus):  # it was set after TensorFlow had looked, as a Dask nanny may do
        return {name: numbered[name] for name in names if name in numbered}
    return dict(zip(names, gpus, strict=False))


def visible_gpus() -> list[str]:
    return list(gpus_by_name())


def share_of(gpus: Sequence[str], position: int, sharers: int) -> list[str]:
    """Choose neighbouring GPUs for one process. With too few to go round, processes double up."""
    start, stop = (len(gpus) * i // sharers for i in (position, position + 1))
    return list(gpus[start : max(stop, start + 1)])


def shares(seen: Sequence[Sequence[str]]) -> list[list[str]]:
    """Choose GPUs for each process of one machine, from the GPUs that each sees.

    Those that see the same ones divide them. If each has its own first, as Dask-CUDA arranges,
    its share begins there.
    """
    found = []
    for position, own in enumerate(seen):
        sharers = [other for other in seen if set(other) == set(own)]
        firsts = {gpu for other in sharers for gpu in other[:1]}
        gaps = (i for other in sharers for i, gpu in enumerate(other) if i and gpu in firsts)
        alike = [i for i, other in enumerate(seen) if other in sharers and other[:1] == own[:1]]
        found.append(share_of(own[: min(gaps, default=None)], alike.index(position), len(alike)))
    return found


def environment(
    places: Sequence[str], index: int, gpus: Sequence[str], shared: Secret
) -> dict[str, str]:
    config = {"cluster": {"worker": list(places)}, "task": {"type": "worker", "index": index}}
    return {
        **os.environ,
        "TF_CONFIG": json.dumps(config),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        secret.VARIABLE: shared.text,
    }


def local_environments(count: int) -> list[dict[str, str]]:
    places = [f"{addresses.LOOPBACK}:{port}" for port in addresses.free_ports(count)]
    gpus, shared = visible_gpus(), secret.draw()
    return [environment(places, i, share_of(gpus, i, count), shared) for i in range(count)]
