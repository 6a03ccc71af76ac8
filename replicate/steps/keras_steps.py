"""Run the template's train, test and predict steps on the replicas."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, keras_training, keras_variables, tf_functions, tf_graphs
from replicate.driver import calls, precompile
from replicate.driver.batch_run import BatchRun
from replicate.driver.engine import Engine
from replicate.driver.options import Captured, Request
from replicate.driver.tape import recorded_outputs
from replicate.emit import streams
from replicate.emit.emitter import keep_running
from replicate.estimates import paper
from replicate.feeding.local_rows import LocalRows
from replicate.feeding.prefetch import Prefetcher
from replicate.feeding.weight_cache import CacheUser
from replicate.ir.layout import is_gpu
from replicate.lowering import compile_cache, cuda
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_of, place_training_state
from replicate.plan.omissions import Omit
from replicate.steps import methods, routing
from replicate.tracing import scoring, trace
from replicate.tracing.tensors import Nest, tensors_in
from replicate.update.apply import OptimizerApply, is_ours
from replicate.update.traced_update import TracedUpdate
from replicate.util import waiting
from replicate.util.changes import Scope, current, overridden
from replicate.util.notices import logger, warn
from replicate.util.shortcuts import Shortcut


def is_stock_method(model: keras.Model, name: str) -> bool:
    return name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)


WORDS = {"train_step": "training", "test_step": "evaluation", "predict_step": "prediction"}


@dataclasses.dataclass
class Drive:
    """This says how Python runs a step by itself, as Keras's loops do."""

    name: str
    user: CacheUser
    # If its batch is the short one at the end of an epoch, that has at most so many rows.
    short_rows: int | None = None
    omit: Omit = Omit.NOTHING
    # This is called with the step's graph, just before each run of it.
    before_run: Callable[[tf.Graph], None] = lambda graph: None
    specs: Nest = None  # of the batch that was traced last


class Steps:
    """This lives as long as Keras's traces of the steps do, which is until the next `compile`."""

    def __init__(self, engine: Engine, jit_compile: bool | str) -> None:
        self._engine, self._template = engine, engine.template
        self._host = engine.layout.host
        self.jit_compile = jit_compile
        self._planners: dict[str, dict[tuple[Hashable, ...], Captured]] = collections.defaultdict(
            dict
        )
        self._updates: dict[int, OptimizerApply] = {}
        self._driven = threading.local()
        self._trained_on: Nest = None  # These are the specs of a full batch.
        self._prefetchers: dict[str, Prefetcher] = {}
        self.graphs: dict[str, tf.Graph] = {}  # of each kind of step, the one that ran last

    def forget(self, name: str) -> None:
        self._planners.pop(name, None)
        self._prefetchers[name] = Prefetcher(self._engine.layout.devices, self._engine.slices)
        self._updates.clear()

    @contextlib.contextmanager
    def driving(self, drive: Drive) -> Iterator[None]:
        """Note that Python runs that step by itself, so that the devices may cache its weights."""
        self._driven.drive = drive
        try:
            with self._engine.weight_cache.running(drive.user), contextlib.ExitStack() as stack:
                self._driven.stack = stack
                yield
        finally:
            self._driven.drive = None

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Enter this around whatever may have XLA compile a step's programs."""
        is_direct = self.jit_compile and self._engine.policy.uses(Shortcut.DIRECT_LAUNCH)
        with cuda.launching_directly() if is_direct else contextlib.nullcontext():
            yield
        compile_cache.save()

    def workload(self, name: str, data: Nest) -> paper.Workload:
        """Describe a step on such a batch, for a plan on paper whose trace the step can reuse."""
        return paper.Workload(name, data, self.jit_compile, self._planners[name])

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

    def takes_one_batch(self) -> bool:
        """Tell whether Keras calls a graph for each batch, from Python."""
        return not self._template.run_eagerly and all(map(self._is_outermost, WORDS))

    def can_prefetch(self) -> bool:
        """Tell whether each GPU takes one slice, and Keras runs one step at a time."""
        layout = self._engine.layout
        is_simple = len(layout.slices) == len(layout.devices) and layout.micro_batches == 1
        is_simple &= self._engine.policy.uses(Shortcut.PREFETCH)
        return is_simple and self.takes_one_batch() and all(map(is_gpu, layout.devices))

    def prefetching(self, name: str, batch: Nest) -> Scope:
        """Prefetch the next batch during a step on this one."""
        return self._prefetchers[name].stepping(batch)

    def _drive(self, name: str) -> Drive | None:
        drive = getattr(self._driven, "drive", None)
        return drive if drive and drive.name == name else None

    def is_keras_alone(self, name: str) -> bool:
        """Tell whether the step runs no code of the user's, which could count its traces."""
        template = self._template
        code = keras_graphs.operations_in(template)
        has_own = any(map(layer_traits.runs_own_code, code)) or layer_traits.has_own_scoring(
            template
        )
        is_stock = all(keras_graphs.is_stock(type(own)) for own in optimizers_of(template))
        return is_stock and not has_own and is_stock_method(template, name)

    def _is_outermost(self, name: str) -> bool:
        """Tell whether Keras calls the step's graph once a batch, and from no loop or branch."""
        return self._template.steps_per_execution == 1 and self.has_stock_maker(name)

    def has_stock_maker(self, name: str) -> bool:
        return is_stock_method(self._template, f"make_{name.removesuffix('_step')}_function")

    def run(self, name: str, data: Nest) -> Nest:
        """Run the step that `name` names: "train_step", "test_step" or "predict_step"."""
        template, request = self._template, self._request(name)
        place_training_state(template, self._host)
        if not tf.executing_eagerly() and (drive := self._drive(name)):
            self._begin_graph(drive, data, request)
        if isinstance(data, tuple) and isinstance(local_rows := data[0], LocalRows):
            x, own_rows = local_rows.in_place(self._engine.slices(local_rows.rows))
            data, request.local_rows = (x, *data[1:]), (local_rows.rows, own_rows)
        with contextlib.ExitStack() as stack:
            optimizers = optimizers_of(template) if name == "train_step" else []
            for optimizer in optimizers:
                stack.enter_context(self._updating(optimizer, request.omit))
            reuses = self._engine.policy.uses(Shortcut.PLAN_CACHE)
            if reuses and self._drive(name) and self.is_keras_alone(name):
                self._trace_only_once(optimizers, stack)
            with routing.of_template(self._engine, request):
                run = self._with_loss(name, data, request)
                if isinstance(run, BatchRun):
                    return self._finish(run, name == "train_step", request.omit)
                if name == "predict_step" and is_stock_method(template, name):
                    return template.predict_step(data)
            request.local_rows = None  # its layers may be called on anything
            with routing.of_own_code(self._engine, request, name):
                results = methods.without_xla(template, name)(data)
        if run:  # a real fault has been raised again by now
            self._engine.notices.give(
                f"The loss and metrics of '{template.name}' cannot be spread, so they run once, on "
                f"{self._engine.layout.devices[0]}. The result is one device's. The cause: {run}",
                about="the loss",
            )
        if not request.called and not layer_traits.parallel_models_in(template):
            self._engine.notices.give(
                f"The `{name}` of '{template.name}' calls none of its layers, so it runs once, on "
                f"{self._engine.layout.devices[0]}. To spread its work, put that in a layer.",
                about=name,
            )
        return results

    @tf.autograph.experimental.do_not_convert
    def _begin_graph(self, drive: Drive, data: Nest, request: Request) -> None:
        """Set up the trace of a step that Python drives."""
        name, graph = drive.name, tf.compat.v1.get_default_graph()
        waiting.begin(f"tracing the {WORDS[name]} step")
        drive.specs, request.omit = paper.specs_of(data), drive.omit
        if name == "train_step" and not drive.short_rows:
            self.note_training_batch(drive.specs)
        if self._is_outermost(name):
            streams.outermost.add(graph)
            request.prefetched = self._prefetchers[name].inputs(data)
        if drive.short_rows:
            request.most_rows = drive.short_rows
            request.uncompiled = True
            request.one_each = {id(t) for t in tensors_in(data) if t.shape[:1].as_list() == [None]}
        with tf.init_scope(), tf.device("CPU:0"):
            nothing, runs, graphs = tf.constant(0), request.runs, self.graphs

        def before_run() -> tf.Tensor:
            graphs[name] = graph
            drive.before_run(graph)
            waiting_runs, runs[:] = runs[:], []
            if waiting_runs:
                count = len(self._engine.layout.devices)
                waiting.begin(f"compiling the {WORDS[name]} step for {count} devices")
                self._driven.stack.enter_context(self.compiling())
                if self._engine.policy.uses(Shortcut.PRECOMPILE):
                    precompile.compile_ahead(waiting_runs, count, compile_cache.is_shared())
            return nothing

        tf_functions.fed_at_each_call(before_run, tf.TensorSpec((), tf.int32))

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
            for optimizer in optimizers if template.trainable_weights else []:
                if not optimizer.built:
                    self._updates[id(optimizer)].build(template.trainable_weights)

    @tf.autograph.experimental.do_not_convert
    def _request(self, name: str) -> Request:
        if tf.executing_eagerly():
            return Request()
        if not is_stock_method(self._template, name):  # it may change the model between two calls
            asks_for_xla = methods.asks_for_xla(self._template, name)
            return Request(asks_for_xla or self.jit_compile, is_fixed=self._is_fixed(name))
        return Request(
            self.jit_compile,
            self._planners[name],
            differentiated=name == "train_step",
            outputs_only=name == "predict_step",
            own_rows_only=self._engine.process_group.sharded and name != "predict_step",
            is_fixed=self._is_fixed(name),
        )

    def _is_fixed(self, name: str) -> Callable[[keras.Variable], bool] | None:
        """Return a test of whether the step is likely to leave a variable alone.

        It only shapes the plan. The weight cache reads the answer from the finished graph. Return
        None if a graph of the user's own may call the step's.
        """
        template, graph, drive = self._template, tf.compat.v1.get_default_graph(), self._drive(name)
        if not drive or not self.has_stock_maker(name):
            return None
        optimizers = optimizers_of(template)
        trained = {id(v) for own in optimizers for v in keras_training.variables_trained_by(own)}

        def is_fixed(variable: keras.Variable) -> bool:
            learns = name == "train_step" and (variable.trainable or id(variable) in trained)
            is_assigned = learns or id(variable) in drive.user.assigned
            return not is_assigned and tf_graphs.is_tracing(graph)

        return is_fixed

    def _updating(self, optimizer: keras.Optimizer, omit: Omit) -> Scope:
        if Omit.UPDATE in omit and not is_stock_method(self._template, "train_step"):
            return overridden(optimizer, apply=_only_compute)
        if "apply" in vars(optimizer) and not is_ours(current(optimizer, "apply")):
            return contextlib.nullcontext()
        if id(optimizer) not in self._updates:
            sections = self._engine.sections
            self._updates[id(optimizer)] = OptimizerApply(
                optimizer,
                self._host,
                self.jit_compile,
                sections,
                self._engine.functions,
                self._engine.policy,
            )
        return overridden(optimizer, apply=self._updates[id(optimizer)])

    @tf.autograph.experimental.do_not_convert
    def _with_loss(self, name: str, data: Nest, request: Request) -> BatchRun | str | None:
        """Prepare Keras's own step as one program, whose last calls are the loss and the metrics.

        If they cannot be part of it, they run on one device. It then gives any reason to report.
        """
        template = self._template
        if request.planners is None or name == "predict_step":
            return None
        if not is_stock_method(template, "compute_metrics"):  # Keras runs it after the update
            return None
        scoring.build(template, data, name == "train_step")
        loss, arguments, told = scoring.of_batch(template, data, name == "train_step")
        try:
            return calls.prepare(
                self._engine, loss, arguments, request, template, told, penalties=False
            )
        except (calls.OtherDevices, calls.MustRunAsWritten):
            return None
        except trace.Unspreadable as obstacle:  # a layer's call will give its own notice
            return str(obstacle) if obstacle.in_loss else None
        except trace.Untraceable as failure:
            logger.info("The step of '%s' cannot be traced.", template.name, exc_info=True)
            return str(failure)

    @tf.autograph.experimental.do_not_convert
    def _finish(self, run: BatchRun, training: bool, omit: Omit) -> Nest:
        template, optimizer = self._template, self._template.optimizer
        place_training_state(template, self._host)
        if weights := template.trainable_weights if training else []:
            seed = optimizer.scale_loss(tf.ones(()))
            if update := self._planned_update(run, weights):
                run.train(weights, seed, update)
            elif Omit.UPDATE in omit:
                _only_compute(run.gradients(weights, seed))
            else:
                optimizer.apply_gradients(zip(run.gradients(weights, seed), weights, strict=True))
        else:
            recorded_outputs(run, differentiable=False)
            if training:
                warn("The model does not have any trainable weights.")
        return template.get_metrics_result()

    def _planned_update(
        self, run: BatchRun, weights: list[keras.Variable]
    ) -> OptimizerApply | None:
        """Return the update if it can be part of the plan.

        It cannot if the optimizer has code of its own around it.
        """
        optimizer = self._template.optimizer
        update, outer = current(optimizer, "apply"), optimizer.apply_gradients
        is_stock = getattr(outer, "__func__", None) is keras.Optimizer.apply_gradients
        is_early = self._engine.policy.uses(Shortcut.EARLY_UPDATE)
        if not (is_stock and is_early and isinstance(update, OptimizerApply)):
            return None
        if not all(isinstance(weight, keras.Variable) for weight in weights):
            return None
        gains = self._engine.policy.packs or update.worth_compiling(weights)
        return update if gains and run.can_update(weights + optimizer.variables) else None


def _only_compute(grads: Nest, trainable_variables: object = None) -> None:
    """Take the place of `optimizer.apply`, in a step that is timed without its update."""
    keep_running(tf.compat.v1.get_default_graph(), tensors_in(list(grads)))
