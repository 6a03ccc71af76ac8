"""Find each device's peak memory, from the order in which buffers are made and last read."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple


class Purpose(NamedTuple):
    """What some bytes are for."""

    kind: str  # such as "weights" or "activations"
    layer: str = ""


Holdings = collections.Counter[Purpose]  # bytes


class Result(NamedTuple):
    """One result of a kernel. A view has no bytes, and keeps what it `shares` alive."""

    key: Hashable
    size: int
    purpose: Purpose
    shares: Sequence[Hashable] = ()


class Launch(NamedTuple):
    """One kernel or copy, as far as memory goes."""

    device: str
    reads: Sequence[Hashable]
    results: Sequence[Result] = ()
    in_place: bool = False  # It may write over an input that nothing else reads later.


@dataclasses.dataclass(eq=False)
class _Buffer:
    device: str
    result: Result
    shares: list["_Buffer"]
    first: int
    last: int


def peaks(
    launches: Sequence[Launch], resident: Mapping[str, Holdings], kept: Iterable[Hashable] = ()
) -> dict[str, Holdings]:
    """Return what each device holds when it is fullest.

    `resident` is held all along, and the results in `kept` are held to the end.
    """
    buffers = _lifetimes(launches, kept)
    changes: dict[str, list[int]] = collections.defaultdict(lambda: [0] * (len(launches) + 2))
    for buffer in buffers:
        changes[buffer.device][buffer.first] += buffer.result.size
        changes[buffer.device][buffer.last + 1] -= buffer.result.size
    fullest = {device: _highest_sum(own) for device, own in changes.items()}
    found = {device: Holdings(resident.get(device, {})) for device in (*resident, *changes)}
    for buffer in buffers:
        if buffer.first <= fullest[buffer.device] <= buffer.last:
            found[buffer.device][buffer.result.purpose] += buffer.result.size
    return found


def _highest_sum(changes: list[int]) -> int:
    sums = list(itertools.accumulate(changes))
    return sums.index(max(sums))


def _lifetimes(launches: Sequence[Launch], kept: Iterable[Hashable]) -> list[_Buffer]:
    latest: dict[Hashable, _Buffer] = {}
    buffers = []
    for turn, launch in enumerate(launches):
        for key in filter(latest.__contains__, launch.reads):
            latest[key].last = turn
        for result in launch.results:
            shares = [latest[key] for key in result.shares if key in latest]
            latest[result.key] = _Buffer(launch.device, result, shares, turn, turn)
            buffers.append(latest[result.key])
    for key in filter(latest.__contains__, kept):
        latest[key].last = len(launches)
    for buffer in reversed(buffers):
        for shared in buffer.shares:
            shared.last = max(shared.last, buffer.last)
    ending: dict[tuple[int, int], _Buffer] = {}
    for buffer in buffers:
        if launches[buffer.first].in_place:
            if reused := ending.pop((buffer.first, buffer.result.size), None):
                reused.last -= 1
        ending[buffer.last, buffer.result.size] = buffer
    return buffers
