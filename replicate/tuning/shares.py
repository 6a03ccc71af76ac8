"""Divide the work among devices that differ: the batch among replicas, and layers among stages."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from replicate._compat import tf_devices
from replicate.driver.target import Target
from replicate.emit.process_group import ProcessGroup

_ALIKE = 1.1  # Equal cards differ so much in memory, as when one drives a display.


def by_speed(target: Target, speeds: Sequence[float], keeps_slices: bool) -> Target:
    """`speeds` has every process's devices. A replica's slowest stage sets its pace."""
    each = np.reshape(speeds, (-1, target.layout.stages))
    stages = (each / each.mean(1, keepdims=True)).mean(0)
    if not isinstance(target.stages, int):  # The user has made the cuts.
        stages = np.ones_like(stages)
    shares = None if keeps_slices else _unless_equal((each / stages).min(1))
    return dataclasses.replace(target, shares=shares, stage_shares=_unless_equal(stages))


def by_memory(
    target: Target, rows: int, most_rows: list[float], group: ProcessGroup, keeps_slices: bool
) -> Target | None:
    """Move work away from the smaller GPUs, or return None if they are all alike.

    `most_rows` has what each of this process's replicas can hold, of the batch's `rows`.
    """
    limits = tf_devices.memory_limits()
    memory = group.everyones([limits.get(device, math.inf) for device in target.layout.devices])
    if max(memory) <= _ALIKE * min(memory):
        return None
    stages = np.reshape(memory, (-1, target.layout.stages)).min(0)
    if isinstance(target.stages, int) and stages.max() > _ALIKE * stages.min():
        return dataclasses.replace(target, stage_shares=_unless_equal(stages))
    room = np.floor(group.everyones(most_rows))
    if keeps_slices or room.min() < 1:
        return None
    wanted = np.array(target.shares or np.ones(len(room)))
    return dataclasses.replace(target, shares=_unless_equal(_within(room, wanted, rows)))


def _within(room: np.ndarray, wanted: np.ndarray, rows: int) -> np.ndarray:
    """Divide the rows as they are `wanted`, and hand on what exceeds a replica's `room`."""
    is_full = np.zeros(len(room), bool)
    while not is_full.all():
        each = wanted * (rows - room[is_full].sum()) / wanted[~is_full].sum()
        if (each <= room)[~is_full].all():
            return np.where(is_full, room, each)
        is_full |= each > room
    return room


def _unless_equal(shares: np.ndarray) -> tuple[float, ...] | None:
    rounded = tuple(np.round(shares / shares.min(), 2).tolist())
    return rounded if max(rounded) > 1 else None
