"""Turn batch norm's statistics into sums, so that the slices pool them in one exchange.

The variance needs the mean, so as it is written the layer would wait twice in each direction.
"""

import enum

import keras
import tensorflow as tf

from replicate._compat import keras_calls

Moments = tuple[tf.Tensor, tf.Tensor]  # a mean and a variance, for each channel


class Statistics(enum.Enum):
    AS_WRITTEN = enum.auto()  # The mean needs an exchange, and then the variance another.
    POOLED = enum.auto()
    BY_SLICE = enum.auto()  # Only the moving statistics are pooled.


def cast_apart(inputs: tf.Tensor) -> tf.Tensor:
    """Repeat the layer's cast to float32, or its wider result would be kept over the exchange."""
    return tf.cast(inputs.op.inputs[0], inputs.dtype) if inputs.op.type == "Cast" else inputs


def moment_sums(inputs: tf.Tensor, mask: tf.Tensor | None, moments: Moments) -> tf.Tensor:
    """Return, for each channel, the sums of ones, of the elements and of their squares.

    They are in float64, where the variance survives taking the squared mean away again.
    """
    mean, variance = (tf.reshape(tf.cast(t, tf.float64), [-1]) for t in moments)
    # In a trace at the real size, `tf.size` would give the whole batch's as a constant.
    size = tf.raw_ops.Size(input=inputs, out_type=tf.int64)
    elements = tf.cast(size, tf.float64) / mean.shape[0]
    if mask is not None:
        elements *= tf.reduce_mean(tf.cast(tf.cast(mask, tf.bool), tf.float64))
    return elements * tf.stack([tf.ones_like(mean), mean, variance + mean * mean])


def moments_of(sums: tf.Tensor, dtype: tf.DType | str) -> Moments:
    count, total, squares = tf.unstack(sums)
    count = tf.stop_gradient(tf.maximum(count, 1.0))
    mean = total / count
    return tf.cast(mean, dtype), tf.cast(tf.nn.relu(squares / count - mean * mean), dtype)


def advance(layer: keras.layers.BatchNormalization, sums: tf.Tensor) -> None:
    """Move the layer's statistics once, by Keras's own rule, towards the whole batch's."""
    dtype = "float64" if layer.compute_dtype == "float64" else "float32"
    pooled = moments_of(tf.stop_gradient(sums), dtype)
    shape = [1] * layer.input_spec.ndim
    shape[layer.axis] = sums.shape[1]
    with keras_calls.with_moments(layer, lambda *_: pooled):
        keras.layers.BatchNormalization.call(layer, tf.zeros(shape, dtype), training=True)
