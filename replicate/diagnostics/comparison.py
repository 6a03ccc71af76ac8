"""Observe both sides from the same state, measure one device's own rounding, and undo it all."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, keras_training
from replicate.diagnostics import few_steps, report
from replicate.diagnostics.few_steps import FewSteps
from replicate.diagnostics.observations import GRADIENTS, Observation, epsilon
from replicate.diagnostics.one_step import BackwardPass, ForwardPass
from replicate.diagnostics.sides import OnReplicas, Side
from replicate.driver.calls import Request
from replicate.model import ParallelModel
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_in, optimizers_of
from replicate.steps import routing, step_state
from replicate.steps.dry_run import dry_run
from replicate.steps.methods import is_stock_method
from replicate.steps.step_state import Resource, SavedState
from replicate.tracing import scratch_traces, trace
from replicate.tracing.tensors import Nest
from replicate.util.changes import overridden
from replicate.util.notices import logger

_NUDGES = 3  # One device runs so many times more, to show its own rounding.
_LARGEST_SCALED = 2**12  # A slice's gradient may be larger than the sum, and must fit float16 too.

Part = ForwardPass | BackwardPass | FewSteps


def run(parallel: ParallelModel, data: Nest) -> report.Report:
    parallel._follow_template()
    with contextlib.ExitStack() as stack:
        return _Verification(parallel, data, stack).report()


class _Verification:
    def __init__(self, parallel: ParallelModel, data: Nest, stack: contextlib.ExitStack) -> None:
        self._parallel, self._data, self._stack = parallel, data, stack
        self._template = template = parallel.template
        self._x = keras.utils.unpack_x_y_sample_weight(data)[0]
        self._trains = bool(template.compiled and optimizers_of(template))
        self._optimizers = [own for each in optimizers_of(template) for own in optimizers_in(each)]
        self._kept_built: set[int] = set()
        self._scale = 1.0  # Loss scaling is lowered by this factor.
        self._remarks: list[str] = []
        stack.enter_context(self._leaving_unbuilt())
        stack.enter_context(keras_training.running_in_graphs(template))
        most = min(template.steps_per_execution, few_steps.MOST_IN_ONE_STEP)
        stack.enter_context(overridden(template, steps_per_execution=most))
        self._calls = self._build()
        self._epsilon = _coarsest_rounding(template, parallel._engine.target.layout.devices)
        self._saved = stack.enter_context(SavedState(template))
        self._save_state()

    def report(self) -> report.Report:
        target = self._parallel._engine.target
        if target.normalizes_slices and layer_traits.trains_batch_norm(self._template):
            self._remarks.append(
                "Batch norm takes each slice by itself, which one device does not. To compare the "
                "rest, pass `sync_batch_norm=True`."
            )
        with Side(self._parallel) as one_device:
            parts = self._parts(one_device)
            while self._overflows(want := self._observe(parts)):
                self._scale /= 16
            nudged = (self._observe(parts, seed) for seed in range(1, 1 + _NUDGES))
            rounding = report.rounding(want, nudged)
        with OnReplicas(self._parallel) as replicas:
            got = self._observe(self._parts(replicas))
        return report.compare(want, got, rounding, self._epsilon, self._remarks)

    @contextlib.contextmanager
    def _leaving_unbuilt(self) -> Iterator[None]:
        """An optimizer that has been built trains just the weights that it was built for."""
        undo = {id(own): keras_training.unbuilder(own) for own in self._optimizers if not own.built}
        try:
            yield
        finally:
            for key in undo.keys() - self._kept_built:
                undo[key]()

    def _build(self) -> bool:
        """Build the model by calling it. Return False if only its own steps can take the batch."""
        template, engine = self._template, self._parallel._engine
        if not layer_traits.has_call(template) and self._trains:
            return False

        def call(x: Nest) -> Nest:
            return keras_calls.call_as_keras_does(template, x, True)

        try:
            with self._on_paper(), routing.of_template(engine, Request()):
                trace.finish_building(template, call, self._x, device=engine.host)
        except trace.Untraceable as failure:
            if not self._trains or is_stock_method(template, "train_step"):
                raise failure.__cause__ or failure from None
            logger.info("The call of '%s' cannot take the batch.", template.name, exc_info=True)
            self._remarks.append(f"Only `train_step` was compared, as `call` raised {failure}")
            return False
        engine.place_variables()
        return True

    @contextlib.contextmanager
    def _on_paper(self) -> Iterator[None]:
        with scratch_traces.uncached(self._template), step_state.keeping_attributes(self._template):
            yield

    def _save_state(self) -> None:
        """Build the optimizers and the metrics, and save all that the steps will write."""
        template, x = self._template, keras.utils.pack_x_y_sample_weight(self._x)

        def steps(data: Nest) -> Nest:
            if self._calls:
                keras_calls.call_as_keras_does(template, self._x, True)
                template.predict_step(x)
            return template.train_step(data) if self._trains else None

        with step_state.keeping_attributes(template):
            self._saved.add(dry_run(self._parallel._engine, steps, self._data, updates=True))

    def _parts(self, side: Side) -> list[Part]:
        forward = [ForwardPass(side, self._x)] if self._calls else []
        backward = BackwardPass(side, self._data, self._trains)
        steps = FewSteps(side, self._data, self._trains, self._calls)
        self._kept_built |= {
            id(own) for each in backward.updated_within for own in optimizers_in(each)
        }
        return [*forward, backward, steps]

    def _observe(self, parts: list[Part], nudge: int | None = None) -> Observation:
        seen = Observation(self._template)
        for part in parts:
            self._saved.restore()
            for scale in self._loss_scales():
                scale.assign(max(float(scale.numpy()) * self._scale, 1.0))
            if nudge:
                self._nudge(np.random.default_rng(nudge))
            part.observe(seen)
        return seen

    def _nudge(self, generator: np.random.Generator) -> None:
        """Change each weight by about as much as rounding it does."""
        for weight in self._template.weights:
            if tf.as_dtype(weight.dtype).is_floating and weight.shape:
                (value,) = (resource := Resource.of(weight)).read()
                factors = 1 + self._epsilon * generator.uniform(-1, 1, value.shape)
                resource.write([(value * factors).astype(value.dtype)])

    def _loss_scales(self) -> list[keras.Variable]:
        kind = keras.optimizers.LossScaleOptimizer
        return [
            own.dynamic_scale for own in self._optimizers if isinstance(own, kind) and own.built
        ]

    def _overflows(self, seen: Observation) -> bool:
        """Tell whether loss scaling, which starts too high on purpose, might skip the steps."""
        gradients = (value.numbers for value in seen.values.values() if value.kind == GRADIENTS)
        can_fall = any(scale.numpy() > 2 for scale in self._loss_scales())
        is_high = can_fall and not all((np.abs(g) < _LARGEST_SCALED).all() for g in gradients)
        return self._parallel._engine.process_group.anywhere("a trial of settings", is_high)


def _coarsest_rounding(template: keras.Model, devices: list[str]) -> float:
    dtypes = {tf.as_dtype(layer.compute_dtype) for layer in keras_graphs.layers_in(template)}
    if any(map(_has_tensor_float_32, tf.config.get_visible_devices("GPU"))):
        dtypes |= {tf.float16 for device in devices if device.startswith("GPU")}  # as many digits
    return max(map(epsilon, {*dtypes, tf.float32}))


def _has_tensor_float_32(gpu: tf.config.PhysicalDevice) -> bool:
    generation = tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))
    return generation >= (8, 0) and tf.config.experimental.tensor_float_32_execution_enabled()
