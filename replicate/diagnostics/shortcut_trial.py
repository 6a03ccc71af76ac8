"""Run a program that takes every shortcut, and compare it with plain Keras on the CPU."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from replicate.diagnostics import small_model

_WIDTH, _ROWS, _WORDS, _LENGTH = 512, 128, 1024, 64  # A batch is large enough to be prefetched.
_MEMORY = 2**23  # As on a GPU with so many bytes, a layer is cut into blocks, and a sequence too.


class _Halved(layers.Layer):
    """Code of a user's own is traced more than once."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x / 2


def _model() -> keras.Model:
    keras.utils.set_random_seed(0)
    x, words = keras.Input((_WIDTH,)), keras.Input((_LENGTH,), dtype="int32")
    frozen = layers.Dense(_WIDTH, "tanh", trainable=False)(x)
    wide = layers.Dense(8, "tanh")(_Halved()(layers.Dense(2 * _WIDTH + 64, "tanh")(frozen)))
    widened = layers.Dense(_WORDS, "tanh")(layers.Embedding(_WORDS, 4)(words))
    looked_up = layers.GlobalAveragePooling1D()(layers.Dense(8)(widened))
    return keras.Model([x, words], layers.Dense(1)(layers.BatchNormalization()(wide + looked_up)))


def _program(model: keras.Model, jit_compile: bool | str) -> small_model.Results:
    rng, rows = np.random.default_rng(0), 2 * _ROWS + 5  # The last batch is short.
    x = rng.standard_normal((rows, _WIDTH), "f"), rng.integers(0, _WORDS, (rows, _LENGTH), "int32")
    y, few = rng.random((rows, 1), "f"), [part[:16] for part in x]
    weights = functools.partial(small_model.weights_of, model)
    start = weights()
    yield "Initial weights", start
    model.compile(keras.optimizers.RMSprop(0.01, epsilon=0.01), "mse", jit_compile=jit_compile)
    model.fit(x, y, _ROWS, shuffle=False, verbose=0)
    yield "`fit`", weights() - start
    yield "`predict`", model.predict(x, _ROWS, verbose=0)
    optimizer, start = keras.optimizers.SGD(0.01, momentum=0.9), weights()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(few)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    yield "A loop of your own", weights() - start


def compare(gpus: list[str]) -> bool:
    what = "A program that takes every shortcut"
    return small_model.matches(what, _program, _model, gpus, _MEMORY)
