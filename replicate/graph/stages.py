"""Choose the calls that end a pipeline's stages."""

import difflib
import itertools
from collections.abc import Sequence

import numpy as np

from replicate.graph import costs
from replicate.graph.plan import host_calls
from replicate.graph.program import Call, Program

_MEMORY_SHARE = 0.2  # how much memory counts in a stage's load, beside work
_ASSUMED_ROWS = 32
_SLACK = 1.04  # a narrower cut is worth this much more load on the heaviest stage


def choose_cuts(program: Program, stages: int | Sequence[str]) -> list[Call]:
    if stages == 1:
        return []
    on_host = host_calls(program)[1]
    calls = [call for call in program.calls if call not in on_host and not call.is_plumbing]
    if not isinstance(stages, int):
        return _named(program, calls, stages)
    if len(calls) < stages:
        raise ValueError(
            f"A stage would be empty: the model has {len(calls)} layers that run on the devices. "
            f"Received: stages={stages}. Ask for fewer stages."
        )
    work = np.array([costs.work(call) for call in calls], float)
    memory = np.array([costs.memory(call, _ASSUMED_ROWS) for call in calls], float)
    loads = (1 - _MEMORY_SHARE) * work / max(work.sum(), 1)
    loads += _MEMORY_SHARE * memory / max(memory.sum(), 1)
    return [calls[end - 1] for end in balance(loads, _widths(program, calls), stages)]


def balance(loads: Sequence[float] | np.ndarray, widths: Sequence[float], stages: int) -> list[int]:
    """Where each stage but the last ends. `widths[i]` is what a cut before item `i` must pass."""
    before = np.concatenate([[0.0], np.cumsum(loads)])
    limit = lightest_bottleneck(loads, stages) * _SLACK + 1e-12
    # `passed[end]` is the least that the stages so far can pass, if they end there.
    passed, starts = np.where(np.arange(len(before)) == 0, 0.0, np.inf), []
    for _ in range(stages):
        options = passed + [*widths, 0.0]  # noqa: RUF005
        passed, start = np.full_like(passed, np.inf), np.zeros(len(before), int)
        for end in range(1, len(before)):
            allowed = np.where(before[end] - before[:end] <= limit, options[:end], np.inf)
            start[end] = end - 1 - allowed[::-1].argmin()
            passed[end] = allowed[start[end]]
        starts.append(start)
    ends = [len(loads)]
    for start in starts[:0:-1]:
        ends.insert(0, int(start[ends[0]]))
    return ends[:-1]


def lightest_bottleneck(loads: Sequence[float] | np.ndarray, stages: int) -> float:
    """The heaviest stage's load, in the best division into consecutive stages."""
    before = np.concatenate([[0.0], np.cumsum(loads)])
    best = before
    for _ in range(stages - 1):
        best = np.array(
            [np.maximum(best[:n], total - before[:n]).min() for n, total in enumerate(before, 1)]
        )
    return float(best[-1])


def _widths(program: Program, calls: list[Call]) -> list[float]:
    """The bytes a row that are made before each call, and used by it or later."""
    position = {call: i for i, call in enumerate(calls)}
    made, last_use, current = {}, {}, -1
    for call in program.calls:
        current = position.get(call, current)
        last_use.update(dict.fromkeys(call.inputs, current + (call not in position)))
        if call in position:
            made.update(dict.fromkeys(call.outputs, current))
    changes = [0.0] * (len(calls) + 2)
    for slot in filter(last_use.__contains__, made):
        changes[made[slot] + 1] += costs.row_bytes(slot)
        changes[last_use[slot] + 1] -= costs.row_bytes(slot)
    return list(itertools.accumulate(changes))[: len(calls)]


def _named(program: Program, calls: list[Call], names: Sequence[str]) -> list[Call]:
    on_devices = set(calls)
    done = list(itertools.accumulate(call in on_devices for call in program.calls))
    ends = sorted((done[_last_call_of(name, program)], name) for name in names)
    for (previous, _), (end, name) in itertools.pairwise([(0, ""), *ends]):
        if end in (previous, len(calls)):
            raise ValueError(
                f"A cut after '{name}' leaves a stage empty: every stage needs a layer that runs "
                f"on its device, and look-ups run on the host. Received: stages={list(names)}. "
                "Name a layer between the first and the last, once for each cut."
            )
    return [calls[end - 1] for end, _ in ends]


def _last_call_of(name: str, program: Program) -> int:
    """A name is a layer's or a nested model's, or a path such as "backbone/block3"."""
    paths = {
        "/".join(parts[:depth]): i
        for i, parts in enumerate(call.path.split("/") for call in program.calls)
        for depth in range(1, len(parts) + 1)
    }
    found = [name] if name in paths else [path for path in paths if path.endswith(f"/{name}")]
    if len(found) > 1:
        raise ValueError(f"Several layers are named '{name}'. Cut after one of {found}.")
    if not found:
        known = {*paths, *(path.rpartition("/")[2] for path in paths)}
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise ValueError(
            f"Expected `stages` to name layers of the model's graph. Received: '{name}'. "
            f"The nearest is '{''.join(nearest)}'."
        )
    return paths[found[0]]
