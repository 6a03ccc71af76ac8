"""Find on paper the settings under which a step fits, from the quickest to the most frugal.

Every process of a cluster takes the same turns, and goes by the fullest GPU of all.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replicate.driver.engine import Engine
from replicate.driver.target import Target
from replicate.emit.process_group import ALONE, ProcessGroup
from replicate.estimates import paper
from replicate.estimates.estimate import USABLE, Estimate
from replicate.parameters import layer_traits
from replicate.tuning import shares
from replicate.util import limits, waiting
from replicate.util.shortcuts import Shortcut

_AFTER_A_FAILURE = 0.6  # The next setting must need so much of what one that ran out needed.
_MOST_FAILURES = 4  # among the counts of micro-batches, before something else is tried
_FEW = 4  # micro-batches


class _Verdict(NamedTuple):
    fullness: float  # in any process. Up to 1 fits.
    estimate: Estimate | None  # this process's


@dataclasses.dataclass
class Search:
    engine: Engine
    work: paper.Workload
    group: ProcessGroup
    lengths_vary: bool = False  # The step's graph then leaves them open.
    limit: float = 1.0  # of fullness. It falls when a setting that seemed to fit runs out.
    may_add_effects: bool = False
    is_coupled: bool = False  # Micro-batches were found to save too little.
    _verdicts: dict[Target, _Verdict] = dataclasses.field(default_factory=dict)
    _failed: set[Target] = dataclasses.field(default_factory=set)

    def fitting(self, start: Target) -> Iterator[Target]:
        """Yield each setting that seems to fit, with the weights' place of `start` and no laxer.

        Tell it of any that ran out of memory before you ask for the next.
        """
        yield from self._with_any_shares(start)
        if not start.recompute and (start.auto or start.auto_micro_batches):
            fewest = start.with_micro_batches(self.engine.asked.layout.micro_batches)
            yield from self._with_any_shares(dataclasses.replace(fewest, recompute=True))

    def note_failure(self, target: Target) -> None:
        self._failed.add(target)
        if 0 < (fullness := self.verdict(target).fullness) <= self.limit:
            self.limit = _AFTER_A_FAILURE * fullness

    @property
    def has_failures(self) -> bool:
        return bool(self._failed)

    def leanest(self) -> Target | None:
        """Return the setting that needs the least memory, if it needs less than any that failed."""
        least = min(self._verdicts, key=lambda target: self._verdicts[target].fullness)
        return None if least in self._failed else least

    def verdict(self, target: Target) -> _Verdict:
        """A step that cannot be estimated seems to take no memory."""
        if target not in self._verdicts:
            waiting.begin("estimating the memory of each setting")
            own = self._as_it_will_run(target)
            found = paper.estimate_if_possible(self.engine, self.work, own, self.may_add_effects)
            fullness = max(self.group.everyones([found.fullness if found else 0.0]))
            self._verdicts[target] = _Verdict(fullness, found)
        return self._verdicts[target]

    def known_fullness(self, target: Target) -> float | None:
        return self._verdicts[target].fullness if target in self._verdicts else None

    def know(self, target: Target, found: Estimate) -> None:
        self._verdicts[target] = _Verdict(found.fullness, found)

    def _as_it_will_run(self, target: Target) -> Target:
        """With open lengths XLA is not chosen, and only `recompute` takes sequences in chunks."""
        if not self.lengths_vary:
            return target
        disabled = target.disabled | (set() if target.recompute else {Shortcut.CHUNKS})
        uncompiled = self.work.jit_compile is not True
        return dataclasses.replace(target, disabled=disabled, uncompiled=uncompiled)

    def _with_any_shares(self, start: Target) -> Iterator[Target]:
        yield from self._with_any_count(start)
        if start.auto_shares and (other := self._by_memory(start)):
            yield from self._with_any_count(other)

    def _by_memory(self, start: Target) -> Target | None:
        found = self.verdict(start).estimate
        if self.group.anywhere("a trial of settings", not found) or not found:
            return None
        held = np.reshape(found.slices.held, (len(start.layout.replicas), -1)).sum(1)
        pairs = zip(held.tolist(), start.layout.replicas, strict=True)
        most = [rows * found.growth(self.limit, own) for rows, own in pairs]
        is_fixed = keeps_slices(self.engine) or start.process_group.sharded
        return shares.by_memory(start, self.work.rows or 1, most, self.group, is_fixed)

    def _with_any_count(self, target: Target) -> Iterator[Target]:
        """Each count is the least that could do, so the first that fits is the fewest."""
        rows = max(target.rows_by_replica(self.work.rows or 1))
        self.verdict(target)  # This builds the model's layers.
        is_free = target.auto_micro_batches and not keeps_slices(self.engine)
        most = min(rows, limits.MOST["micro_batches"]) if is_free else 0
        tried: list[Target] = []
        while True:
            if self.verdict(target).fullness <= self.limit and target not in self._failed:
                yield target
            tried.append(target)
            is_hopeless = len(self._failed.intersection(tried)) >= _MOST_FAILURES
            if is_hopeless or target.layout.micro_batches >= most:
                return
            if not (size := self._smaller_slice(tried)):
                return
            target = target.with_micro_batches(min(-(-rows // size), most))

    def _smaller_slice(self, tried: list[Target]) -> int:
        """Return the most rows that a slice may have after those counts, or 0 if none would do.

        A plan of many micro-batches takes long to make. So two of a few come first, which show
        how much stays whatever the count, as where batch norm holds them all.
        """
        last, rows = tried[-1], self.work.rows
        size, count = last.rows_of_a_slice(rows), last.layout.micro_batches
        if not self.verdict(last).fullness:  # It ran out, and there is no estimate.
            return size // 2
        if size * self._growth(last, 1 / USABLE) < 1:
            return 0
        divided = [target for target in tried if target.layout.micro_batches > 1]
        if len(divided) < 2:
            wanted = max(min(int(size * self._growth(last, self.limit)), size - 1), 1)
            return wanted if count * size <= _FEW * wanted else max(wanted, -(-size // 2))
        earlier, fullness = (self.verdict(target).fullness for target in divided[-2:])
        for_each_row = (earlier - fullness) / (divided[-2].rows_of_a_slice(rows) - size)
        if fullness - for_each_row * (size - 1) > self.limit:
            self.is_coupled |= fullness - for_each_row * size > 1
            return 0
        spare = math.ceil((fullness - self.limit) / max(for_each_row, 1e-9))
        return max(size - max(spare, 1), 1)

    def _growth(self, target: Target, fullness: float) -> float:
        found = self.verdict(target).estimate
        return min(self.group.everyones([found.growth(fullness) if found else math.inf]))


def keeps_slices(engine: Engine) -> bool:
    """Tell whether other slices would give another result, since batch norm takes each alone."""
    return engine.asked.normalizes_slices and layer_traits.trains_batch_norm(engine.template)


def places_for(target: Target) -> list[str]:
    """Return where the weights may be put, from what is likeliest to be quick."""
    if not target.auto:
        return [target.weights_device]
    return ["CPU:0"] if target.broken_links else ["spread", "CPU:0"]


def estimate(engine: Engine, work: paper.Workload, may_add_effects: bool = False) -> Estimate:
    """Estimate the step as it is set now. If that does not fit, take what "auto" would turn to."""
    found = paper.estimate(engine, work, may_add_effects=may_add_effects)
    if found.fits or not engine.target.has_choices:
        return found
    now = dataclasses.replace(engine.target, auto_shares=False)  # That takes all the processes.
    search = Search(engine, work, ALONE, may_add_effects=may_add_effects)
    search.know(now, found)
    settings = (t for on in places_for(now) for t in search.fitting(now.with_weights_on(on)))
    return search.verdict(next(settings, None) or search.leanest() or now).estimate or found
