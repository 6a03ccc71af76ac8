"""Find the device that owns a variable, or move the variable to another."""

import functools
import math
from collections.abc import Iterable

import keras
import tensorflow as tf

from replicate._compat import keras_variables, tf_tapes, tf_variables
from replicate.util import changes, devices


def of(variable: keras.Variable | tf.Variable) -> str:
    stored = variable if isinstance(variable, tf.Variable) else keras_variables.storage(variable)
    return devices.short_name(stored.device)


def bytes_of(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * tf.as_dtype(variable.dtype).size


def move_variables(places: Iterable[tuple[keras.Variable, str]]) -> None:
    """Move each variable to its device. Whatever refers to it follows."""
    for variable, device in places:
        store = keras_variables.storage(variable)
        if store is not None and of(store) != device:
            changes.keep(variable, "device", functools.partial(_move, device))


def _move(device: str, variable: keras.Variable) -> changes.Undo:
    store = keras_variables.storage(variable)
    undo = functools.partial(_move, of(store))
    # XLA quotes this name, if a function that it compiles reaches for the variable.
    label = (
        f"{variable.path} (which replicate has moved to {device}; if this model or function "
        "was compiled before that, compile it again with jit_compile=False)"
    )
    with tf.init_scope(), tf.device(device), tf_tapes.stop_recording():
        if store.is_initialized():  # One that was made in this trace has no value yet.
            tf_variables.move(store, label, empties=not keras_variables.is_seed(variable))
    return undo
