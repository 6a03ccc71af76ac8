"""Run the template's own methods, with the parallel model as `self`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, tf_functions
from replicate.driver.calls import Request
from replicate.driver.engine import Engine
from replicate.estimates import out_of_memory
from replicate.steps import routing
from replicate.tracing.body import Mode

# These methods of KerasHub's take no batch, and work on weights that may not fit a GPU.
_OF_WEIGHTS = ("enable_", "export_", "load_", "save_")


def is_stock_method(model: keras.Model, name: str) -> bool:
    return name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)


def is_own(template: keras.Model, name: str) -> bool:
    """Tell whether it is a method that the template's author wrote, and not Keras."""
    found = inspect.getattr_static(type(template), name, None)
    found = getattr(found, "python_function", found)
    is_written = inspect.isfunction(found) and not keras_graphs.is_stock(found)
    return is_written and name not in vars(template)


def bound(parallel: keras.Model, engine: Engine, name: str) -> Callable[..., Any]:
    """Bind the method so that its calls to layers are spread.

    If it asks for XLA, each of those calls is compiled by itself.
    """
    found = inspect.getattr_static(type(engine.template), name)
    method = getattr(found, "python_function", found).__get__(parallel)
    is_function = not inspect.isfunction(found)
    jit_compile = asks_for_xla(engine.template, name)
    of_weights = method.__module__.startswith("keras_hub.") and name.startswith(_OF_WEIGHTS)

    @functools.wraps(method)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if of_weights:
            with tf.device(engine.host):
                return method(*args, **kwargs)
        with (
            out_of_memory.explained(engine),
            routing.of_own_code(engine, Request(Mode(jit_compile)), name),
        ):
            return method(*args, **kwargs)

    return tf.function(routed, found.input_signature) if is_function else routed


def asks_for_xla(template: keras.Model, name: str) -> bool:
    """Tell whether the method is a `tf.function` with `jit_compile=True`."""
    found = inspect.getattr_static(template, name)
    is_function = isinstance(found, tf.types.experimental.PolymorphicFunction)
    return is_function and tf_functions.compiles(found)


def without_xla(template: keras.Model, name: str) -> Callable[..., Any]:
    """Return the method, less a `tf.function` that would compile all of it for one device."""
    method = getattr(template, name)
    if not asks_for_xla(template, name):
        return method
    function = inspect.getattr_static(template, name).python_function
    return function if name in vars(template) else function.__get__(template)


def overrides_left_to(template: keras.Model, kind: type) -> dict[str, Callable[..., Any]]:
    """Return the template's overrides of the public methods that `kind` inherits from Keras."""
    names = (name for name in dir(keras.Model) if not name.startswith("_"))
    inherited = (n for n in names if getattr(kind, n, None) is getattr(keras.Model, n, None))
    return {name: getattr(template, name) for name in inherited if is_own(template, name)}
