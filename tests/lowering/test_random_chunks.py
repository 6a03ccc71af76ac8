"""Seeded random work on a wide tensor, which may or may not keep the positions apart."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.parts import floats
from tests.rig import assert_close, needs_gpus, pair

WIDTH = 96


def lengths(x):
    return tf.unstack(tf.shape(x))


def in_two_heads(x, given):
    rows, length, _ = lengths(x)
    heads = tf.nn.softmax(tf.transpose(tf.reshape(x, [rows, length, 2, WIDTH // 2]), [0, 2, 1, 3]))
    return tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [rows, -1, WIDTH])


def flattened(x, given):
    return tf.reshape(tf.nn.log_softmax(tf.reshape(x, [-1, WIDTH])), tf.shape(x))


def time_first(x, given):
    merged = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, WIDTH])
    return tf.transpose(tf.reshape(tf.sin(merged), [lengths(x)[1], -1, WIDTH]), [1, 0, 2])


def by_position(x, given):
    return x * tf.cos(tf.cast(tf.range(lengths(x)[1]), x.dtype))[:, None]


# Each takes the wide tensor and the model's input, and keeps the wide one's shape.
APART = [
    in_two_heads,
    flattened,
    by_position,
    lambda x, given: x - tf.reduce_max(x, -1, keepdims=True),
    lambda x, given: x / tf.sqrt(1 + tf.reduce_mean(x * x, -1))[..., None],
    lambda x, given: x * given[..., :1],
    lambda x, given: x + given[:, :1, :1],
    lambda x, given: x + tf.tile(given, [1, 1, WIDTH // 4]),
    lambda x, given: x + tf.broadcast_to(given[..., 1:2], tf.shape(x)),
    lambda x, given: tf.where(given[..., :1] > 0, x, tf.zeros_like(x)),
    lambda x, given: x + tf.one_hot(tf.argmax(given, -1), WIDTH),
    lambda x, given: x * tf.fill(tf.shape(x), 0.5),
    lambda x, given: tf.concat(tf.split(x, 2, -1)[::-1], -1),
    lambda x, given: tf.pad(x[..., 1:], [[0, 0], [0, 0], [0, 1]]),
    lambda x, given: tf.slice(x, [0, 0, 0], [-1, lengths(x)[1], WIDTH]),
    lambda x, given: tf.stack([x, -x], 1)[:, 1],
    lambda x, given: tf.cumsum(x, -1) / WIDTH,
    lambda x, given: x / tf.cast(tf.size(x), x.dtype) * 99 + x,
    lambda x, given: x * tf.cast(lengths(x)[1], x.dtype) / 30,
    lambda x, given: x + tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    lambda x, given: x + tf.random.stateless_normal(tf.shape(x), [1, 2]),
    lambda x, given: x * tf.linalg.band_part(tf.ones_like(x), 9, 20),
    lambda x, given: x + tf.cast(tf.cumsum(tf.fill(tf.shape(x), 2), 1, True), x.dtype) / 64,
    lambda x, given: tf.stop_gradient(x) + tf.tanh(x),
]
# These mix the positions or the rows, or hide the positions behind the rows.
STEPS = [
    *APART,
    time_first,
    lambda x, given: x + tf.reverse(x, [1]),
    lambda x, given: x + tf.roll(x, 1, 1),
    lambda x, given: x + x[:, :1],
    lambda x, given: x - tf.reduce_mean(x, 1, keepdims=True) / 2,
    lambda x, given: x - tf.reduce_mean(x) / 2,
    lambda x, given: x * tf.reverse(tf.reduce_mean(x, -1, keepdims=True), [1]),
    lambda x, given: tf.reshape(
        tf.nn.softmax(tf.reshape(x, [lengths(x)[0], WIDTH, -1])), tf.shape(x)
    ),
]
ENDS = [
    lambda x: tf.reduce_max(x, 1),  # Only this one needs all the positions at once.
    lambda x: tf.reduce_mean(x * x, -1),
    lambda x: tf.reduce_mean(x * x, [1, 2]),
    lambda x: tf.reduce_sum(tf.sin(x), 1) / 30,
    lambda x: tf.reduce_logsumexp(x, -1),
    lambda x: x[..., :3],
    lambda x: tf.reduce_mean(x * x)[None] + tf.reduce_mean(x, [1, 2]),
    lambda x: tf.math.top_k(x, 2).values,
    lambda x: tf.einsum("btv,btv->bt", x, tf.cos(x)) / WIDTH,
]


class Widening(keras.layers.Layer):
    def __init__(self, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        self.steps = random.choice(len(STEPS), random.integers(1, 4)).tolist()
        self.end, self.product = int(random.integers(len(ENDS))), int(random.integers(3))
        self.kernel = self.add_weight((4, WIDTH))

    def call(self, given):
        if self.product == 0:
            x = tf.tensordot(given, self.kernel, 1)
        else:
            x = (
                given @ self.kernel
                if self.product == 1
                else tf.einsum("btf,fv->btv", given, self.kernel)
            )
        for step in self.steps:
            x = tf.ensure_shape(STEPS[step](x, given), x.shape)
        return ENDS[self.end](x)


@needs_gpus
@pytest.mark.parametrize("seed", range(int(os.environ.get("TRIALS", 12))))
def test_the_result_is_one_devices(seed, chunked):
    length, is_open = [31, 32, 45][seed % 3], seed % 2
    x = tf.constant(floats(length, 4, rows=5))

    def build():
        given = keras.Input((None if is_open else length, 4))
        return keras.Model(given, 2 * Widening(seed)(given))

    def results(model):
        @tf.function(input_signature=[tf.TensorSpec((None, *model.input_shape[1:]))])
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                outputs = model(x, training=True)
                loss = tf.reduce_mean(tf.sin(outputs))
            return outputs, tape.gradient(loss, [x, *model.trainable_weights])

        return step(x)

    plain, parallel = pair(build, 2, recompute=True, batch_size=5)
    assert_close(results(plain), results(parallel), 1e-4)
    layer = plain.layers[1]
    assert chunked or not layer.end or max(layer.steps) >= len(APART)
