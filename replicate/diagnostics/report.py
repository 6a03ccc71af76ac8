"""Compare two observations of a step, and report what `verify` found."""

import collections
import dataclasses
import re
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from replicate.diagnostics.observations import (
    CHANGES,
    GRADIENTS,
    LAYER_OUTPUTS,
    Observation,
    Observed,
    magnitude,
)
from replicate.util.devices import short_name

_MOVES_DATA = ("_Arg", "_Retval", "_Send", "_Recv", "_Host", "Const", "Identity", "NoOp")
_MARGIN = 8  # A difference may be so many times one device's own rounding,
_LEAST_ALLOWED = 1e-3  # or this, if that is more.
_ALL_ROUNDING = 0.2  # A tensor that rounding changes by this much of itself says nothing.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    ok: bool
    _text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def rounding(want: Observation, nudged: Iterable[Observation]) -> dict[Hashable, float]:
    """Return how far each value moves, at most, when the weights change in their last digit."""
    found: dict[Hashable, float] = collections.defaultdict(float)
    for other in nudged:
        for key, value, own in _pairs(want, other):
            distance = _distance(value, own)
            found[key] = max(found[key], distance if np.isfinite(distance) else 0.0)
    return found


def compare(
    want: Observation,
    got: Observation,
    rounding: dict[Hashable, float],
    epsilon: float,
    remarks: list[str],
) -> Report:
    """`epsilon` is the precision of the coarsest type in which the model computes."""
    if broken := next(filter(_is_broken, want.values.values()), None):
        place = f" of '{broken.layer}'" if broken.layer else ""
        text = f"Nothing can be compared: one device itself gives NaN, in the {broken.kind}{place}."
        return Report(False, f"{text} Check the data, the loss and the learning rate.")
    sizes = {key: magnitude(v.numbers[np.isfinite(v.numbers)]) for key, v in want.values.items()}
    largest: dict[str, float] = collections.defaultdict(float)
    for key, value in want.values.items():
        largest[value.kind] = max(largest[value.kind], sizes[key])
    worst: dict[str, tuple[float, float]] = {}  # each kind's difference, with what is allowed
    suspects, unjudged = [], 0
    for key, value, other in _pairs(want, got):
        # A gradient that is zero in theory is all rounding: judge it by the others.
        floor = 1e-2 * largest[value.kind] if value.kind in (GRADIENTS, CHANGES) else 1e-3
        scale, distance = max(sizes[key], floor, 1e-12), _distance(value, other)
        if np.isfinite(distance) and rounding[key] > _ALL_ROUNDING * sizes[key]:
            unjudged += sizes[key] > floor
            continue
        allowed = max(_MARGIN * rounding[key] / scale, _MARGIN * epsilon, _LEAST_ALLOWED)
        found = distance / scale, allowed
        worst[value.kind] = max(worst.get(value.kind, found), found, key=lambda x: x[0] / x[1])
        suspects += [value] if distance / scale > allowed else []
    lines = [f"The replicas {'DO NOT match' if suspects else 'match'} one device.", *remarks]
    if first := next((value for value in suspects if value.layer), None):
        lines.append(f"First layer that differs: '{first.layer}' ({first.kind}).")
    lines.append("Largest relative differences, and what one device's own rounding allows:")
    lines += [f"  {kind:<19} {gap:.1e}  {most:.1e}" for kind, (gap, most) in worst.items()]
    if unjudged:
        lines.append(f"On one device, rounding alone swamps {unjudged} tensors. They are left out.")
    return Report(not suspects, "\n".join(lines + _placement(got.nodes)))


def _is_broken(value: Observed) -> bool:
    """Outputs may be infinite on purpose, as masked logits are."""
    may_be_infinite = "outputs" in value.kind
    return bool((np.isnan(value.numbers) if may_be_infinite else ~np.isfinite(value.numbers)).any())


def _pairs(
    want: Observation, got: Observation
) -> Iterator[tuple[Hashable, Observed, Observed | None]]:
    for key, value in want.values.items():
        other = got.values.get(key)
        if other is not None and other.numbers.shape == value.numbers.shape:
            yield key, value, other
        elif value.kind != LAYER_OUTPUTS:  # The other side may have made that call inside a loop.
            yield key, value, None


def _distance(want: Observed, got: Observed | None) -> float:
    if got is None:
        return np.inf
    with np.errstate(invalid="ignore"):  # Equal infinities do not differ.
        found = magnitude(np.where(want.numbers == got.numbers, 0, want.numbers - got.numbers))
    return max(found - want.resolution, 0.0) if np.isfinite(found) else np.inf


def _placement(nodes: list[tf.compat.v1.NodeDef]) -> list[str]:
    counts: collections.Counter[str] = collections.Counter()
    strays = collections.defaultdict(set)
    for node in nodes:
        if not node.op.startswith(_MOVES_DATA):
            device = short_name(node.device)
            counts[device] += 1
            meant = re.search(r"replica_\d+_on_([A-Z]+)_(\d+)", node.name)
            if meant and device != ":".join(meant.groups()):
                strays[device].add(node.op)
    lines = ["Ops that ran in the step, by device:"]
    for device, count in sorted(counts.items()):
        note = f", of the replicas': {', '.join(sorted(strays[device]))}" if strays[device] else ""
        lines.append(f"  {device:<6} {count}{note}")
    return lines
