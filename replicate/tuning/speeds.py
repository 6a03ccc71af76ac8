"""Measure how quick the devices are beside each other, and tell a real difference from noise."""

import collections
import math
import time
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs, tf_devices, tf_tapes
from replicate.emit.process_group import ProcessGroup

_LONG_ENOUGH = 0.02  # seconds, for a run to outweigh its launch
_TOO_LONG = 0.2  # for the slowest device, if that is far slower
_LEAST_SIDE, _MOST_SIDE, _MOST_PRODUCTS = 64, 4096, 64
_OF_MEMORY = 1 / 32  # for one matrix
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 20
_ALIKE = 1.1  # A smaller difference is not worth the further programs that XLA would compile.


def measure(template: keras.Model, devices: Sequence[str], group: ProcessGroup) -> list[float]:
    """Return the speed of every process's devices, at matrix products in the model's type."""
    dtype = _compute_dtype(template)
    memory = min(tf_devices.memory_limits().get(device, math.inf) for device in devices)
    largest = min(group.everyones([math.sqrt(memory * _OF_MEMORY / dtype.size), _MOST_SIDE]))
    side, count = _LEAST_SIDE, 1

    def seconds(turn: int = 0) -> list[float]:
        order = np.roll(devices, turn).tolist()  # No device always follows the same one.
        found = {device: _seconds(device, dtype, side, count) for device in order}
        return group.everyones([found[device] for device in devices])

    while count < _MOST_PRODUCTS:
        best = np.minimum(seconds(), seconds())
        if best.min() >= _LONG_ENOUGH or best.max() >= _TOO_LONG:
            break
        side, count = (2 * side, count) if 2 * side <= largest else (side, 2 * count)
    return of_times(seconds)


def of_times(seconds: Callable[[int], list[float]]) -> list[float]:
    """Time the devices in rounds, and return their speeds. Those that may be equal get the same.

    A device is slower only if its best time is well above three quarters of another's. Whatever the
    noise, as long as it favours none, equal devices do that less than once in a million.
    """
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS:
        rounds.append(seconds(len(rounds)))
        best = np.min(rounds, 0)
        if len(rounds) >= _FEWEST_ROUNDS and best.max() <= _ALIKE * best.min():
            return [1.0] * len(best)
    usual = np.quantile(rounds, 0.75, 0)
    leader, times = int(best.argmin()), best.copy()
    for device in best.argsort():
        leader = device if best[device] > _ALIKE * usual[leader] else leader
        times[device] = best[leader]
    return np.round(times.max() / times, 2).tolist()


def _compute_dtype(template: keras.Model) -> tf.DType:
    layers = keras_graphs.layers_in(template)
    counts = collections.Counter(tf.as_dtype(layer.compute_dtype) for layer in layers)
    return next((dtype for dtype, _ in counts.most_common() if dtype.is_floating), tf.float32)


def _seconds(device: str, dtype: tf.DType, side: int, count: int) -> float:
    with tf.device(device), tf_tapes.stop_recording():
        matrix = tf.fill((side, side), tf.constant(1 / side, dtype))
        matrix[0, 0].numpy()  # To read a number waits for this device, and for no other.
        start = time.perf_counter()
        for _ in range(count):
            product = tf.matmul(matrix, matrix)
        product[0, 0].numpy()
        return time.perf_counter() - start
