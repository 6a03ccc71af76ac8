"""Run Keras's loops on the host, so that no data passes through the default device."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, keras_loops, keras_variables, tf_datasets, tf_graphs
from replicate.feeding.prefetch import SOURCE
from replicate.ir.layout import is_gpu
from replicate.steps import routing
from replicate.util.changes import Scope, around, overridden

T = TypeVar("T")
_HOOKS = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_")]


class Arguments:
    """The arguments of `fit`, `evaluate` or `predict`, or of an override of one.

    They go by Keras's names.
    """

    def __init__(
        self, loop: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        own = inspect.signature(loop).parameters.values()
        kinds = {parameter.kind for parameter in own}
        self._names = [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        self._keywords = {parameter.name for parameter in own}
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            keras_names = list(inspect.signature(getattr(keras.Model, name)).parameters)[1:]
            self._names += keras_names[len(self._names) :]

    def get(self, name: str) -> Any:
        return (dict(zip(self._names, self.args, strict=False)) | self.kwargs).get(name)

    def set(self, name: str, value: Any) -> bool:
        """Set an argument. Return False if the override has no way to take it."""
        if name in self._names[: len(self.args)]:
            self.args[self._names.index(name)] = value
        elif self._takes_any or name in self._keywords:
            self.kwargs[name] = value
        else:
            return False
        return True

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        given = self.get("callbacks")
        ready = isinstance(given, keras.callbacks.CallbackList)
        return list(given.callbacks) if ready else keras.tree.flatten(given or [])

    def with_callbacks(
        self, model: keras.Model, callbacks: list[keras.callbacks.Callback]
    ) -> Scope:
        """Use these callbacks in place of the given ones.

        A `CallbackList` gets its members back.
        """
        given = self.get("callbacks")
        if not isinstance(given, keras.callbacks.CallbackList):
            self.set("callbacks", callbacks)
            return contextlib.nullcontext()
        for callback in callbacks:
            if callback not in given.callbacks:
                callback.set_model(model)
        return overridden(given, callbacks=callbacks)


def run_on(host: str, loop: Callable[..., T], name: str, call: Arguments) -> T:
    """Run the loop under the host's device scope.

    Users' callbacks and generators keep the default device, and callbacks are not routed.
    """
    host = SOURCE if is_gpu(host) else host  # or whole arrays would be copied to that GPU
    callbacks = call.callbacks
    ready = isinstance(call.get("callbacks"), keras.callbacks.CallbackList)
    is_placed = not any(_runs_own_code(call.get(data)) for data in ("x", "validation_data"))
    with contextlib.ExitStack() as stack:
        if is_placed:
            stack.enter_context(tf.device(host))
        elif name == "predict" and not ready:  # it joins its batches last of all
            call.set("callbacks", [*callbacks, _entering_at_the_end(stack, host)])
        own, apart = list(filter(_is_own_code, callbacks)), functools.partial(_apart, is_placed)
        for hook in _HOOKS:
            stack.enter_context(around(hook, own, apart))
        return loop(*call.args, **call.kwargs)


@contextlib.contextmanager
def explaining_datasets(template: keras.Model, call: Arguments) -> Iterator[None]:
    """Add the likely cause to an error from a dataset that reads the model's weights.

    A dataset holds their storage itself, so it alone cannot follow them when they move.
    """
    try:
        yield
    except tf.errors.OpError as error:
        if "Iterator" not in error.message:
            raise
        pending, captured = [call.get("x"), call.get("validation_data")], set[int]()
        while pending:
            if isinstance(dataset := pending.pop(), tf.data.Dataset):
                pending += tf_datasets.inputs_of(dataset)
                captured |= {id(h) for g in tf_datasets.graphs_of(dataset) for h, _ in g.captures}
        if read := [
            w for w in template.weights if id(keras_variables.storage(w).handle) in captured
        ]:
            tf_graphs.append_to_error(
                error,
                f"The dataset reads the weight '{read[0].path}'. If it was built before replicate "
                "moved the weights, build it again: after `to_multi_gpu`, or with "
                '`weights_device="auto"` after the first training step.',
            )
        raise


def step_on(host: str, function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Take each batch on the host, and name the device of an op that fails."""

    @functools.wraps(function, updated=())
    def step(data: Any) -> T:
        try:
            with tf.device(host):
                return function(data)
        except tf.errors.OpError as error:
            if found := re.search(r"node \S*replica_(\d+)_on_([A-Z]+)_(\d+)", error.message):
                replica, kind, index = found.groups()
                tf_graphs.append_to_error(error, f"Raised in replica {replica}, on {kind}:{index}.")
            raise

    return step


def on_one_batch(
    host: str, function: Callable[[Any], T], is_multi_step: bool
) -> Callable[[Any, Any], T]:
    """Wrap Keras's step function to take one batch, and the spec of its dataset if it has one.

    The step is traced for the shapes that Keras's own way of taking batches would give it.
    """
    placed, by_spec = step_on(host, function), dict[str, Callable[[Any], T]]()

    def step(batch: Any, spec: Any) -> T:
        if spec is None or (keras_loops.TAKES_BATCHES_IN_PYTHON and not is_multi_step):
            return placed([batch])
        if repr(spec) not in by_spec:
            traced = tf.function(lambda batch: function([batch]), [spec], autograph=False)
            by_spec[repr(spec)] = step_on(host, traced)
        return by_spec[repr(spec)](batch)

    return step


def _entering_at_the_end(stack: contextlib.ExitStack, host: str) -> keras.callbacks.Callback:
    return keras.callbacks.LambdaCallback(
        on_predict_end=lambda logs=None: stack.enter_context(tf.device(host))
    )


def _runs_own_code(data: object) -> bool:
    return isinstance(data, keras.utils.PyDataset) or hasattr(data, "__next__")


def _is_own_code(callback: keras.callbacks.Callback) -> bool:
    is_stock = keras_graphs.is_stock(type(callback))
    return not is_stock or isinstance(callback, keras.callbacks.LambdaCallback)


def _apart(is_placed: bool, _: object, hook: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with tf.device(None) if is_placed else contextlib.nullcontext(), routing.suspended():
        return hook(*args, **kwargs)
