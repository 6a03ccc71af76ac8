"""Draw a large weight's random values only if they are needed.

Keras and KerasHub load a model by building it with random weights, and reading the file over them.
For a while the host then holds a weight three times: the random values, the file's and their copy.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_variables

_LEAST_BYTES = 2**20
# With a number for a seed, these give the same values whenever they are called.
_SEEDED = "RandomNormal RandomUniform TruncatedNormal VarianceScaling".split()
_SEEDED += [f"{name}{kind}" for name in ("Glorot", "He", "Lecun") for kind in ("Normal", "Uniform")]


@contextlib.contextmanager
def initial_values() -> Iterator[None]:
    """Give a new weight its initial value at its first use, or else when this scope ends.

    A weight that is assigned before that never draws one. Either way it has the usual value.
    """
    made = []

    def create(usual: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        draw = _repeatable_draw(options.get("initial_value")) if tf.executing_eagerly() else None
        if draw is None:
            return usual(**options)
        made.append(usual(**{**options, "initial_value": _untouched(**draw.keywords)}))
        keras_variables.fill_at_first_use(made[-1], draw)
        return made[-1]

    try:
        with tf.variable_creator_scope(create):
            yield
    finally:  # A function that failed may have left layers with its caller.
        for variable in made:
            variable.handle  # noqa: B018


def _repeatable_draw(initial_value: object) -> "functools.partial[tf.Tensor] | None":
    variable, initializer = keras_variables.initialized_by(initial_value)
    is_stock = any(type(initializer) is getattr(keras.initializers, name) for name in _SEEDED)
    if variable is None or not is_stock or not isinstance(initializer.seed, int):
        return None
    shape, dtype = variable.shape, keras_variables.stored_dtype(variable)
    if (
        not tf.as_dtype(dtype).is_floating
        or math.prod(shape) * tf.as_dtype(dtype).size < _LEAST_BYTES
    ):
        return None
    return functools.partial(copy.copy(initializer), shape=shape, dtype=dtype)


def _untouched(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Return a tensor whose pages were never written, so that they take no memory."""
    raw = tf.raw_ops.Empty(shape=[*shape, tf.as_dtype(dtype).size], dtype=tf.uint8, init=False)
    return tf.bitcast(raw, dtype)
