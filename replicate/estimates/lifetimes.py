"""Find each device's peak memory, from the order in which buffers are made and last read."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np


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
    grows: bool = False  # with the batch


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


class Timeline:
    """What each device holds, from launch to launch."""

    def __init__(
        self,
        launches: Sequence[Launch],
        resident: Mapping[str, Holdings],
        kept: Iterable[Hashable] = (),
    ) -> None:
        """`resident` is held all along, and the results in `kept` are held to the end."""
        self._buffers, self._resident = _lifetimes(launches, kept), resident
        # For each device, the bytes that do not grow with the batch, and those that do.
        changes: dict[str, np.ndarray] = collections.defaultdict(
            lambda: np.zeros((2, len(launches) + 2), "int64")
        )
        for device, held in resident.items():
            changes[device][0, 0] = held.total()
        for buffer in self._buffers:
            own = changes[buffer.device][int(buffer.result.grows)]
            own[buffer.first] += buffer.result.size
            own[buffer.last + 1] -= buffer.result.size
        self._held = {device: own.cumsum(1) for device, own in changes.items()}

    def peaks(self) -> dict[str, Holdings]:
        """Return what each device holds when it is fullest."""
        fullest = {device: held.sum(0).argmax() for device, held in self._held.items()}
        found = {device: Holdings(self._resident.get(device, {})) for device in self._held}
        for buffer in self._buffers:
            if buffer.first <= fullest[buffer.device] <= buffer.last:
                found[buffer.device][buffer.result.purpose] += buffer.result.size
        return found

    def growth(self, device: str, room: float, reserved: int = 0) -> float:
        """Return the largest factor on the batch with which the device stays within the `room`.

        The `reserved` bytes are needed all along, and grow with the batch too.
        """
        fixed, growing = self._held[device]
        return max(float(np.min((room - fixed) / np.maximum(growing + reserved, 1))), 0.0)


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
