"""Find the device that owns a variable, or move the variable to another."""

import gc
import math
from collections.abc import Iterable
from typing import TypeVar

import keras
import tensorflow as tf

from replicate._compat import keras_training, keras_variables, tf_functions
from replicate.parameters.xla_support import is_barred
from replicate.util import devices

T = TypeVar("T")


def of(variable: keras.Variable | tf.Variable) -> str:
    stored = variable if isinstance(variable, tf.Variable) else keras_variables.storage(variable)
    return devices.short_name(stored.device)


def bytes_of(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * tf.as_dtype(variable.dtype).size


def move_variables(places: Iterable[tuple[keras.Variable, str]]) -> None:
    """Move each variable to its device. It keeps its identity and its value."""
    moves = []
    try:
        for variable, device in places:
            old = keras_variables.storage(variable)
            if old is not None and of(old) != device:
                with tf.init_scope(), tf.device(device):
                    if not old.is_initialized():  # it was made in this trace, and has no value yet
                        continue
                    keras_variables.move(variable)
                moves.append((old, keras_variables.storage(variable)))
    finally:  # A device may run out of memory halfway.
        if moves:
            _redirect(moves)


def _redirect(moves: list[tuple[tf.Variable, tf.Variable]]) -> None:
    """Point every live function and model at the moved variables.

    A function traced before a move would go on answering from the old storage.
    """
    users = alive((tf.types.experimental.ConcreteFunction, keras.Model))
    new = {id(old.handle): moved for old, moved in moves}
    for user in users:
        if not isinstance(user, keras.Model):
            tf_functions.recapture(user, new)
        elif keras_training.has_chosen_xla(user) and is_barred(user):
            user.jit_compile = False
            user.train_function = user.test_function = user.predict_function = None


def alive(classes: tuple[type[T], ...]) -> list[T]:
    """Return the live objects of these classes.

    Neither Keras nor TensorFlow records who uses a variable, so ask the garbage collector.
    """
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if any(k in kind.__mro__ for k in classes)}
    return [found for found in objects if type(found) in wanted]
