"""Choose a step's settings for one batch, by trying those that fit on paper."""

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
from replicate.tracing.tensors import Nest
from replicate.tuning import wording
from replicate.tuning.search import Search, places_for
from replicate.tuning.trials import Attempt, CannotUndo, Trial, quickest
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
    def __init__(self, search: Search, take_up: Callable[[Target], StepFunction]) -> None:
        """`take_up` puts a setting in force, and gives a step that is traced under it."""
        self._search, self._take_up = search, take_up
        self._engine, self._group = search.engine, search.group
        self._latest: Candidate | None = None
        self._failure: tf.errors.OpError | None = None
        template = self._engine.template
        effect = "runs eagerly" if template.run_eagerly else user_code.of_training(template).effect
        has_effect = self._group.anywhere("a trial of settings", bool(effect))
        self._effect = (effect or "has side effects on another worker") if has_effect else ""

    def quickest(self, start: Target, trial: Trial) -> Chosen:
        """Time the best setting for each place of the weights, if there are several.

        The trials change nothing that is not put back.
        """
        trial.refuses_effects = True
        try:
            with trial:
                return self._quickest(start, trial) or self._leanest()
        except CannotUndo as obstacle:
            assert self._latest
            reason = f"the first setting that fits, since {obstacle}"
            return Chosen(self._latest.target, self._latest.step, reason)

    def run(self, settings: Iterable[Target], data: Nest) -> tuple[Chosen, Nest]:
        """Take the step for real, under the first of the settings that does not run out."""
        for target, reason in self._with_reasons(settings):
            attempt = Attempt(self._engine.template)
            try:
                step = self._take_up(target)
                if self._effect or self._group.count > 1 or not step.is_keras_graph:
                    attempt.can_be_repeated = False
                    return Chosen(target, step, reason), step(data)
                return Chosen(target, step, reason), attempt.run(step, data)
            except tf.errors.OpError as error:
                if not attempt.can_be_repeated:
                    raise
                self._note_failure(target, error)
        assert self._failure
        raise self._failure

    def _with_reasons(self, settings: Iterable[Target]) -> Iterator[tuple[Target, str]]:
        """Yield the settings, and last of all the one that needs least, in case that will do."""
        yield from ((target, wording.of_setting(target)) for target in settings)
        if leanest := self._search.leanest():
            yield leanest, self._why_leanest

    @property
    def _why_leanest(self) -> str:
        return f"the setting that needs the least memory, since {self.shortage}"

    def _note_failure(self, target: Target, error: tf.errors.OpError) -> None:
        # In a cluster, the other workers are waiting in that step.
        if not is_for_want_of_memory(error) or self._group.count > 1:
            raise error
        logger.info("%s ran out of memory.", wording.of_setting(target), exc_info=True)
        self._failure = error.with_traceback(None)  # That would keep the step's tensors.
        self._search.note_failure(target)

    def _leanest(self) -> Chosen:
        if not (leanest := self._search.leanest()):
            assert self._failure
            raise self._failure
        return Chosen(leanest, self._take_up(leanest), self._why_leanest)

    @property
    def shortage(self) -> str:
        return wording.of_shortage(self._engine, self._search.is_coupled)

    def _quickest(self, start: Target, trial: Trial) -> Chosen | None:
        timed, places, update = list[Candidate](), places_for(start), math.inf
        for place in places:
            timed += self._best_at(start.with_weights_on(place), trial, has_rival=len(places) > 1)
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

    def _best_at(self, start: Target, trial: Trial, has_rival: bool) -> Iterator[Candidate]:
        """Yield the first setting that fits, and one with `recompute` if that may be quicker."""
        settings = self._search.fitting(start)
        if not (first := next(settings, None)):
            return
        count, rivals = first.layout.micro_batches, list[Target]()
        if start.auto_micro_batches and count >= _MANY and not first.recompute:
            others = itertools.islice(
                self._search.fitting(dataclasses.replace(start, recompute=True)), 1
            )
            rivals = [other for other in others if _FEWER * other.layout.micro_batches <= count]
        found = self._first(
            itertools.chain([first], settings), trial if has_rival or rivals else None
        )
        if found:
            yield found
            if not found.target.recompute and (rival := self._first(rivals, trial)):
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

    def _first(self, settings: Iterable[Target], trial: Trial | None) -> Candidate | None:
        """Return the first of them. With a `trial` it is timed, and must not run out in that."""
        for target in settings:
            try:
                self._latest = found = Candidate(target, self._take_up(target))
                return self._timed(found, trial) if trial else found
            except tf.errors.OpError as error:
                self._note_failure(target, error)
        return None

    def _timed(self, found: Candidate, trial: Trial) -> Candidate:
        if self._effect:
            raise CannotUndo(f"its Python code {self._effect}")
        timing = f"timing {wording.of_setting(found.target)}"
        return found._replace(seconds=trial.seconds(found.step, lambda: waiting.begin(timing)))
