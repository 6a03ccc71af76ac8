"""Batch statistics, as sums that can be added over slices."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from replicate import private


class MomentSums(NamedTuple):
    """In float64, where the variance survives taking the squared mean away again."""

    elements: Any
    first: Any
    second: Any


def moment_sums(inputs: Any, mask: Any, mean: Any, variance: Any, weight: Any) -> MomentSums:
    """A slice's sums. `weight` is 0 for a slice that only borrowed its row, else 1."""
    mean, variance = (tf.reshape(tf.cast(t, tf.float64), [-1]) for t in (mean, variance))
    positions = tf.size(inputs, tf.int64) // mean.shape[0]
    elements = tf.cast(positions, tf.float64) * weight
    if mask is not None:
        elements *= tf.reduce_mean(tf.cast(tf.cast(mask, tf.bool), tf.float64))
    return MomentSums(elements, elements * mean, elements * (variance + mean * mean))


def pool(sums: MomentSums, layer: Any) -> tuple[Any, Any]:
    """The whole batch's mean and variance, the spread between the slices included."""
    elements = tf.maximum(sums.elements, 1.0)
    mean = sums.first / elements
    variance = tf.nn.relu(sums.second / elements - mean * mean)
    dtype = _statistics_dtype(layer)
    return tf.cast(mean, dtype), tf.cast(variance, dtype)


def measure(layer: Any, inputs: Any, mask: Any, weight: Any) -> MomentSums:
    """A slice's sums, ahead of the layer's own call."""
    inputs = layer.dtype_policy.convert_input(inputs, layer.autocast, layer.input_dtype)
    inputs = tf.cast(inputs, _statistics_dtype(layer))
    return moment_sums(inputs, mask, *private.own_moments(layer, inputs, mask), weight)


def advance(layer: Any, sums: MomentSums) -> None:
    """Move the layer's statistics once, by Keras's own rule, towards the pooled ones."""
    mean, variance = pool(sums, layer)
    shape = [1] * layer.input_spec.ndim
    shape[layer.axis] = mean.shape[0]
    with private.with_moments(layer, lambda *_: (mean, variance)):
        keras.layers.BatchNormalization.call(layer, tf.zeros(shape, mean.dtype), training=True)


def _statistics_dtype(layer: Any) -> str:
    return "float64" if layer.compute_dtype == "float64" else "float32"
