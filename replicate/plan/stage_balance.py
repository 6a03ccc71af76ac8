"""Divide a row of loads into a pipeline's stages."""

from collections.abc import Sequence

import numpy as np

Loads = Sequence[float] | np.ndarray
_SLACK = 1.04  # a narrower cut is worth this much more load on the heaviest stage


def balance(loads: Loads, widths: Loads, shares: Loads) -> list[int]:
    """Return where each stage but the last ends. Each is to bear its share of the loads.

    `widths[i]` is the load on the link of a cut before item `i`. The heaviest stage or link sets a
    pipeline's pace.
    """
    before = np.concatenate([[0.0], np.cumsum(loads)])
    limit = lightest_bottleneck(loads, shares, widths) * _SLACK + 1e-12
    widths = np.where(np.asarray(widths) <= limit, widths, np.inf)
    # `passed[end]` is the least that the stages so far can pass, if they end there.
    passed, starts = np.where(np.arange(len(before)) == 0, 0.0, np.inf), []
    for share in np.divide(shares, np.mean(shares)):
        options = passed + [*widths, 0.0]  # noqa: RUF005
        passed, start = np.full_like(passed, np.inf), np.zeros(len(before), int)
        for end in range(1, len(before)):
            allowed = np.where(before[end] - before[:end] <= limit * share, options[:end], np.inf)
            start[end] = end - 1 - allowed[::-1].argmin()
            passed[end] = allowed[start[end]]
        starts.append(start)
    ends = [len(loads)]
    for start in starts[:0:-1]:
        ends.insert(0, int(start[ends[0]]))
    return ends[:-1]


def lightest_bottleneck(loads: Loads, shares: Loads, widths: Loads | None = None) -> float:
    """Return the heaviest stage's or link's load, in the best division into consecutive stages.

    A stage's load counts for less if its share is above the mean.
    """
    before = np.concatenate([[0.0], np.cumsum(loads)])
    first, *others = np.divide(shares, np.mean(shares))
    best = np.where(np.arange(len(before)) == 0, np.inf, before / first)
    for share in others:
        best[:-1] = np.maximum(best[:-1], 0.0 if widths is None else widths)
        ends = range(1, len(before))
        best[1:] = [np.maximum(best[:n], (before[n] - before[:n]) / share).min() for n in ends]
    return float(best[-1])
