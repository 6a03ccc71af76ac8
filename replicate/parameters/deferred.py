"""Let a model be loaded without spare copies of its large weights.

Keras and KerasHub load a model by building it with random weights, and reading the file over them.
The host would hold the random values, the file's, and two copies that TensorFlow makes of those.
So random values are drawn only if they are needed, and arrays are converted a few rows at a time.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.util import shortcuts

_LEAST_BYTES = 2**20
_ELEMENTS_AT_ONCE = 2**17
# With a number for a seed, these give the same values whenever they are called.
_SEEDED = "RandomNormal RandomUniform TruncatedNormal VarianceScaling".split()
_SEEDED += [f"{name}{kind}" for name in ("Glorot", "He", "Lecun") for kind in ("Normal", "Uniform")]


@contextlib.contextmanager
def initial_values() -> Iterator[None]:
    """Give a new weight its initial value at its first use, or else when this scope ends.

    A weight that is assigned before that never draws one. Either way it has the usual value.
    """
    made, stack = [], contextlib.ExitStack()
    is_lazy = shortcuts.Shortcut.LAZY_INIT not in shortcuts.disabled()

    def create(usual: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        weight, initializer = keras_variables.initialized_by(options.get("initial_value"))
        if weight is None or not (is_lazy and tf.executing_eagerly() and _is_large(weight)):
            return usual(**options)
        stack.enter_context(keras_variables.converting_by(weight, _in_pieces))
        if (draw := _repeatable_draw(weight, initializer)) is None:
            return usual(**options)
        made.append(usual(**{**options, "initial_value": _untouched(**draw.keywords)}))
        keras_variables.fill_at_first_use(made[-1], draw)
        return made[-1]

    try:
        with stack, tf.variable_creator_scope(create):
            yield
    finally:  # A function that failed may have left layers with its caller.
        for variable in made:
            variable.handle  # noqa: B018


def _is_large(weight: keras.Variable) -> bool:
    dtype = tf.as_dtype(keras_variables.stored_dtype(weight))
    return dtype.is_floating and math.prod(weight.shape) * dtype.size >= _LEAST_BYTES


def _repeatable_draw(
    weight: keras.Variable, initializer: Any
) -> "functools.partial[tf.Tensor] | None":
    is_stock = any(type(initializer) is getattr(keras.initializers, name) for name in _SEEDED)
    if not is_stock or not isinstance(initializer.seed, int):
        return None
    dtype = keras_variables.stored_dtype(weight)
    return functools.partial(copy.copy(initializer), shape=weight.shape, dtype=dtype)


def _in_pieces(convert: Callable[..., tf.Tensor], value: Any, dtype: str | None = None) -> Any:
    """Convert a large array as `convert` would, but a few rows at a time."""
    is_array = type(value) in (np.ndarray, h5py.Dataset)
    if not (is_array and dtype and value.size > _ELEMENTS_AT_ONCE and tf.executing_eagerly()):
        return convert(value, dtype=dtype)
    step = max(1, _ELEMENTS_AT_ONCE * len(value) // value.size)
    with tf.device("CPU:0"):
        whole = _untouched(value.shape, dtype)
        for first in range(0, len(value), step):
            rows = convert(value[first : first + step], dtype=dtype)
            whole = tf.raw_ops.InplaceUpdate(x=whole, i=tf.range(first, first + len(rows)), v=rows)
    return whole


def _untouched(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Return a tensor whose pages were never written, so that they take no memory."""
    raw = tf.raw_ops.Empty(shape=[*shape, tf.as_dtype(dtype).size], dtype=tf.uint8, init=False)
    return tf.bitcast(raw, dtype)
