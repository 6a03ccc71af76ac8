"""Reach the TensorFlow variable behind a Keras variable, and give it other storage."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import global_seed_generator
from tensorflow.python import pywrap_tfe
from tensorflow.python.ops.resource_variable_ops import (
    ResourceVariable,
    default_variable_creator_v2,
)

from replicate._compat.tf_variables import mark_as_scratch
from replicate.util.changes import Scope, overridden

_KERAS_DRAW = "Variable._initialize_with_initializer.<locals>.<lambda>"


def storage(variable: keras.Variable) -> tf.Variable:
    """Return the `tf.Variable` behind a Keras variable, whatever scope is open."""
    return variable._value


def stored_dtype(variable: keras.Variable) -> str:
    """Return the type that the variable is stored in, whatever it is being cast to."""
    return variable._dtype


def copy_of(variable: keras.Variable) -> tf.Variable:
    """Make new storage for a Keras variable on the current device, with the same value."""
    old = variable._value
    # Not through `tf.Variable`, which a `tf.function` forbids after its first trace.
    new = ResourceVariable(
        old.read_value(),
        trainable=old.trainable,
        name=variable.name,
        synchronization=old.synchronization,
        aggregation=old.aggregation,
    )
    # Optimizers know a variable by this id.
    new._unique_id = old._unique_id
    return new


def new_store(dtype: str) -> tf.Variable:
    """Make a variable for a tensor of any shape.

    Unlike `tf.Variable`, it may be made at any time.
    """
    store = ResourceVariable(tf.zeros([0], dtype), trainable=False, shape=tf.TensorShape(None))
    return mark_as_scratch(store)


def new_handle(value: tf.Tensor) -> tf.Tensor:
    """Make a variable that lives as long as its handle does."""
    return ResourceVariable(value, trainable=False).handle


def initialized_by(initial_value: object) -> tuple[keras.Variable | None, Any]:
    """Return the weight and its initializer, if Keras passed this value to `tf.Variable`."""
    if getattr(initial_value, "__qualname__", "") != _KERAS_DRAW:
        return None, None
    names = inspect.getclosurevars(cast(Callable[[], tf.Tensor], initial_value)).nonlocals
    return names["self"], names["initializer"]


def converting_by(variable: keras.Variable, convert: Callable[..., tf.Tensor]) -> Scope:
    """Have `convert` make the tensors that are assigned. It is handed Keras's own way first."""
    usual = variable._convert_to_tensor
    return overridden(variable, _convert_to_tensor=functools.partial(convert, usual))


def fill_at_first_use(variable: tf.Variable, value: Callable[[], tf.Tensor]) -> None:
    """Assign that value when anything asks for the handle, unless it is to assign another."""
    if type(variable) is ResourceVariable:
        variable._pending_value, variable.__class__ = value, _Unfilled
    else:
        variable.assign(value())


class _Unfilled(ResourceVariable):
    @property
    def _handle(self) -> tf.Tensor:
        value = self._pending_value
        self._cancel()
        with tf.init_scope(), tf.device(self.device):
            self.assign(value(), read_value=False)
        return self._handle

    def assign(self, value: Any, *args: Any, **options: Any) -> Any:
        is_whole = tf.is_tensor(value) and (value.shape, value.dtype) == (self.shape, self.dtype)
        if is_whole and tf.executing_eagerly() and value is not self:
            _Unfilled._cancel(self)  # To make that value may have filled it already.
        return ResourceVariable.assign(self, value, *args, **options)

    def _cancel(self) -> None:
        self.__dict__.pop("_pending_value", None)
        self.__class__ = ResourceVariable


def is_seed(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def global_seed() -> keras.Variable:
    """Return the state behind unseeded `keras.random` calls. Creating it uses up no seed."""
    python_state = random.getstate()
    with tf.init_scope(), tf.device(None):
        state = global_seed_generator().state
    random.setstate(python_state)
    return state


def of_no_model(value: np.ndarray, name: str) -> keras.Variable:
    """Make a variable on the CPU that has its value at once, whatever scopes are open."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with tf.init_scope(), tf.device("CPU:0"), created_at_once():
            return keras.Variable(value, dtype=value.dtype.name, trainable=False, name=name)
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def note_access(variable: keras.Variable) -> None:
    """Tell an enclosing `tf.custom_gradient` that its function uses this variable."""
    if variable._value is not None and variable._value.trainable:
        pywrap_tfe.TFE_Py_VariableWatcherVariableAccessed(variable._value)


def created_at_once() -> Scope:
    """Give new variables their values at once, unseen by the `tf.function` that is being traced.

    A `tf.function` that sees a variable being made is traced twice.
    """

    def create(usual: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        if tf.is_symbolic_tensor(options.get("initial_value")):
            return usual(**options)
        with tf.init_scope():
            return default_variable_creator_v2(None, **options)

    return tf.variable_creator_scope(create)


def for_some_rows(variable: keras.Variable) -> tf.Variable:
    """Make storage for some of a variable's rows. An optimizer takes it for that variable."""
    whole, shape = variable._value, tuple(variable.shape[1:])
    with tf.init_scope(), tf.device(whole.device):
        few = ResourceVariable(tf.zeros([0, *shape], whole.dtype), False, shape=[None, *shape])
    few._unique_id = whole._unique_id
    return mark_as_scratch(few)


@contextlib.contextmanager
def stored_in(pairs: Iterable[tuple[keras.Variable, tf.Variable]]) -> Iterator[None]:
    """Give each variable that storage for a while."""
    with contextlib.ExitStack() as stack:
        for variable, store in pairs:
            stack.enter_context(overridden(variable, _value=store))
        yield
