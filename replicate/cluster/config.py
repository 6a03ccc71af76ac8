"""Read `TF_CONFIG`."""

import dataclasses
import functools
import json
import re

from replicate.saving import file_claims
from replicate.util import limits
from replicate.util.notices import warn

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_TRAINING_JOBS = ("chief", "master", "worker")


@dataclasses.dataclass(frozen=True)
class Config:
    addresses: tuple[str, ...]  # the chief's first
    names: tuple[str, ...]  # as the user knows each process
    index: int

    @functools.cached_property
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0].strip("[]") for address in self.addresses]

    @functools.cached_property
    def ports(self) -> list[int]:
        return [int(address.rpartition(":")[2]) for address in self.addresses]

    @property
    def neighbours(self) -> list[int]:
        """Return the workers on this one's machine, with itself."""
        return [i for i, host in enumerate(self.hosts) if host == self.hosts[self.index]]


def parse(text: str) -> Config | None:
    """Read the cluster. Return None if there is none, or if this process is no part of it."""

    def malformed(problem: str) -> ValueError:
        return ValueError(
            f"Malformed TF_CONFIG: {problem}. Expected JSON such as {_EXAMPLE}. Received: {text}"
        )

    try:
        config = json.loads(text.strip() or "{}")
    except json.JSONDecodeError as error:
        raise malformed(f"it is not JSON ({error})") from None
    if config == {}:
        return None
    parts = [config.get(key) for key in ("cluster", "task")] if isinstance(config, dict) else []
    if not parts or not all(isinstance(part, dict) for part in parts):
        raise malformed('it needs a "cluster" and a "task" object')
    cluster, task = config["cluster"], config["task"]
    if others := [job for job in cluster if job not in (*_TRAINING_JOBS, "evaluator")]:
        raise malformed(f"every process trains, so remove the jobs {others}")
    members = {}
    for job in _TRAINING_JOBS:
        addresses = cluster.get(job, [])
        if not isinstance(addresses, list) or not all(map(_is_address, addresses)):
            raise malformed(f'"{job}" must be a list of "host:port"')
        members.update({f"{job} {i}": address for i, address in enumerate(addresses)})
    if len(cluster.get("chief", []) + cluster.get("master", [])) > 1:
        raise malformed("there may be one chief at most")
    if len(set(members.values())) < len(members):
        raise malformed("two processes have the same address")
    if len(members) > limits.WORKERS:
        raise ValueError(
            f"A cluster may have at most {limits.WORKERS:,} workers. Received: {len(members):,} "
            "in TF_CONFIG. Ask for less."
        )
    if task.get("type") == "evaluator":
        warn(
            "TF_CONFIG makes this process an evaluator, so it works alone. Give it a script that "
            "reads the checkpoints. It will save over no file but its own."
        )
        file_claims.act_as(f"evaluator {task.get('index', 0)}")
        return None
    own = f"{task.get('type')} {task.get('index', 0)}"
    if own not in members:
        raise malformed(f"the task, {own}, is not one of the training processes {list(members)}")
    names = tuple(f"{name} ({address})" for name, address in members.items())
    return Config(tuple(members.values()), names, list(members).index(own))


def _is_address(address: object) -> bool:
    found = isinstance(address, str) and re.fullmatch(r"\S+:(\d+)", address)
    return bool(found and 0 < int(found[1]) < 65536)
