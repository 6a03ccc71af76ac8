"""Run a model's code on either side of a comparison: on one device, or on the replicas."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.driver import calls, recipe
from replicate.driver.calls import Request
from replicate.driver.tape import recorded_outputs
from replicate.model import ParallelModel
from replicate.steps import own_draws, routing, step_state
from replicate.steps.keras_steps import Steps
from replicate.steps.step_function import StepFunction
from replicate.tracing import scratch_traces, trace
from replicate.tracing.body import Body, Mode
from replicate.tracing.draws import Numbers
from replicate.tracing.tensors import Nest
from replicate.util.changes import Scope, current, overridden


class Side:
    """One device."""

    def __init__(self, parallel: ParallelModel) -> None:
        self.template, self._engine = parallel.template, parallel._engine
        self._model, self._jit_compile = self.template, parallel._steps.jit_compile
        self._stack = contextlib.ExitStack()
        self._scratch: set[str] = set()  # the names of the functions that are not kept

    def __enter__(self) -> "Side":
        """Open a scope for all that is traced or run on this side."""
        self._scratch |= self._stack.enter_context(scratch_traces.uncached(self.template))
        self._stack.enter_context(self._prepared())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _prepared(self) -> Scope:
        """Have it draw as the steps do. It is never compiled, as XLA cannot reach the host."""
        numbers = Numbers.of(self.template, self._jit_compile)
        return own_draws.rewritten(numbers, lambda graph: graph.name in self._scratch)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Note that the graph at hand is thrown away. Every trace starts from the same model."""
        self._scratch.add(tf_graphs.function_of(tf.compat.v1.get_default_graph()).name)
        with step_state.keeping_attributes(self.template):
            yield

    def placed(self) -> Scope:
        return tf.device(self._engine.target.layout.devices[0])

    def call(self, function: Callable[[Nest], Nest], x: Nest) -> Nest:
        """Run a function that calls the model."""
        return function(x)

    def step(self, name: str, data: Nest) -> Nest:
        return getattr(self.template, name)(data)

    def step_function(self, kind: str) -> Callable[[Any], Nest]:
        """Return a new function of Keras's that runs "train" or "predict" steps."""
        step = current(self._model, f"{kind}_step")

        @functools.wraps(step, updated=())
        def traced(data: Nest) -> Nest:
            with self.tracing():
                return step(data)

        traced = tf.autograph.experimental.do_not_convert(traced)
        self._stack.enter_context(overridden(self._model, **{f"{kind}_step": traced}))
        return self._keras_function(kind)

    def _keras_function(self, kind: str) -> Callable[[Any], Nest]:
        with overridden(self.template, **{f"{kind}_function": None}):
            getattr(self.template, f"make_{kind}_function")(force=True)
            function = getattr(self.template, f"{kind}_function")

        def placed(data: Any) -> Nest:
            with self.placed():
                return function(data)

        return placed


class OnReplicas(Side):
    def __init__(self, parallel: ParallelModel) -> None:
        super().__init__(parallel)
        self._model: keras.Model = parallel
        # These are apart from the model's own, which must not keep the traces that are made here.
        self._steps = Steps(self._engine, parallel._steps.jit_compile)

    def _prepared(self) -> Scope:
        return overridden(self._model, _steps=self._steps)

    def placed(self) -> Scope:
        return routing.of_template(self._engine, self._request())

    def _request(self) -> Request:
        """Ask for the numbers that the steps draw, and compile nothing."""
        return Request(Mode(self._jit_compile), lambda t: dataclasses.replace(t, uncompiled=True))

    def call(self, function: Callable[[Nest], Nest], x: Nest) -> Nest:
        try:
            body = Body(self.template, function, (x,), scores=True)
            return recipe.run(self._engine, self._request(), body, recorded_outputs)
        except (calls.MustRunAsWritten, calls.OtherDevices, trace.Unspreadable):
            return function(x)  # Routing then spreads what it can.

    def step(self, name: str, data: Nest) -> Nest:
        return self._steps.run(name, data)

    def _keras_function(self, kind: str) -> Callable[[Any], Nest]:
        self._steps.forget(f"{kind}_step")
        function = self._model._new_keras_function(kind)
        return StepFunction(self._engine, self._steps, f"{kind}_step", function)
