"""Choose a step's settings on one batch, by trying those that fit on paper."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from replicate.driver.target import Target
from replicate.emit.errors import is_for_want_of_memory
from replicate.steps.step_function import StepFunction
from replicate.tracing import user_code
from replicate.tuning import wording
from replicate.tuning.search import Search, places_for
from replicate.tuning.trials import CannotUndo, Trial, quickest
from replicate.util import units, waiting
from replicate.util.notices import logger

_NEGLIGIBLE = 0.03  # of a step
_MANY = 8  # micro-batches. Their launches may then cost more than `recompute` would.
_FEWER = 4  # times, that `recompute` must need to be worth a trial


class Candidate(NamedTuple):
    target: Target
    step: StepFunction
    seconds: float = math.inf


class Chosen(NamedTuple):
    target: Target
    step: StepFunction
    reason: str


class Choice:
    """The trials change nothing that is not put back."""

    def __init__(
        self, search: Search, trial: Trial, take_up: Callable[[Target], StepFunction]
    ) -> None:
        """`take_up` puts a setting in force, and gives a step that is traced under it."""
        self._search, self._trial, self._take_up = search, trial, take_up
        self._engine, self._group = search.engine, search.group
        self._latest: Candidate | None = None
        self._failure: tf.errors.OpError | None = None
        trial.refuses_effects = True

    def quickest(self, start: Target) -> Chosen:
        """Time the best setting for each place of the weights, if there are several."""
        return self._made(lambda: self._quickest(start))

    def first_that_fits(self, settings: Iterable[Target]) -> Chosen:
        def first() -> Chosen | None:
            found = self._first(settings, times=False)
            return found and Chosen(found.target, found.step, wording.of_setting(found.target))

        return self._made(first)

    def _made(self, choose: Callable[[], Chosen | None]) -> Chosen:
        is_short = False
        try:
            with self._trial:
                if chosen := choose():
                    return chosen
                is_short, leanest = True, self._search.leanest()
                if not self._first([leanest] if leanest else [], times=False):
                    assert self._failure
                    raise self._failure
            reason = ""
        except CannotUndo as obstacle:
            reason = f"the first setting that fits, since {obstacle}"
        assert self._latest
        if is_short:
            reason = f"the setting that needs the least memory, since {self.shortage}"
        return Chosen(self._latest.target, self._latest.step, reason)

    @property
    def shortage(self) -> str:
        return wording.of_shortage(self._engine, self._search.is_coupled)

    def _quickest(self, start: Target) -> Chosen | None:
        timed, places, update = list[Candidate](), places_for(start), math.inf
        for place in places:
            timed += self._best_at(start.with_weights_on(place), times=len(places) > 1)
            if place == "spread" and places[1:] and len(timed) == 1:
                update = self._seconds_of_update(timed[0], start)
                if update < _NEGLIGIBLE * timed[0].seconds:
                    break
        if not timed:
            return None
        target, step, seconds = min(timed, key=lambda each: each.seconds)
        times = [f"{units.duration(t.seconds)} {wording.of_trial(t.target)}" for t in timed]
        if update < _NEGLIGIBLE * seconds and not times[1:]:
            times.append(f"at least {units.duration(seconds - update)} on the CPU")
        detail = f" (a step takes {', and '.join(times)})" if seconds < math.inf else ""
        return Chosen(target, step, wording.of_setting(target) + detail)

    def _best_at(self, start: Target, times: bool) -> Iterator[Candidate]:
        """Yield the first setting that fits, and one with `recompute` if that may be quicker."""
        if not (first := self._first(self._search.fitting(start), times)):
            return
        count, rivals = first.target.layout.micro_batches, list[Target]()
        if start.auto_micro_batches and count >= _MANY and not first.target.recompute:
            others = self._search.fitting(dataclasses.replace(start, recompute=True))
            rivals = [
                t for t in itertools.islice(others, 1) if _FEWER * t.layout.micro_batches <= count
            ]
        if rivals and not times:
            first = first._replace(seconds=self._trial.seconds(first.step))
        yield first
        if rival := self._first(rivals, times=True):
            yield rival

    def _seconds_of_update(self, spread: Candidate, start: Target) -> float:
        """Return the most that weights on the CPU could save, which may spare a second start-up.

        They relieve the GPUs of the update alone, and add copies. But if memory is short, they
        may also allow a quicker setting.
        """
        if spread.target != start.with_weights_on("spread"):
            return math.inf
        update = spread.step.update_alone()
        if self._group.anywhere("a trial of settings", update is None) or update is None:
            return math.inf
        update()
        return quickest(update, self._group, seconds=0)

    def _first(self, settings: Iterable[Target], times: bool) -> Candidate | None:
        """Return the first of them that does not run out of memory after all."""
        for target in settings:
            try:
                return self._tried(target, times)
            except tf.errors.OpError as error:
                # In a cluster, the other workers are waiting in that step.
                if not is_for_want_of_memory(error) or self._group.count > 1:
                    raise
                logger.info("%s ran out of memory.", wording.of_setting(target), exc_info=True)
                # Its traceback would keep the step's tensors.
                self._failure, self._latest = error.with_traceback(None), None
            self._search.note_failure(target)
        return None

    def _tried(self, target: Target, times: bool) -> Candidate:
        self._latest = found = Candidate(target, self._take_up(target))
        template = self._engine.template
        effect = user_code.of_training(template).effect
        if self._group.anywhere("a trial of settings", bool(template.run_eagerly or effect)):
            raise CannotUndo(f"its Python code {effect or 'runs eagerly'}")
        if times:
            timing = f"timing {wording.of_setting(target)}"
            return found._replace(
                seconds=self._trial.seconds(found.step, lambda: waiting.begin(timing))
            )
        if self._group.count == 1:
            self._trial.run(found.step)
        return found
