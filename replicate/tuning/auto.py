"""Keep a step's settings fit for its batches, where the user has left them to "auto".

The first training step chooses. After that, each batch that is larger than all before it is planned
for, and its step can be undone. The settings only ever become more frugal.
"""

import dataclasses
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_loops, tf_graphs
from replicate.driver.engine import Engine
from replicate.driver.target import Retarget, Target, unchanged
from replicate.emit.errors import OutOfMemory
from replicate.estimates import out_of_memory, paper
from replicate.feeding import lookahead
from replicate.feeding.local_rows import LocalRows
from replicate.parameters.optimizer_state import optimizers_of
from replicate.steps.keras_steps import Steps
from replicate.steps.step_function import StepFunction
from replicate.tracing.tensors import Nest
from replicate.tuning import shares, speeds, wording
from replicate.tuning.choice import Choice, Chosen
from replicate.tuning.search import Search, keeps_slices, places_for
from replicate.tuning.trials import Trial
from replicate.util import waiting
from replicate.util.notices import logger

Shapes = tuple[tuple[int, ...], ...]  # of a batch's tensors


class Tuner:
    """What "auto" has found out about one model. It outlasts a `compile`."""

    def __init__(self, engine: Engine, after_moves: Callable[[], None]) -> None:
        """It calls `after_moves` when steps that were traced earlier no longer hold."""
        self.engine, self._after_moves = engine, after_moves
        self.chosen_for: Hashable = None

    def what_is_trained(self) -> Hashable:
        template = self.engine.template
        return tuple(map(type, optimizers_of(template))), tuple(map(id, template.trainable_weights))

    @functools.cached_property
    def _speeds(self) -> list[float]:
        engine, layout = self.engine, self.engine.target.layout
        if sum(engine.target.replica_counts) * layout.stages == 1:
            return [1.0]
        waiting.begin("measuring the speed of each device")
        return speeds.measure(engine.template, layout.devices, engine.process_group)

    def laxest(self) -> Target:
        """Return the settings that would be quickest, if memory were no limit."""
        engine, asked = self.engine, self.engine.asked
        target = engine.target.with_micro_batches(asked.layout.micro_batches)
        target = dataclasses.replace(target, recompute=asked.recompute)
        if not asked.auto_shares:
            return target
        # A worker that has its own shard keeps those rows.
        is_fixed = keeps_slices(engine) or engine.process_group.sharded
        return shares.by_speed(target, self._speeds, is_fixed)

    def use(self, target: Target) -> None:
        if (before := self.engine.target) != target:
            self.engine.use(target)
            if _placing(before) != _placing(target):
                self._after_moves()


class TunedStep:
    """This stands in for a step function, and runs each batch under settings that fit it."""

    def __init__(
        self,
        tuner: Tuner,
        model: keras.Model,
        steps: Steps,
        name: str,
        make: Callable[[Retarget], StepFunction],
    ) -> None:
        self._tuner, self._engine, self._model = tuner, tuner.engine, model
        self._steps, self._name, self._make = steps, name, make
        self._trains = name == "train_step"
        self._loop: weakref.ref[lookahead.Loop] | None = None
        self._lock = threading.RLock()
        self._start_afresh()
        # After another `compile` the choice stands, unless it was made for batches that need more.
        if tuner.chosen_for == tuner.what_is_trained() and not self._is_frugal(self._engine.target):
            self._must_choose = False

    def _start_afresh(self) -> None:
        self._chosen: Chosen | None = None
        self._must_choose = self._trains
        self._limit, self._lengths_vary = 1.0, False
        # The step has run on these. It has a graph for just the first, and one for all others.
        self._tried: list[Shapes] = []
        self._estimated: tuple[Shapes, float] | None = None  # with the fullness

    @property
    def step(self) -> StepFunction | None:
        return self._chosen.step if self._chosen else None

    def __call__(self, batches: Sequence[Nest]) -> Nest:
        with self._lock:
            shapes = list(map(_shapes_of, batches))
            self._note_loop(shapes[0])
            new = [i for i, own in enumerate(shapes) if not self._has_room_for(own)]
            if new or not (step := self.step):
                largest = max(new, key=lambda i: sum(map(math.prod, shapes[i])))
                results = self.plan(
                    batches[largest], getattr(batches, "element_spec", None), batches
                )
                self._tried += [shapes[i] for i in new]
                return results
        return step(batches)

    def _is_frugal(self, target: Target) -> bool:
        asked = self._engine.asked
        has_more_parts = target.layout.micro_batches > asked.layout.micro_batches
        return has_more_parts or target.recompute > asked.recompute

    def _note_loop(self, shapes: Shapes) -> None:
        """Choose again if a new `fit` has far smaller batches than the settings were made for."""
        loop = lookahead.ongoing()
        if loop.has_epochs and not (self._loop and self._loop() is loop):
            self._loop = weakref.ref(loop)
            if self._chosen and self._is_frugal(self._chosen.target):
                if 2 * _rows(shapes) <= _rows(self._tried[0]):
                    self._start_afresh()

    def _has_room_for(self, shapes: Shapes) -> bool:
        if not self._tried:
            return False
        first, *others = self._tried
        has_first_lengths = _lengths(shapes) == _lengths(first)
        self._lengths_vary |= not has_first_lengths
        return any(_growth(old, shapes) == 1 for old in [first] * has_first_lengths + others)

    def plan(self, batch: Nest, spec: Nest, data: Sequence[Nest] = ()) -> Nest:
        """Choose settings for that batch. Then take the step on `data`, if there is any."""
        engine, before, results = self._engine, self._chosen, None
        search, start = self._search(batch, spec), before.target if before else self._start()
        choice, chosen = Choice(search, self._take_up), before
        try:
            with out_of_memory.explained(engine, lambda: search.work):
                if self._must_choose:
                    trial = Trial(self._model, batch, spec, engine.process_group)
                    chosen = self._chosen = choice.quickest(start, trial)
                    self._tuner.use(chosen.target)
                if data:
                    settings = self._from(chosen.target if chosen else start, search, batch)
                    taken, results = choice.run(settings, data)
                    chosen = chosen if chosen and chosen.step is taken.step else taken
        except BaseException as error:
            if isinstance(error, OutOfMemory) and search.has_failures:
                tf_graphs.append_to_error(error, f'"auto" has tried others, but {choice.shortage}.')
            self._start_afresh()  # The engine may be left under a setting that was only tried.
            raise
        if chosen:
            self._settle(chosen, before, search, _shapes_of(batch))
        return results

    def _search(self, batch: Nest, spec: Nest) -> Search:
        work = self._steps.workload(self._name, batch)
        if not keras_loops.TAKES_BATCHES_IN_PYTHON or self._model.steps_per_execution > 1:
            # Keras then traces the step for the dataset's spec, and not for the batch.
            self._lengths_vary |= paper.Workload(self._name, spec).has_open_length
        if self._lengths_vary:  # No step could use a trace of these lengths, so none is kept.
            work = dataclasses.replace(work, captures={})
        engine = self._engine
        return Search(engine, work, engine.process_group, self._lengths_vary, self._limit)

    def _settle(
        self, chosen: Chosen, before: Chosen | None, search: Search, shapes: Shapes
    ) -> None:
        waiting.end()
        if self._trains:
            self._tuner.chosen_for = self._tuner.what_is_trained()
        is_news = before.target != chosen.target if before else self._is_frugal(chosen.target)
        if self._must_choose or is_news:
            self._announce(chosen, search, is_first=before is None)
        if not before or chosen.step is not before.step:
            self._tried = []
        self._chosen, self._must_choose, self._limit = chosen, False, search.limit
        if (fullness := search.known_fullness(chosen.target)) is not None:
            self._estimated = shapes, fullness

    def _start(self) -> Target:
        if self._trains:
            return self._tuner.laxest() if self._must_choose else self._engine.target
        # Inference needs less memory than training, and moves no weight.
        laxest, now = self._tuner.laxest(), self._engine.target
        return dataclasses.replace(_divided_as(laxest, now), auto_shares=False)

    def _from(self, start: Target, search: Search, batch: Nest) -> Iterator[Target]:
        """Yield the settings to try. The present ones need no estimate if they are likely to do."""
        if self._estimated:  # Attention grows as the square of a length.
            old, fullness = self._estimated
            is_likely = fullness * _growth(old, _shapes_of(batch)) ** 2 <= self._limit
        else:
            is_likely = not self._trains and self._engine.process_group.count == 1
        if is_likely or self._must_choose:
            yield start
        places = places_for(start) if self._trains else [start.weights_device]
        for place in itertools.dropwhile(start.weights_device.__ne__, places):
            yield from search.fitting(start.with_weights_on(place))

    def _take_up(self, target: Target) -> StepFunction:
        if self._trains:
            self._tuner.use(target)
        if self._chosen and self._chosen.target == target:
            return self._chosen.step
        return self._make(unchanged if self._trains else functools.partial(_divided_as, target))

    def _announce(self, chosen: Chosen, search: Search, is_first: bool) -> None:
        if not self._trains:
            return logger.info('For the `%s`, "auto" chose %s.', self._name, chosen.reason)
        found = search.verdict(chosen.target).estimate if chosen.target.stage_shares else None
        if not self._engine.process_group.index:
            who = '"auto"' if is_first else 'For a larger batch, "auto"'
            pin = wording.arguments(self._engine, chosen.target, found)
            print(f"replicate: {who} chose {chosen.reason}. To pin it, pass {pin}.")


def _placing(target: Target) -> Hashable:
    return target.weights_device, target.shares, target.stage_shares


def _divided_as(other: Target, target: Target) -> Target:
    own = target.with_micro_batches(other.layout.micro_batches)
    return dataclasses.replace(own, recompute=other.recompute, shares=other.shares)


def _shapes_of(batch: Nest) -> Shapes:
    if isinstance(batch, tuple) and batch and isinstance(batch[0], LocalRows):
        batch = batch[0].specs(), *batch[1:]
    parts = tf.nest.flatten(batch, expand_composites=True)
    return tuple(tuple(part.shape) for part in parts if hasattr(part, "shape"))


def _rows(shapes: Shapes) -> int:
    return next((shape[0] for shape in shapes if shape), 0)


def _lengths(shapes: Shapes) -> Shapes:
    return tuple(shape[1:] for shape in shapes)


def _growth(old: Shapes, new: Shapes) -> float:
    """Return how many times a tensor may have grown. No axis makes up for another."""
    if list(map(len, old)) != list(map(len, new)):
        return math.inf
    factors = (
        [max(n / max(m, 1), 1) for m, n in zip(*pair, strict=True)]
        for pair in zip(old, new, strict=True)
    )
    return max(map(math.prod, factors), default=1)
