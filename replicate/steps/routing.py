"""Send calls of the template, and of the layers that it owns, to the devices.

Routing belongs to the thread that asked for it.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import (
    keras_calls,
    keras_graphs,
    keras_saving,
    tf_datasets,
    tf_graphs,
    tf_tapes,
)
from replicate.driver import calls, recipe
from replicate.driver.calls import Request, Writes
from replicate.driver.engine import Engine
from replicate.driver.lower import claim_own_devices
from replicate.driver.tape import recorded_outputs
from replicate.driver.target import Retarget, Target
from replicate.estimates import out_of_memory, paper
from replicate.parameters import layer_traits
from replicate.steps import own_draws
from replicate.tracing import trace
from replicate.tracing.body import Body
from replicate.tracing.draws import Numbers
from replicate.tracing.tensors import Nest
from replicate.update.device_functions import Between
from replicate.util.changes import Scope, around, holding
from replicate.util.notices import OnOneDevice, logger

_suspended = contextvars.ContextVar("suspended", default=False)
_uncompiled = contextvars.ContextVar("uncompiled", default=False)


def uncompiled() -> Scope:
    """Tell the code inside not to use XLA for any function that it makes to call the model."""
    return holding(_uncompiled, True)


def is_uncompiled() -> bool:
    return _uncompiled.get()


def suspended() -> Scope:
    """Switch off the routing that is open, as for a callback."""
    return holding(_suspended, True)


def stays_plain() -> bool:
    """Tell whether a call must stay plain.

    It must if an enclosing model has divided the batch already, or if the graph is being exported.
    """
    return trace.is_inside() or keras_saving.is_exporting()


def call(engine: Engine, retarget: Retarget, /, *args: Nest, **kwargs: Nest) -> Nest:
    claim_own_devices(engine.template, retarget(engine.target))

    def work() -> paper.Workload:
        return paper.Workload("train_step" if tf_tapes.is_recording() else "predict_step", args[:1])

    with (
        out_of_memory.explained(engine, work, retarget),
        of_template(engine, Request(retarget=retarget)),
    ):
        return engine.template(*args, **kwargs)


@contextlib.contextmanager
def of_template(engine: Engine, request: Request) -> Iterator[None]:
    """Have `template(x)` run on the replicas, and everything else on the host."""
    with contextlib.ExitStack() as stack:
        if not stays_plain():
            stack.enter_context(tf.device(engine.host))
            stack.enter_context(_Router(engine, request).routing([engine.template]))
        yield


@contextlib.contextmanager
def of_layers(engine: Engine, request: Request) -> Iterator[None]:
    """Have the template run on the replicas, and any layer in it that has weights too."""
    spread = list(filter(_is_worth_spreading, layer_traits.own_layers(engine.template)))
    with _Router(engine, request, is_picky=True).routing([] if stays_plain() else spread):
        yield


def _is_worth_spreading(layer: keras.Layer) -> bool:
    """Tell whether the layer has weights. One that is not built may turn out to have some."""
    is_built = all(each.built for each in keras_graphs.layers_in(layer))
    return isinstance(layer, keras.Model) or not is_built or bool(layer.weights)


@contextlib.contextmanager
def of_own_code(
    engine: Engine, request: Request, name: str, cause: str | None = None
) -> Iterator[None]:
    """Route calls as `of_layers` does, and run the code between them on the first device.

    `cause` says what a call's Python code does, if that is why it runs so.
    """
    if stays_plain() or tf_datasets.is_in_dataset():
        yield
        return
    router, retarget = _Router(engine, request), request.retarget
    device = router.device
    between = Between(engine.host, device, request.record.of_weights)
    with contextlib.ExitStack() as stack:
        request = dataclasses.replace(
            request,
            retarget=lambda target: dataclasses.replace(retarget(target), results_device=device),
            local_rows=None,  # Layers may be called on anything.
            is_in_own_code=True,
        )
        stack.enter_context(of_layers(engine, request))
        stack.enter_context(uncompiled())
        stack.enter_context(tf.device(device if tf.executing_eagerly() else None))
        if tf.executing_eagerly():
            stack.enter_context(tf_graphs.rewriting_ops(between.note))
        else:
            stack.enter_context(tf.compat.v1.get_default_graph().device(between))
            numbers = Numbers.of(engine.template, request.mode.jit_compile)
            stack.enter_context(own_draws.rewritten(numbers))
        yield
    if cause is not None:
        return router.note_running_as_written(name, cause, is_heavy=bool(between.heavy))
    # After one of these notices, the products that were seen are those of the model itself.
    is_explained = engine.notices.has_run_on_one_device()
    if between.heavy and router.target.divides_batches and not is_explained:
        engine.notices.give(
            f"The `{name}` of '{engine.template.name}' has a {between.heavy} op outside the layers "
            f"that it owns, which runs once, on {device}. The result is one device's. To spread "
            "it, move it into a layer or a model that is an attribute of this one.",
            about=name,
        )


@dataclasses.dataclass(frozen=True)
class _Router:
    engine: Engine
    request: Request
    is_picky: bool = False  # It leaves out an input pipeline's calls, and layers with no weights.

    @property
    def target(self) -> Target:
        return self.request.retarget(self.engine.target)

    @property
    def device(self) -> str:
        return self.target.layout.devices[0]

    @contextlib.contextmanager
    def routing(self, layers: list[keras.Layer]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(holding(_suspended, False))
            for layer in layers:
                stack.enter_context(around(keras_calls.call_method_of(layer), [layer], self._call))
            stack.enter_context(around("build", [x for x in layers if not x.built], self._build))
            yield

    def _build(self, _: object, build: Callable[..., None], /, *args: Nest, **kwargs: Nest) -> None:
        # Inside a trace, variables get no value until it ends.
        with tf.init_scope(), tf.device(self.engine.host), suspended():
            build(*args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def _call(
        self, layer: keras.Layer, plain: Callable[..., Nest], /, *args: Nest, **kwargs: Nest
    ) -> Nest:
        engine, request = self.engine, self.request
        is_left = self.is_picky and (tf_datasets.is_in_dataset() or not _is_worth_spreading(layer))
        if is_left or keras_calls.in_symbolic_scope() or _suspended.get() or stays_plain():
            return plain(*args, **kwargs)
        request.record.called.add(layer.name)
        if tf_tapes.is_vectorizing():
            engine.notices.give(
                f"'{layer.name}' is called under `pfor`, as by `vectorized_map`, which keeps no "
                "op's device, so it runs on one. The result is one device's. To spread it, call it "
                "on the whole batch.",
                about=OnOneDevice(),
            )
            with trace.inside():
                return plain(*args, **kwargs)
        try:
            with engine.lock, tf.device(engine.host):
                arguments = _as_tensors(layer, args, kwargs)
                body = Body(layer, functools.partial(_called, layer), arguments)
                return self._eagerly(body) if tf.executing_eagerly() else self._in_graph(body)
        except calls.OtherDevices:
            name, cause = "call", None
        except calls.MustRunAsWritten as reason:
            name, cause = layer.name, str(reason)
        if request.is_in_own_code and cause is not None:
            self.note_running_as_written(name, cause, is_heavy=False)
            return plain(*args, **kwargs)
        mode = request.mode._replace(own_rows_only=False)
        request = dataclasses.replace(request, mode=mode, captures=None)
        with of_own_code(engine, request, name, cause):
            outputs = plain(*args, **kwargs)
        engine.place_variables(request.retarget)
        return outputs

    def note_running_as_written(self, name: str, cause: str, is_heavy: bool) -> None:
        if cause and self.target.divides_batches:
            (self.engine.notices.give if is_heavy else self.engine.notices.warn)(
                f"The Python code of '{name}' {cause}, so it runs as it is written, on "
                f"{self.device}, and the layers that it calls are spread one by one. The result is "
                "one device's. To make it quicker, keep side effects out of `call`.",
                about=OnOneDevice(cause),  # The models around a layer have its cause too.
            )

    def _in_graph(self, body: Body) -> Nest:
        if tf_graphs.is_compiling():
            raise ValueError(
                f"'{body.model.name}' is called inside a function with `jit_compile=True`. XLA "
                "compiles a function for one device, so the call could not be spread. Remove "
                "`jit_compile=True` from that function. Pass it to `compile` instead, which "
                "compiles each GPU's part."
            )
        try:
            return self._spread(self.request, body)
        except trace.Untraceable as failure:
            error = failure.__cause__ or failure
        raise error  # as Keras's own trace would

    def _eagerly(self, body: Body) -> Nest:
        engine, layer, learns = self.engine, body.model, tf_tapes.is_recording()
        key = id(layer), repr(keras_calls.call_arguments())
        mode = self.request.mode._replace(jit_compile=False)
        request = dataclasses.replace(self.request, mode=mode, writes=Writes(trainable=learns))
        if not (reason := engine.memo.untraceable.get(key)):
            with engine.weight_cache.running(engine.weight_cache.eager_calls[learns]):
                try:
                    return self._spread(request, body)
                except trace.Untraceable as failure:
                    logger.info("The call of '%s' cannot be traced.", layer.name, exc_info=True)
                    inner = failure.layer
                    where = "" if inner in (None, layer) else f"in layer '{inner.name}', "
                    reason = f"{where}{failure}"
        outputs = self._on_one_device(body)  # a real fault is raised again here
        engine.place_variables(request.retarget)
        engine.notices.give(
            f"The `call` of '{layer.name}' cannot be traced, so it runs once, on {self.device}. "
            "The result is one device's. To spread it, write it with ops alone: no `.numpy()`, and "
            f"no Python `if` on a tensor. The cause: {reason}",
            about=OnOneDevice(layer.name),
        )
        engine.memo.untraceable[key] = reason
        return outputs

    def _spread(self, request: Request, body: Body) -> Nest:
        finish = functools.partial(recorded_outputs, differentiable=request.mode.differentiated)
        try:
            return recipe.run(self.engine, request, body, finish)
        except trace.Unspreadable as obstacle:
            self.engine.notices.give(
                f"'{body.model.name}' runs once, on {self.device}, because {obstacle}. The result "
                f"is one device's. To spread it, {obstacle.way_out}.",
                about=OnOneDevice(),
            )
        return self._on_one_device(body)

    def _on_one_device(self, body: Body) -> Nest:
        with tf.device(self.device), trace.inside():
            return body.function(*body.arguments)


def _called(layer: keras.Layer, args: Nest, kwargs: Nest) -> Nest:
    return getattr(layer, keras_calls.call_method_of(layer))(*args, **kwargs)


def _as_tensors(layer: keras.Layer, args: Nest, kwargs: Nest) -> Nest:
    graph = keras_graphs.functional_of(layer)
    if graph is not None and args:
        flat = keras_graphs.standardize_inputs(graph, args[0])
        args = keras.tree.pack_sequence_as(graph.input, flat), *args[1:]
    return keras.tree.map_structure(
        lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf, (args, kwargs)
    )
