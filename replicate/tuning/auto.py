"""Choose `weights_device` and `recompute`, by timing the settings that fit on the first batch."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from replicate.driver.engine import Engine
from replicate.driver.target import Target
from replicate.emit.errors import is_for_want_of_memory
from replicate.estimates import paper
from replicate.steps.step_function import StepFunction
from replicate.tracing import user_code
from replicate.tuning.trials import CannotUndo, Trial, quickest
from replicate.util import units, waiting
from replicate.util.notices import logger

_NEGLIGIBLE = 0.03  # of a step


class _Timed(NamedTuple):
    seconds: float
    target: Target
    step: StepFunction


def choose(
    engine: Engine, trial: Trial, work: paper.Workload, make: Callable[[], StepFunction]
) -> StepFunction:
    """Leave the engine with the quickest settings, and return their step, ready to run.

    `make` gives a new step, which is traced under the engine's settings at its first call.
    """
    chooser = _Chooser(engine, trial, work, make)
    try:
        with trial:
            chooser.time_all()
    except CannotUndo as obstacle:
        step, reason = chooser.latest or make(), f"the first setting that fits, since {obstacle}"
    else:
        step, reason = chooser.winner()
    waiting.end()
    if not engine.process_group.index:
        print(f'replicate: "auto" chose {reason}. To pin it, pass {_arguments(engine.target)}.')
    return step


class _Chooser:
    def __init__(
        self, engine: Engine, trial: Trial, work: paper.Workload, make: Callable[[], StepFunction]
    ) -> None:
        self._engine, self._trial, self._work, self._make = engine, trial, work, make
        self._timed: list[_Timed] = []
        self._update_seconds = math.inf  # with the weights spread
        self._effect = user_code.of_training(engine.template).effect
        self.latest: StepFunction | None = None
        trial.refuses_effects = True

    def time_all(self) -> None:
        """Time each placement, with `recompute` only if it does not fit without."""
        asked, broken = self._engine.asked, self._engine.target.broken_links
        for place in ["CPU:0"] if broken else ["spread", "CPU:0"]:
            for recompute in sorted({asked.recompute, True}):
                target = self._setting(place, recompute)
                if self._fits(target) and self._time(target):
                    break
            if place == "spread" and self._cannot_be_beaten():
                return

    def _setting(self, place: str, recompute: bool) -> Target:
        return dataclasses.replace(self._engine.target.with_weights_on(place), recompute=recompute)

    def _cannot_be_beaten(self) -> bool:
        """Tell whether to spare the user a second start-up.

        Weights on the CPU relieve the GPUs of the update alone, and add copies. So they can save
        no more than the time of that update.
        """
        if not self._timed or self._timed[0].target.recompute != self._engine.asked.recompute:
            return False
        group, (seconds, _, step) = self._engine.process_group, self._timed[0]
        update = step.update_alone()
        if group.anywhere("a trial of settings", update is None) or update is None:
            return False
        update()
        self._update_seconds = quickest(update, group, seconds=0)
        return self._update_seconds < _NEGLIGIBLE * seconds

    def _fits(self, target: Target) -> bool:
        waiting.begin("estimating the memory of each setting")
        found = paper.estimate_if_possible(self._engine, self._work, target)
        is_too_large = bool(found and not paper.fits(found))
        return not self._engine.process_group.anywhere("a trial of settings", is_too_large)

    def _time(self, target: Target) -> bool:
        """Time the step under this target. Return False if it runs out of memory after all."""
        engine = self._engine
        try:
            engine.use(target)
            self.latest = step = self._make()
            is_untimed = engine.template.run_eagerly or self._effect
            if engine.process_group.anywhere("a trial of settings", bool(is_untimed)):
                raise CannotUndo(f"its Python code {self._effect or 'runs eagerly'}")
            timing = f"timing {_arguments(target)}"
            seconds = self._trial.seconds(step, lambda: waiting.begin(timing))
        except tf.errors.OpError as error:
            # In a cluster, the other workers are waiting in that step.
            if not is_for_want_of_memory(error) or engine.process_group.count > 1:
                raise
            logger.info("%s ran out of memory.", _arguments(target), exc_info=True)
            return False
        self._timed.append(_Timed(seconds, target, step))
        return True

    def winner(self) -> tuple[StepFunction, str]:
        if not self._timed:
            self._engine.use(self._setting("CPU:0", recompute=True))
            return self._make(), "the setting that needs the least memory, since none seems to fit"
        seconds, target, step = min(self._timed, key=lambda each: each.seconds)
        if target != self._engine.target:
            self._engine.use(target)
        times = [f"{units.duration(t.seconds)} {_words(t.target)}" for t in self._timed]
        if self._update_seconds < _NEGLIGIBLE * seconds and not times[1:]:
            times.append(f"at least {units.duration(seconds - self._update_seconds)} on the CPU")
        reason = f"weights {_words(target)} (a step takes {', and '.join(times)})"
        return step, reason


def _words(target: Target) -> str:
    return ("spread" if target.spread else "on the CPU") + " with recompute" * target.recompute


def _arguments(target: Target) -> str:
    return f'weights_device="{target.weights_device}"' + ", recompute=True" * target.recompute
