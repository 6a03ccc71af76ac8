"""Call one of Keras's step functions from Python."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from replicate._compat import keras_loops, tf_devices, tf_functions
from replicate.driver.engine import Engine
from replicate.driver.target import Retarget, unchanged
from replicate.estimates import paper
from replicate.feeding import local_rows, lookahead
from replicate.feeding.prefetch import Prefetcher
from replicate.feeding.weight_cache import CacheUser
from replicate.plan.omissions import Omit
from replicate.steps import loops, short_batches
from replicate.steps.driving import Drive
from replicate.steps.keras_steps import Steps
from replicate.tracing.tensors import Nest
from replicate.util.shortcuts import Shortcut

_UNCOMPILED_MEMORY = 4  # Without XLA a step is taken to need at most so many times the memory.


class StepFunction:
    """This wraps a `train_function`, a `test_function` or a `predict_function`.

    The short last batch of an epoch gets a graph of its own, which is neither compiled nor
    optimised. That would take far longer than the few steps that it could make quicker.
    """

    def __init__(
        self,
        engine: Engine,
        steps: Steps,
        name: str,
        function: Callable[[Any], Any],
        omit: Omit = Omit.NOTHING,
        setting: Retarget = unchanged,
    ) -> None:
        self._engine, self._steps, host = engine, steps, engine.host
        self.drive = Drive(name, CacheUser(), omit=omit, setting=setting)
        self._batches_in_a_step = engine.template.steps_per_execution
        self._placed = loops.step_on(host, function)
        self._by_spec = loops.on_one_batch(host, function, self._batches_in_a_step > 1)
        self._runner = runner = steps.runner
        self._takes_one_batch = runner.takes_one_batch()
        if not runner.obstacle_to_prefetch(setting):
            target = setting(engine.target)
            self.drive.prefetcher = Prefetcher(target.layout.devices, target.slices)
        self.is_keras_graph = runner.has_stock_maker(name) and not engine.template.run_eagerly
        self._short: dict[Hashable, Callable[[Nest], Nest] | None] = {}

    def __call__(self, data: Any) -> Any:
        peeks = self._batches_in_a_step == 1 and isinstance(data, lookahead.Batches)
        if not (self._takes_one_batch or peeks):
            with self._runner.driving(self.drive):
                if self.is_keras_graph and isinstance(data, lookahead.Batches | lookahead.Taken):
                    taken = lookahead.Taken(data, self._batches_in_a_step)
                    return [self._on_batch(batch, taken.element_spec) for batch in taken][-1]
                return self._placed(data)
        batch = next(iter(data))
        if self.drive.name == "train_step" and not self.drive.specs:
            self._steps.note_training_batch(paper.specs_of(batch))
        try:
            return self._run(batch, getattr(data, "element_spec", None))
        except tf.errors.OpError:  # The error for want of memory needs this batch's size.
            self.drive.specs = paper.specs_of(batch)
            raise

    def update_alone(self) -> Callable[[], None] | None:
        """Return a function that runs the step's update on zeros, if that can be taken apart."""
        updates = self._steps.traced_updates()
        if not updates or None in updates:
            return None

        @tf.function(autograph=False)
        def alone() -> None:
            for update in filter(None, updates):
                update.on_zeros()

        def run() -> None:
            with tf.device(self._engine.host), tf_functions.without_grappler():
                alone()

        return run

    def _on_batch(self, batch: Nest, spec: Nest) -> Nest:
        if self._engine.process_group.sharded:
            spec = local_rows.spec_of_joined(batch, spec)
        return self._by_spec(batch, spec)

    def _run(self, batch: Nest, spec: Nest) -> Nest:
        if short := self._for_short(batch):
            return short(batch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._runner.driving(self.drive))
            if self.drive.prefetcher:
                stack.enter_context(self.drive.prefetcher.stepping(batch))
            return self._on_batch(batch, spec)

    def _for_short(self, batch: Nest) -> Callable[[Nest], Nest] | None:
        if not self._takes_one_batch or self._engine.process_group.sharded:
            return None
        specs = short_batches.open_specs(batch)
        if specs is None or not self._engine.target.policy.uses(Shortcut.SHORT_BATCH):
            return None
        # A graph has no more micro-batches than its rows can fill.
        rows = paper.Workload(self.drive.name, batch).rows
        key = repr(specs), self.drive.setting(self._engine.target).for_at_most(rows).layout
        if key not in self._short:
            is_unsuited = not (self._gains_by_a_second_graph() and self._fits_uncompiled(batch))
            is_unsuited = self._engine.process_group.anywhere("a trial of settings", is_unsuited)
            self._short[key] = None if is_unsuited else self._unoptimised(specs, rows)
        return self._short[key]

    def _gains_by_a_second_graph(self) -> bool:
        """Older versions of Keras trace once, so there a second trace must not be felt."""
        is_unfelt = bool(self._steps.jit_compile) and self._steps.is_keras_alone(self.drive.name)
        return keras_loops.TAKES_BATCHES_IN_PYTHON or is_unfelt

    def _fits_uncompiled(self, batch: Nest) -> bool:
        limits = tf_devices.memory_limits()
        gpus = limits.keys() & set(self._engine.target.layout.devices)
        if not gpus or not self._steps.jit_compile:
            return True
        peaks = {gpu: tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in gpus}
        if self.drive.specs and all(_UNCOMPILED_MEMORY * peaks[gpu] < limits[gpu] for gpu in gpus):
            return True
        work = self._steps.workload(self.drive.name, batch)
        target = dataclasses.replace(self.drive.setting(self._engine.target), uncompiled=True)
        found = paper.estimate_if_possible(self._engine, work, target)
        return not found or found.fits

    def _unoptimised(self, specs: Nest, rows: int | None) -> Callable[[Nest], Nest]:
        """Trace the step with the rows left open, as Keras does for a second size of batch."""
        drive = Drive(self.drive.name, self.drive.user, short_rows=rows, setting=self.drive.setting)
        drive.before_run = lambda graph: self.drive.before_run(graph)  # That may be overridden.
        host = self._engine.host
        traced = tf.function(lambda data: self._steps.run(drive.name, data), autograph=False)
        with self._runner.driving(drive), tf_functions.without_grappler(), tf.device(host):
            placed = loops.step_on(host, traced.get_concrete_function(specs))

        def run(batch: Nest) -> Nest:
            with self._runner.driving(drive), tf_functions.without_grappler():
                return placed(batch)

        return run
