"""Time steps on one batch, or attempt one that may fail, and put back what they have changed."""

import itertools
import time
from collections.abc import Callable

import keras
import tensorflow as tf

from replicate._compat import tf_functions
from replicate.emit.process_group import ProcessGroup
from replicate.feeding import lookahead
from replicate.steps.step_function import StepFunction
from replicate.steps.step_state import SavedState
from replicate.tracing import ops
from replicate.tracing.tensors import Nest
from replicate.util.changes import overridden

_FEWEST_STEPS, _MOST_STEPS = 2, 10


class CannotUndo(Exception):
    """The step has an effect other than on variables."""


class Trial(SavedState):
    """This times steps on one batch. What they change is put back at its exit."""

    def __init__(self, model: keras.Model, batch: Nest, spec: Nest, group: ProcessGroup) -> None:
        super().__init__(model.template)
        self._model, self._batch, self._spec, self._group = model, batch, spec, group
        self._seen: set[tf.Graph] = set()
        self.refuses_effects = False

    def seconds(self, step: StepFunction, warmed_up: Callable[[], object] = lambda: None) -> float:
        """Return the time of the step, once it is compiled, as `fit` would run it."""
        if not step.is_keras_graph:  # What it runs may never be shown to `_before_run`.
            if self.refuses_effects:
                raise CannotUndo("its step function is its own")
            self.add()
        batches = lookahead.Batches(itertools.repeat(self._batch), self._spec)
        with (
            overridden(step.drive, before_run=self._before_run),
            lookahead.in_loop(lookahead.Loop(self._model)),
        ):
            step(batches)
            warmed_up()
            return quickest(lambda: step(batches), self._group) / self._model.steps_per_execution

    def _before_run(self, graph: tf.Graph) -> None:
        if graph not in self._seen:
            types = tf_functions.op_types_in(graph)
            if self.refuses_effects and (effects := types & ops.LASTING):
                raise CannotUndo(f"its {min(effects)} op cannot be undone")
            self.add(graph)
            self._seen.add(graph)


class Attempt(SavedState):
    """This takes a step for real, and puts back what that has changed only if it fails."""

    can_be_repeated = True  # No graph that it has run has an effect other than on variables.

    def run(self, step: StepFunction, data: Nest) -> Nest:
        try:
            with overridden(step.drive, before_run=self._before_run):
                return step(data)
        except tf.errors.OpError:
            self.restore()
            raise

    def _before_run(self, graph: tf.Graph) -> None:
        self.can_be_repeated &= ops.LASTING.isdisjoint(tf_functions.op_types_in(graph))
        self.add(graph)


def quickest(run: Callable[[], object], group: ProcessGroup, seconds: float = 0.5) -> float:
    """Return the least time of a few runs. Each counts as long as it took the slowest process."""
    times: list[float] = []
    while len(times) < _FEWEST_STEPS or (len(times) < _MOST_STEPS and sum(times) < seconds):
        tf.test.experimental.sync_devices()
        start = time.perf_counter()
        run()
        tf.test.experimental.sync_devices()
        nanoseconds = round(1e9 * (time.perf_counter() - start))
        times.append(group.largest("a trial of settings", nanoseconds) / 1e9)
    return min(times)
