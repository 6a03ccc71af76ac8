"""Time training steps on one batch, and then put everything back."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_training, keras_variables, tf_functions
from replicate.frontend import short_batches
from replicate.frontend.step_function import StepFunction
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import training_variables
from replicate.runtime import lookahead
from replicate.runtime.process_group import ProcessGroup
from replicate.tracing import ops, trace
from replicate.tracing.python_state import PythonState
from replicate.tracing.tensors import Nest
from replicate.util.overrides import overridden

_Self = TypeVar("_Self")
_FEWEST_STEPS, _MOST_STEPS = 2, 10


def variables_of(template: keras.Model) -> list[keras.Variable]:
    """Return every Keras variable that a training step may change."""
    found = [*layer_traits.variables_of(template), *training_variables(template)]
    return list({id(v): v for v in [*found, keras_variables.global_seed()]}.values())


class SavedState:
    """This keeps the values of variables in the host's memory, and puts them back at its exit."""

    def __init__(self, template: keras.Model) -> None:
        self._template = template
        self._values: dict[int, tuple[keras.Variable | tf.Variable, np.ndarray]] = {}

    def add(self, others: Iterable[tf.Variable] = ()) -> None:
        """Save what is not saved yet. A step may build variables as it is traced."""
        variables = variables_of(self._template)
        stores = {id(keras_variables.storage(variable)) for variable in variables}
        for variable in [*variables, *(v for v in others if id(v) not in stores)]:
            if id(variable) not in self._values:
                with tf.device(_store(variable).device):
                    self._values[id(variable)] = variable, _store(variable).numpy()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        for variable, value in self._values.values():
            with tf.device(_store(variable).device):
                _store(variable).assign(value)


def _store(variable: keras.Variable | tf.Variable) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else keras_variables.storage(variable)


class CannotUndo(Exception):
    """The step has an effect other than on variables."""


class Trial(SavedState):
    """This times steps on one batch. What they change is put back at its exit."""

    def __init__(self, model: keras.Model, batch: Nest, spec: Nest, group: ProcessGroup) -> None:
        super().__init__(model.template)
        self._model, self._batch, self._spec, self._group = model, batch, spec, group
        self._seen: set[tf.Graph] = set()
        self.refuses_effects = False
        self.has_drawn = False  # A graph has drawn from `tf.random`, which cannot be rewound.

    def seconds(self, step: StepFunction, warmed_up: Callable[[], object] = lambda: None) -> float:
        """Return the time of the step, once it is compiled, as `fit` would run it."""
        batches = lookahead.Batches(itertools.repeat(self._batch), self._spec)
        with (
            overridden(step.drive, before_run=self._before_run),
            lookahead.in_loop(self._model, None),
            short_batches.in_loop(False),
        ):
            step(batches)
            warmed_up()
            return quickest(lambda: step(batches), self._group) / self._model.steps_per_execution

    def _before_run(self, graph: tf.Graph) -> None:
        if graph not in self._seen:
            types = tf_functions.op_types_in(graph)
            if self.refuses_effects and (effects := types & ops.LASTING):
                raise CannotUndo(f"its {min(effects)} op cannot be undone")
            self.has_drawn |= any(map(ops.advances_a_stream, types))
            self.add(graph.variables)
            self._seen.add(graph)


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


def python_state(template: keras.Model) -> PythonState:
    """Record all the Python state that a training step can reach."""
    code = keras_training.scoring_code(template)
    return trace.state_of(template, template, *code, entries=("train_step",))
