"""`verify` passes what is right, names what is wrong, and leaves no trace."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import replicate
from replicate.driver import batch_run
from replicate.feeding import prefetch, weight_cache
from tests.models import CASES
from tests.parts import SEQUENCES, X, Y, around, floats, ints, mlp, stack
from tests.rig import DEVICES, assert_close, needs_gpus, parallelize, seeded, slow


@pytest.mark.parametrize(
    "name", ["dict_io", "masked_loss", "own_steps", "regularized", "assigning_layer", "strings"]
)
def test_right_models_pass(name):
    case = CASES[name]
    report = replicate.verify(case.compile(parallelize(case.build, 3)), *case.batch())
    assert report.ok, report
    assert all(device in str(report) for device in DEVICES[:3])


def noisy():
    body = layers.GRU(4, stateful=True), layers.BatchNormalization(), layers.Dropout(0.5)
    return stack((5, 4), *body, layers.Dense(3), batch_size=10)


def test_intended_differences_pass_and_nothing_changes():
    def train(verifying):
        parallel = parallelize(seeded(noisy), 2)
        parallel.compile("adam", "mse", metrics=["mae"])
        for _ in range(2):
            if verifying:
                report = replicate.verify(parallel, SEQUENCES[:10], Y[:10])
                assert report.ok, report
            logs = parallel.train_on_batch(SEQUENCES[:10], Y[:10])
        return logs, parallel.variables, parallel.optimizer.variables, parallel.layers[0].states

    assert_close(train(False), train(True), 0)


def centred_unseen(x):
    centre = tf.numpy_function(lambda rows: rows.mean(0), [tf.stop_gradient(x)], x.dtype)
    return x - tf.reshape(centre, x.shape[1:])


class WrongWayBack(layers.Layer):
    per_example = True  # which is untrue

    def call(self, x):
        return tf.custom_gradient(lambda x: (x + 0, centred_unseen))(x)


def test_first_layer_that_differs_is_named():
    centre = layers.Lambda(centred_unseen, (6,), name="centre")
    centre.per_example = True  # which is untrue
    report = replicate.verify(parallelize(around(centre, layers.Dense(4))), X)
    assert not report.ok and "First layer that differs: 'centre'" in str(report)


def test_difference_in_gradients_alone_is_found():
    parallel = parallelize(lambda: around(WrongWayBack()))
    parallel.compile("sgd", "mse")
    report = replicate.verify(parallel, X, Y)
    assert not report.ok and "(gradients)" in str(report)


def test_data_as_users_give_it():
    parallel = parallelize(mlp, 2)
    parallel.compile("sgd", "mse")
    assert replicate.verify(parallel, pd.DataFrame(X.astype("float64")), Y.tolist()).ok
    with pytest.raises(TypeError, match="one batch"):
        replicate.verify(parallel, tf.data.Dataset.from_tensors(X))
    with pytest.raises(TypeError, match="not its template"):
        replicate.verify(keras.Sequential(), np.ones(1))


def convolutional():
    body = []
    for stride in 2, 1, 2, 1:
        body += [layers.Conv2D(8, 3, stride, "same"), layers.BatchNormalization(), layers.ReLU()]
    pooled = layers.GlobalAveragePooling2D()
    return stack((12, 12, 1), *body, pooled, layers.Dense(5, "softmax", dtype="float32"))


@pytest.mark.parametrize("policy", ["mixed_float16", slow("mixed_bfloat16"), slow("float32")])
def test_rounding_is_no_mismatch(policy):
    keras.config.set_dtype_policy(policy)
    parallel = parallelize(seeded(convolutional), 2)
    parallel.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
    report = replicate.verify(parallel, floats(12, 12, 1), ints(5))
    assert report.ok, report


def test_a_real_difference_shows_through_float16():
    keras.config.set_dtype_policy("mixed_float16")
    parallel = parallelize(around(layers.Lambda(centred_unseen, (6,), name="centre")))
    parallel.template.per_example = True  # which is untrue
    parallel.compile("adam", "mse", jit_compile=False)
    assert "First layer that differs: 'centre'" in str(replicate.verify(parallel, X, Y))


def test_nan_never_passes():
    parallel = parallelize(around(layers.Lambda(keras.ops.sqrt, name="root")), 2)
    report = replicate.verify(parallel, X)
    assert not report.ok and "one device itself gives NaN, in the layer outputs of 'root'" in str(
        report
    )


def stale_cache(monkeypatch):
    refresh = weight_cache._CachedCopies.refresh
    monkeypatch.setattr(weight_cache._CachedCopies, "release", lambda self: None)
    monkeypatch.setattr(weight_cache._CachedCopies, "refresh", lambda s: s._seen[0] or refresh(s))


def batch_sent_ahead_wrongly(monkeypatch):
    stepping, first = prefetch.Prefetcher.stepping, {}

    def on_the_first(prefetcher, batch):
        return stepping(prefetcher, first.setdefault(id(prefetcher), batch))

    monkeypatch.setattr(prefetch.Prefetcher, "stepping", on_the_first)


def update_twice_as_large(monkeypatch):
    train = batch_run.BatchRun.train
    monkeypatch.setattr(batch_run.BatchRun, "train", lambda s, w, seed, u: train(s, w, 2 * seed, u))


@needs_gpus
@pytest.mark.parametrize("fault", [stale_cache, batch_sent_ahead_wrongly, update_twice_as_large])
def test_a_fault_in_a_shortcut_is_found(fault, monkeypatch):
    parallel = parallelize(stack((512,), layers.Dense(6, "tanh"), layers.Dense(3)), 2)
    parallel.compile("sgd", "mse", jit_compile=False)
    fault(monkeypatch)
    assert "DO NOT match" in str(replicate.verify(parallel, floats(512), Y))


class Adversaries(keras.Model):
    """It has no `call`, two optimizers, and a step that is a function already."""

    def __init__(self):
        super().__init__()
        self.maker, self.judge = stack((8,), layers.Dropout(0.5), layers.Dense(8)), mlp()
        self.other = keras.optimizers.Adam(0.01, epsilon=1e-3)

    @tf.function
    def train_step(self, x):
        for part, optimizer, sign in (self.judge, self.optimizer, 1), (self.maker, self.other, -1):
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(self.judge(self.maker(x, training=True)) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"last": loss}


def test_a_model_with_no_call_is_verified_and_estimated_and_then_trains_as_before():
    def train(verifying):
        parallel = parallelize(seeded(Adversaries), 2)
        parallel.compile("sgd", jit_compile=False)
        if verifying:
            assert replicate.estimate_memory(parallel, X)[DEVICES[1]] > 0
            assert (report := replicate.verify(parallel, X)).ok, report
        return parallel.train_on_batch(X), parallel.get_weights()

    assert_close(train(False), train(True), 0)


class Counting(keras.Sequential):
    """It changes Python's state, and a variable that Keras does not know."""

    calls = 0

    def predict_step(self, batch):
        return self(batch) / batch.shape[-1]

    def train_step(self, data):
        self.calls += 1
        return super().train_step((data[0] * self.steps.assign_add(1.0) * self.calls, data[1]))


@pytest.mark.parametrize("settings", [{"steps_per_execution": 50}, slow({"run_eagerly": True})])
def test_it_leaves_no_mark_on_any_kind_of_state(settings):
    model = Counting([keras.Input((8,)), layers.Dense(3)])
    model.steps = tf.Variable(0.0, trainable=False)
    parallel = parallelize(model, 2)
    parallel.compile("adam", "mse", **settings)
    assert (report := replicate.verify(parallel, X, Y)).ok, report
    assert (model.steps, model.calls, model.optimizer.built) == (0, 0, False)
    assert all(getattr(model, name) == value for name, value in settings.items())
