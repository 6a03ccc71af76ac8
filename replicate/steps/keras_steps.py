"""Run the template's train, test and predict steps on the replicas."""

import collections
import contextlib
import dataclasses
import functools

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, keras_variables
from replicate.driver import calls, recipe
from replicate.driver.batch_run import BatchRun
from replicate.driver.calls import Captures, Request
from replicate.driver.engine import Engine
from replicate.driver.tape import recorded_outputs
from replicate.emit.emitter import keep_running
from replicate.estimates import paper
from replicate.feeding.local_rows import LocalRows
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_of, place_training_state
from replicate.plan.omissions import Omit
from replicate.steps import methods, routing
from replicate.steps.driving import Runner
from replicate.steps.methods import is_stock_method
from replicate.tracing import scoring, trace
from replicate.tracing.body import Mode
from replicate.tracing.tensors import Nest, tensors_in
from replicate.update.apply import OptimizerApply
from replicate.update.traced_update import TracedUpdate
from replicate.util.changes import Scope, current, overridden
from replicate.util.notices import logger, warn
from replicate.util.shortcuts import Shortcut


class Steps:
    """This lives as long as Keras's traces of the steps do, which is until the next `compile`."""

    def __init__(self, engine: Engine, jit_compile: bool | str) -> None:
        self._engine, self._template = engine, engine.template
        self.jit_compile = jit_compile
        self.runner = Runner(engine, jit_compile)
        self._captures: dict[str, Captures] = collections.defaultdict(dict)
        self._updates: dict[int, OptimizerApply] = {}
        self._trained_on: Nest = None  # These are the specs of a full batch.

    def forget(self, name: str) -> None:
        self._captures.pop(name, None)
        self._updates.clear()

    def workload(self, name: str, data: Nest) -> paper.Workload:
        """Describe a step on such a batch, for a plan on paper whose trace the step can reuse."""
        return paper.Workload(name, data, self.jit_compile, self._captures[name])

    def traced_updates(self) -> list[TracedUpdate | None]:
        """Return each optimizer's update in the latest training step, if it was traced apart."""
        return [update.latest for update in self._updates.values()]

    def note_training_batch(self, specs: Nest, rows: int | None = None) -> None:
        """Remember a full batch. `rows` is its size, in case the specs leave that open."""
        new = paper.Workload("train_step", specs)
        new = new.with_rows(rows) if rows and new.rows is None else new
        if new.rows or not (known := self.last_training()) or not known.rows:
            self._trained_on = new.data

    def last_training(self) -> paper.Workload | None:
        return self._trained_on and self.workload("train_step", self._trained_on)

    def is_keras_alone(self, name: str) -> bool:
        """Tell whether the step runs no code of the user's, which could count its traces."""
        template = self._template
        has_own = layer_traits.has_own_code(template) or layer_traits.has_own_scoring(template)
        is_stock = all(keras_graphs.is_stock(type(own)) for own in optimizers_of(template))
        return is_stock and not has_own and is_stock_method(template, name)

    def run(self, name: str, data: Nest) -> Nest:
        """Run the step that `name` names: "train_step", "test_step" or "predict_step"."""
        template = self._template
        place_training_state(template, self._engine.host)
        data, request = self._request(name, data)
        drive = None if tf.executing_eagerly() else self.runner.drive_of(name)
        omit = drive.omit if drive else Omit.NOTHING
        with contextlib.ExitStack() as stack:
            optimizers = optimizers_of(template) if name == "train_step" else []
            for optimizer in optimizers:
                stack.enter_context(self._updating(optimizer, omit))
            reuses = self._engine.target.policy.uses(Shortcut.PLAN_CACHE)
            if reuses and self.runner.drive_of(name) and self.is_keras_alone(name):
                self._trace_only_once(optimizers, stack)
            with routing.of_template(self._engine, request):
                obstacle = self._run_with_loss(name, data, request, omit)
                if obstacle is None:
                    return tf.autograph.experimental.do_not_convert(template.get_metrics_result)()
                if name == "predict_step" and is_stock_method(template, name):
                    return template.predict_step(data)
            with routing.of_own_code(self._engine, request, name):
                results = methods.without_xla(template, name)(data)
        first = self._engine.target.layout.devices[0]
        if obstacle:  # a real fault has been raised again by now
            self._engine.notices.give(
                f"The loss and metrics of '{template.name}' cannot be spread, so they run once, on "
                f"{first}. The result is one device's. The cause: {obstacle}",
                about="the loss",
            )
        if not request.record.called and not layer_traits.parallel_models_in(template):
            self._engine.notices.give(
                f"The `{name}` of '{template.name}' calls none of its layers, so it runs once, on "
                f"{first}. To spread its work, put that in a layer.",
                about=name,
            )
        return results

    @tf.autograph.experimental.do_not_convert
    def _trace_only_once(
        self, optimizers: list[keras.Optimizer], stack: contextlib.ExitStack
    ) -> None:
        """Spare the second trace that follows one which makes variables, if the two would be alike.

        They are once the optimizer is built. Until then, loss scaling reads a constant.
        """
        template, updates = self._template, [current(own, "apply") for own in optimizers]
        is_built = all(layer.built for layer in keras_graphs.layers_in(template))
        if is_built and all(isinstance(update, OptimizerApply) for update in updates):
            stack.enter_context(keras_variables.created_at_once())
            for optimizer in optimizers:
                if not optimizer.built and template.trainable_weights:
                    self._updates[id(optimizer)].build(template.trainable_weights)

    @tf.autograph.experimental.do_not_convert
    def _request(self, name: str, data: Nest) -> tuple[Nest, Request]:
        """Return the batch as the template takes it, and what the step asks of its calls."""
        template, request = self._template, Request()
        if not tf.executing_eagerly():
            # A step of the user's own may change the model between two calls.
            captures = self._captures[name] if is_stock_method(template, name) else None
            request = Request(self._mode(name), writes=self.runner.writes(name), captures=captures)
            if drive := self.runner.drive_of(name):
                record = self.runner.begin_graph(drive, data)
                if name == "train_step" and not drive.short_rows:
                    self.note_training_batch(drive.specs)
                usual = self.last_training()
                opened = (t for t in tensors_in(data) if t.shape[:1].as_list() == [None])
                request = dataclasses.replace(
                    request,
                    retarget=drive.retarget,
                    most_rows=drive.short_rows,
                    usual_rows=usual.rows if usual else None,
                    one_each=frozenset(map(id, opened) if drive.short_rows else ()),
                    record=record,
                )
        if isinstance(data, tuple) and isinstance(local := data[0], LocalRows):
            x, own = local.in_place(self._engine.target.slices(local.rows))
            return (x, *data[1:]), dataclasses.replace(request, local_rows=(local.rows, own))
        return data, request

    def _mode(self, name: str) -> Mode:
        if not is_stock_method(self._template, name):
            return Mode(methods.asks_for_xla(self._template, name) or self.jit_compile)
        return Mode(
            self.jit_compile,
            differentiated=name == "train_step",
            outputs_only=name == "predict_step",
            own_rows_only=self._engine.process_group.sharded and name != "predict_step",
        )

    def _updating(self, optimizer: keras.Optimizer, omit: Omit) -> Scope:
        if Omit.UPDATE in omit and not is_stock_method(self._template, "train_step"):
            return overridden(optimizer, apply=_only_compute)
        is_ours = isinstance(current(optimizer, "apply"), OptimizerApply)
        if "apply" in vars(optimizer) and not is_ours:
            return contextlib.nullcontext()
        if id(optimizer) not in self._updates:
            engine = self._engine
            self._updates[id(optimizer)] = OptimizerApply(
                optimizer,
                engine.host,
                self.jit_compile,
                sections=engine.sections,
                cache=engine.memo.functions,
                policy=engine.target.policy,
            )
        return overridden(optimizer, apply=self._updates[id(optimizer)])

    @tf.autograph.experimental.do_not_convert
    def _run_with_loss(self, name: str, data: Nest, request: Request, omit: Omit) -> str | None:
        """Run Keras's own step as one program, whose last calls are the loss and the metrics.

        If that cannot be done, return a reason to report, which may be empty.
        """
        template, training = self._template, name == "train_step"
        if request.captures is None or name == "predict_step":
            return ""
        if not is_stock_method(template, "compute_metrics"):  # Keras runs it after the update
            return ""
        scoring.build(template, data, training)
        body = scoring.of_batch(template, data, training)
        try:
            recipe.run(self._engine, request, body, functools.partial(self._finish, training, omit))
        except (calls.OtherDevices, calls.MustRunAsWritten):
            return ""
        except trace.Unspreadable as obstacle:  # a layer's call will give its own notice
            return str(obstacle) if obstacle.in_loss else ""
        except trace.Untraceable as failure:
            logger.info("The step of '%s' cannot be traced.", template.name, exc_info=True)
            return str(failure)
        return None

    def _finish(self, training: bool, omit: Omit, run: BatchRun) -> None:
        template, optimizer = self._template, self._template.optimizer
        place_training_state(template, self._engine.host)
        if weights := template.trainable_weights if training else []:
            seed = optimizer.scale_loss(tf.ones(()))
            if update := self._planned_update(run, weights):
                run.train(weights, seed, update)
            elif Omit.UPDATE in omit:
                _only_compute(run.gradients(weights, seed))
            else:
                optimizer.apply_gradients(zip(run.gradients(weights, seed), weights, strict=True))
        else:
            recorded_outputs(run)
            if training:
                warn("The model does not have any trainable weights.")

    def _planned_update(
        self, run: BatchRun, weights: list[keras.Variable]
    ) -> OptimizerApply | None:
        """Return the update if it can be part of the plan.

        It cannot if the optimizer has code of its own around it.
        """
        optimizer = self._template.optimizer
        update, outer = current(optimizer, "apply"), optimizer.apply_gradients
        is_stock = getattr(outer, "__func__", None) is keras.Optimizer.apply_gradients
        is_early = self._engine.target.policy.uses(Shortcut.EARLY_UPDATE)
        if not (is_stock and is_early and isinstance(update, OptimizerApply)):
            return None
        if not all(isinstance(weight, keras.Variable) for weight in weights):
            return None
        gains = self._engine.target.policy.packs or update.worth_compiling(weights)
        return update if gains and run.can_update(weights + optimizer.variables) else None


def _only_compute(grads: Nest, trainable_variables: object = None) -> None:
    """Take the place of `optimizer.apply`, in a step that is timed without its update."""
    keep_running(tf.compat.v1.get_default_graph(), tensors_in(list(grads)))
