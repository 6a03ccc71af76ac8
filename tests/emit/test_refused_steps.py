"""A step that one of its own checks refuses changes no weight, slot or row of a table."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from replicate.lowering import compiler
from tests.parts import X, Y, ints, stack
from tests.rig import assert_close, needs_gpus, parallelize, slow

BAD = np.concatenate([Y[1:], np.full((1, 3), np.nan, "f")])


def assert_refuses(model, x, y, times):
    state = model.weights + model.optimizer.variables
    before = [variable.numpy() for variable in state]
    for _ in range(times):  # The update would race the check.
        with pytest.raises(tf.errors.OpError):
            model.train_on_batch(x, y)
    assert_close(before, state, 0)


def numerics(y, predicted):
    return tf.debugging.check_numerics(tf.reduce_mean(tf.square(y - predicted)), "loss")


def assertion(y, predicted):
    tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(y)), ["targets"])
    return tf.reduce_mean(tf.square(y - predicted), -1)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = numerics(data[1], self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


def deep(kind=keras.Sequential):
    return kind([keras.Input((8,)), *(layers.Dense(32, "tanh") for _ in range(5)), layers.Dense(3)])


@pytest.mark.parametrize(
    ("kind", "loss", "options", "jit_compile"),
    [
        (keras.Sequential, numerics, {}, False),
        (keras.Sequential, assertion, {"micro_batches": 2}, False),
        (OwnStep, None, {}, False),
        slow(keras.Sequential, numerics, {"stages": 2}, "auto"),
        pytest.param(
            keras.Sequential, numerics, {"weights_device": "spread"}, "auto", marks=needs_gpus
        ),
    ],
)
def test_a_check_in_the_loss(kind, loss, options, jit_compile):
    model = parallelize(deep(kind), **options)
    model.compile("adam", loss, jit_compile=jit_compile)
    model.train_on_batch(X, Y)
    assert_refuses(model, X, BAD, 20)
    assert np.isfinite(model.train_on_batch(X, Y))


def test_a_check_in_the_first_layers_gradient_holds_back_the_last_layers_update():
    def checked(x):
        return tf.custom_gradient(
            lambda x: (x + 0, lambda dy: tf.debugging.check_numerics(dy, ""))
        )(x)

    model = parallelize(stack((8,), layers.Dense(8), layers.Lambda(checked, (8,)), deep()))
    model.compile("adam", "mse", jit_compile=False)
    model.train_on_batch(X, Y)
    assert_refuses(model, X, BAD, 10)


def test_an_id_that_is_out_of_range_leaves_every_table_alone():
    inputs = [keras.Input((4,), dtype="int32") for _ in range(2)]
    rows = layers.Add()([layers.Embedding(2000, 8)(ids) for ids in inputs])
    model = parallelize(keras.Model(inputs, layers.Dense(3)(layers.Flatten()(rows))))
    model.compile("adam", "mse", jit_compile=False)
    ids = ints(2000, 4)
    model.train_on_batch([ids, ids], Y)
    assert_refuses(model, [ids, ids + 2000], Y, 5)


def test_an_empty_batch_changes_no_weight():
    model = parallelize(stack((8,), layers.Dense(3)))
    model.compile("sgd", "mse", jit_compile=False)
    before = model.get_weights()
    model.train_on_batch(X[:0], Y[:0])
    assert_close(before, model.get_weights(), 0)


@pytest.mark.parametrize("most_inlined", [0, 1000])
def test_the_error_names_its_cause_though_copies_are_cancelled(most_inlined, monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_INLINED", most_inlined)
    check = keras.layers.Lambda(lambda x: tf.debugging.check_numerics(x, "the true cause"), (64,))
    dense = [keras.layers.Dense(64) for _ in range(5)]
    model = keras.Sequential([keras.Input((64,)), dense[0], check, *dense[1:]])
    parallel = parallelize(model, 2, weights_device="spread")
    parallel.compile("sgd", "mse", jit_compile=False)
    x = np.ones((8, 64), "float32")
    for _ in range(5):
        with pytest.raises(tf.errors.InvalidArgumentError, match="the true cause"):
            parallel.train_on_batch(np.concatenate([x[1:], x[:1] * np.nan]), x)
    assert np.isfinite(parallel.train_on_batch(x, x))
