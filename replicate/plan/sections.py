"""Divide a model into sections, so that one's weights travel while another computes."""

import itertools
import math
from collections.abc import Sequence

from replicate.plan import cost

SECTIONS = 14
CLUSTER_SECTIONS = 28  # Nothing hides the last one's exchange, so it must be short.
_PASSES = 3  # A step takes so many times as long as its forward pass.
_LEAST_BYTES = 8192  # a shorter copy takes no less time


def worthwhile(most: int, weights: int, seconds: float, room: float) -> int:
    """Return the number of sections for so many bytes of weights, and a forward pass that long.

    Sections hide copies behind arithmetic, and each costs the host a copy between every two GPUs.
    Where the arithmetic could hide little, there are fewer, as long as each fits in the `room`.
    """
    hidden = _PASSES * seconds * cost.LINK / (2 * weights or 1)
    return min(most, max(math.ceil(most * hidden), math.ceil(weights / room), 1))


def starts(sizes: Sequence[int], seconds: Sequence[float], fewest: int, most: int) -> list[int]:
    """Return the items that begin each section but the first, from each item's bytes and time.

    Both count, as a convolutional net has its time in early layers and its weights in late ones.
    Two sections at each end are half as large as the others: little hides the fetch and the
    update of the first ones, and no update can begin before the last ones have gone back.
    """
    total, time = sum(sizes), sum(seconds)
    count = min(most, max(fewest, total // (2 * _LEAST_BYTES) + 1))
    shares = (b / (total or 1) + s / (time or 1) for b, s in zip(sizes, seconds, strict=True))
    before = [0.0, *itertools.accumulate(shares)]
    widths = [1 if min(i, count - 1 - i) < 2 else 2 for i in range(count)]
    marks = (before[-1] * end / sum(widths) for end in itertools.accumulate(widths[:-1]))
    nearest = {min(range(len(before)), key=lambda i: abs(before[i] - mark)) for mark in marks}
    return sorted(nearest - {0, len(sizes)})
