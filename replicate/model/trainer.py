"""Give Keras's loops steps that run on the devices."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_training
from replicate.driver.calls import Request
from replicate.driver.engine import Engine
from replicate.driver.target import Retarget, unchanged
from replicate.estimates import out_of_memory, paper
from replicate.feeding import borrowed_batches, lookahead
from replicate.hub import generation
from replicate.model.template_proxy import TemplateProxy
from replicate.parameters import xla_support
from replicate.parameters.optimizer_state import place_training_state
from replicate.plan.omissions import Omit
from replicate.saving.resume.fitting import resumable
from replicate.steps import loops, methods, routing
from replicate.steps.keras_steps import Steps
from replicate.steps.step_function import StepFunction
from replicate.tuning.auto import TunedStep, Tuner
from replicate.util import waiting
from replicate.util.devices import check_no_strategy


def _driven(name: str) -> Callable[..., Any]:
    """Wrap one of Keras's methods that run steps."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: "ParallelTrainer", *args: Any, **kwargs: Any) -> Any:
        return self._drive(name, args, kwargs)

    return method


class ParallelTrainer(TemplateProxy):
    """The part of a parallel model that compiles, fits, evaluates and predicts."""

    def __init__(self, engine: Engine) -> None:
        template = engine.template
        super().__init__(name=template.name, autocast=False, dtype="float32")
        keras_calls.accept_any_arguments(self)
        self.supports_jit = False  # XLA ignores placement, so no enclosing model may use it.
        asked_for = _jit_request_of(template)
        self._engine = engine
        with out_of_memory.explained(self._engine):
            self._engine.place_variables()
        self._tuner = Tuner(engine, self._forget_inference)
        self._compiled_as: keras.Metric | None = None
        self._steps = Steps(self._engine, jit_compile="auto")
        self._generator = generation.Generator(self._engine, jit_compile="auto")
        self._jit_request: bool | str = "auto"
        self._stand_for(template)
        # KerasHub would go on using the function that it has.
        if hasattr(template, generation.FUNCTION):
            setattr(template, generation.FUNCTION, None)
        self._follow_template(asked_for)

    def __getattr__(self, name: str) -> Any:
        if name == generation.MAKER and generation.generates_text(vars(self).get("template")):
            return self._make_generate_function
        return super().__getattr__(name)

    def _make_generate_function(self) -> generation.Generator:
        self._follow_template()
        return self._generator

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the template. `jit_compile` applies to each replica's work and to the update."""
        check_no_strategy()
        given = inspect.signature(self.template.compile).bind(*args, **kwargs).arguments
        with tf.device(self._engine.host), xla_support.unbarred(self.template):
            self.template.compile(*args, **kwargs)
            usual = keras_training.chooses_xla_by_itself(self.template)
        # A model's own `compile` may pass Keras a setting that it was not given.
        auto = {**kwargs, **given}.get("jit_compile", "auto") == "auto"
        auto &= self.template.run_eagerly or self.template.jit_compile == usual
        self._follow_template("auto" if auto else self.template.jit_compile)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        with tf.device(self._engine.host), xla_support.unbarred(self.template):
            self.template.compile_from_config(config)
        self._follow_template()

    def _follow_template(self, jit_compile: bool | str | None = None) -> None:
        """Take up the template's compiled state, if it is new."""
        template = self.template
        if keras_training.loss_tracker(template) is not self._compiled_as:
            self.__dict__["_compiled_as"] = keras_training.loss_tracker(template)  # untracked
            with out_of_memory.explained(self._engine):
                place_training_state(template, self._engine.host)
            self.jit_compile = _jit_request_of(template) if jit_compile is None else jit_compile
        # XLA could not reach the host's variables from the template's default device.
        if template.jit_compile:
            xla_support.turn_off(template)

    @property
    def jit_compile(self) -> bool:
        """Tell whether XLA was asked for. Setting it does the same as passing it to `compile`.

        A whole step is never compiled, so code that makes one reads False.
        """
        return self._jit_request is True and not routing.is_uncompiled()

    @jit_compile.setter
    def jit_compile(self, value: bool | str) -> None:
        self._jit_request = value
        if value == "auto" and not keras_training.allows_xla():
            value = False
        self._steps = Steps(self._engine, value)
        self._generator = generation.Generator(self._engine, value)
        self.train_function = self.test_function = self.predict_function = None

    def train_step(self, data: Any) -> Any:
        return self._steps.run("train_step", data)

    def test_step(self, data: Any) -> Any:
        return self._steps.run("test_step", data)

    def predict_step(self, data: Any) -> Any:
        return self._steps.run("predict_step", data)

    def make_train_function(self, force: bool = False) -> Any:
        return self._make_step_function("train", force)

    def make_test_function(self, force: bool = False) -> Any:
        return self._make_step_function("test", force)

    def make_predict_function(self, force: bool = False) -> Any:
        return self._make_step_function("predict", force)

    def _make_step_function(self, kind: str, force: bool) -> Any:
        check_no_strategy()
        name = f"{kind}_function"
        with self._engine.lock:  # Another thread must not take Keras's function before its wrapper.
            self._follow_template()
            if force or getattr(self, name) is None:
                self._steps.forget(f"{kind}_step")
                setattr(self, name, self._wrap_step(kind, self._new_keras_function(kind)))
            return getattr(self, name)

    def _wrap_step(self, kind: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        engine, steps, one_by_one = self._engine, self._steps, self.steps_per_execution == 1
        driven = StepFunction(engine, steps, f"{kind}_step", function)
        tuned = self._tuned_step(kind) if engine.target.has_choices else None

        @functools.cache
        def untraced() -> Callable[[Any], Any]:
            return loops.step_on(engine.host, self._new_keras_function(kind))

        def work() -> paper.Workload | None:
            specs = ((tuned and tuned.step) or driven).drive.specs
            return specs and steps.workload(f"{kind}_step", specs)

        @functools.wraps(function, updated=())
        def step(data: Any) -> Any:
            if not tf.executing_eagerly():  # that graph may assign weights, unseen from Python
                return untraced()(data)
            if (self.steps_per_execution == 1) != one_by_one:  # its graph counts on that
                return self._make_step_function(kind, force=True)(data)
            try:
                with out_of_memory.explained(engine, work):
                    takes = tuned or isinstance(data, lookahead.Watched)
                    if takes and kind != "predict":  # That is given a list.
                        data = lookahead.Taken(data, self.steps_per_execution)
                    return (tuned or driven)(data)
            finally:
                waiting.end()

        return step

    def _new_keras_function(self, kind: str) -> Callable[[Any], Any]:
        """Return a new step function of Keras's, and leave the model's own as it is."""
        name = f"{kind}_function"
        with self._engine.lock, routing.uncompiled():
            current = getattr(self, name)
            self._as_the_template_has(f"make_{name}")(force=True)
            made = getattr(self, name)
            setattr(self, name, current)
        return made

    def _new_step(
        self, kind: str, setting: Retarget = unchanged, omit: Omit = Omit.NOTHING
    ) -> StepFunction:
        function = self._new_keras_function(kind)
        return StepFunction(self._engine, self._steps, f"{kind}_step", function, omit, setting)

    def _tuned_step(self, kind: str) -> TunedStep:
        make = functools.partial(self._new_step, kind)
        return TunedStep(self._tuner, self, self._steps, f"{kind}_step", make)

    def _forget_inference(self) -> None:
        self.test_function = self.predict_function = None  # They read the weights where they were.

    def _as_the_template_has(self, name: str) -> Callable[..., Any]:
        """Return Keras's method, or the template's override, whose `super()` goes to Keras's."""
        return getattr(type(self.template), name).__get__(self)

    def _drive(self, name: str, args: Any, kwargs: Any) -> Any:
        method = self._as_the_template_has(name)
        if name in vars(self.template):
            raise ValueError(
                f"Expected the `{name}` of '{self.name}' to be its class's. Received: a function "
                "that was set on the model itself, and that would run on the template alone. "
                f"Delete it, and set `parallel.{name}` instead, or override it in a subclass."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(out_of_memory.explained(self._engine))
            stack.enter_context(lookahead.in_loop(lookahead.Loop()))
            if methods.is_own(self.template, name):
                stack.enter_context(routing.of_layers(self._engine, Request()))
            if name.endswith("_on_batch"):
                return method(*args, **kwargs)
            return self._loop(method, name, loops.Arguments(method, name, args, kwargs))

    def _loop(self, method: Callable[..., Any], name: str, call: loops.Arguments) -> Any:
        with contextlib.ExitStack() as stack:
            is_verbose = call.get("verbose") != 0 and keras.config.is_interactive_logging_enabled()
            stack.enter_context(waiting.in_loop(is_verbose))
            # A later batch may have a new shape.
            stack.enter_context(self._steps.runner.compiling())
            if borrowed_batches.is_owed(call.get("x")):
                call.set("x", borrowed_batches.given_back(call.get("x")))
            if name == "fit":
                stack.enter_context(resumable(self, self._engine, call, self._training_graph))
            steps = call.get("steps_per_epoch" if name == "fit" else "steps")
            peeks = None if self._steps.runner.obstacle_to_prefetch() else self
            stack.enter_context(lookahead.in_loop(lookahead.Loop(peeks, steps, has_epochs=True)))
            stack.enter_context(loops.explaining_datasets(self.template, call))
            results = loops.run_on(self._engine.host, method, name, call)
        if name == "fit" and (work := self._steps.last_training()):
            self._steps.note_training_batch(work.data, call.get("batch_size"))
        return results

    def _training_graph(self) -> tf.Graph | None:
        return self._steps.runner.graphs.get("train_step")

    @property
    def distribute_strategy(self) -> Any:
        return lookahead.strategy_of(self, super().distribute_strategy)

    fit = _driven("fit")
    evaluate = _driven("evaluate")
    predict = _driven("predict")
    train_on_batch = _driven("train_on_batch")
    test_on_batch = _driven("test_on_batch")
    predict_on_batch = _driven("predict_on_batch")

    def evaluate_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss and metrics on one batch. This is another name for `test_on_batch`."""
        return self.test_on_batch(*args, **kwargs)


def _jit_request_of(template: keras.Model) -> bool | str:
    """Return the `jit_compile` that the user asked for.

    Keras resolves "auto" in `compile`, so XLA counts as asked for only if it was not chosen.
    """
    with xla_support.unbarred(template):
        chosen = template.jit_compile and keras_training.chooses_xla_by_itself(template)
        return "auto" if chosen else template.jit_compile
