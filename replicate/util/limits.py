"""Check arguments against the largest sizes that are accepted. Each is far above real use."""

import itertools
import numbers
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

T = TypeVar("T")

DEVICES = 1024  # of one process
WORKERS = 65_536
MOST = {
    "batch_size": 100_000_000,
    "chunks_at_once": 1_000_000,
    "devices": DEVICES,
    "gpus": DEVICES,
    "grace": 100_000_000,  # seconds
    "max_restarts": 1_000_000,
    "memory_limit": 100_000_000,  # megabytes
    "micro_batches": 4096,
    "n": DEVICES,
    "shares": 2**20,  # entries, for all the replicas of a cluster
    "stages": DEVICES,
    "timeout": 100_000_000,  # seconds
    "workers": DEVICES,  # on one machine
}
_FLAGS = "recompute", "sharded", "strict"


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_most(name: str, value: object) -> None:
    if isinstance(value, numbers.Real) and not value <= MOST[name]:
        raise _too_large(name, f"{name}={value!r}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if not is_integer(value) or value < least:
        kind = "a positive integer" if least else "0 or a positive integer"
        raise ValueError(f"`{name}` must be {kind}. Received: {name}={value!r}")
    check_most(name, value)


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")


def check_seconds(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not value > 0:
        raise ValueError(f"`{name}` must be a positive number of seconds. Received: {value!r}")
    check_most(name, value)


def listed(name: str, items: Iterable[T]) -> list[T]:
    """List the items up to their limit, because they may be a huge range, or endless."""
    found = list(itertools.islice(items, MOST[name] + 1))
    if len(found) > MOST[name]:
        raise _too_large(name, "a list of more")
    return found


def check_options(**options: object) -> None:
    """Check the flags and the limited options, for a function that only passes them on."""
    check_flags(**{name: options[name] for name in _FLAGS if name in options})
    if options.get("sync_batch_norm") is not None:
        check_flags(sync_batch_norm=options["sync_batch_norm"])
    for name in options.keys() & MOST.keys():
        value = options[name]
        check_most(name, value)
        if isinstance(value, list | tuple | range):
            listed(name, value)


def _too_large(name: str, received: str) -> ValueError:
    return ValueError(
        f"`{name}` may be at most {MOST[name]:,}. Received: {received}. Ask for less."
    )
