"""A layer that waits like an accelerator, so that a few cores can show many devices overlap."""

import collections
import threading
import time
from typing import Any, ClassVar

import keras
import tensorflow as tf


class Busy(keras.layers.Layer):
    """An identity that takes time for each row, twice as much backward, and no CPU."""

    per_example = True
    peak: ClassVar[collections.Counter] = collections.Counter()  # most passes ever at once
    _inside: ClassVar[collections.Counter] = collections.Counter()
    _lock = threading.Lock()

    def __init__(self, seconds_per_row: float = 0.002, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seconds_per_row = seconds_per_row
        self.supports_jit = False

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, x: Any) -> Any:
        @tf.custom_gradient
        def identity(x: Any) -> Any:
            return self._wait(x, "forward", 1), lambda dy: self._wait(dy, "backward", 2)

        return identity(x)

    def _wait(self, x: Any, phase: str, cost: int) -> Any:
        def sleep(value: Any) -> Any:
            with Busy._lock:
                Busy._inside[phase] += 1
                Busy.peak[phase] = max(Busy.peak[phase], Busy._inside[phase])
            time.sleep(len(value) * cost * self.seconds_per_row)
            with Busy._lock:
                Busy._inside[phase] -= 1
            return value

        y = tf.numpy_function(sleep, [x], x.dtype, stateful=False)
        y.set_shape(x.shape)
        return y
