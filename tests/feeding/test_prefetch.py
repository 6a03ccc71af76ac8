"""The next batch travels during a step, and nobody else can tell."""

import queue

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from replicate.feeding.prefetch import Prefetched
from tests import fakegpu
from tests.parameters.test_weights import OwnStep
from tests.parts import stack
from tests.rig import (
    DEVICES,
    assert_close,
    needs_emulation,
    needs_gpus,
    pair,
    parallelize,
    reference,
    seeded,
    slow,
)

pytestmark = needs_gpus
WIDTH, ROWS = 1024, 8  # a batch that is worth sending ahead
X = np.random.default_rng(0).normal(size=(5 * ROWS + 3, WIDTH)).astype("float32")
Y = X[:, :1]


def small():
    return stack((WIDTH,), layers.Dense(2, "tanh"), layers.Dense(1))


def own_step():
    return OwnStep([keras.Input((WIDTH,)), *small().layers])


def compiled(model):
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    return model


def batch(i):
    rows = slice(i % 5 * ROWS, (i % 5 + 1) * ROWS)
    return X[rows], Y[rows]


@pytest.fixture
def late(monkeypatch):
    """The first entries of the inputs that were sent only when their own step began."""
    seen, send = [], Prefetched._send
    monkeypatch.setattr("replicate.feeding.lookahead._PATIENCE", 1)
    monkeypatch.setattr(Prefetched, "_send", lambda own, x: (seen.append(x[0, 0]), send(own, x)))
    return seen


@pytest.mark.parametrize(
    "build, options", [(small, {}), (own_step, {}), slow(small, {"weights_device": DEVICES[0]})]
)
def test_of_the_full_batches_only_an_epochs_first_is_sent_late(build, options, late):
    def results(model):
        history = compiled(model).fit(X, Y, ROWS, 2, 0, shuffle=False).history
        return history, model.evaluate(X, Y, ROWS, 0), model.predict(X, ROWS, 0)

    assert_close(*map(results, pair(build, 3, **options)))
    assert [first for first in late if first != X[5 * ROWS, 0]] == [X[0, 0]] * 4


@needs_emulation
@pytest.mark.parametrize("options", [{}, {"weights_device": DEVICES[0]}])
def test_each_row_goes_straight_to_its_gpu_once_from_pinned_memory(options):
    parallel = compiled(parallelize(small, 2, **options))
    x = X[: 5 * ROWS]
    parallel.predict(x, ROWS, 0)
    copies = fakegpu.watch(lambda: parallel.predict(x, ROWS, 0))[0]
    shares = [copies[f"host>{device}"] / x.nbytes for device in DEVICES[:2]]
    assert shares == pytest.approx([0.5, 0.5], abs=0.01)
    assert copies.get("unpinned", 0) < 0.01 * X.nbytes


def test_an_epoch_does_not_look_into_the_next(late):
    def weights(model):
        data = (batch(i) for i in range(100))
        compiled(model).fit(data, epochs=2, steps_per_epoch=3, verbose=0, shuffle=False)
        return model.get_weights()

    assert_close(*map(weights, pair(small, 2)))
    assert late == [X[0, 0], X[3 * ROWS, 0]]


def test_a_batch_that_was_sent_in_vain_is_not_used_later():
    def weights(model):
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda i, logs: setattr(model, "stop_training", i == 1)
        )
        compiled(model).fit(X, Y, ROWS, shuffle=False, verbose=0, callbacks=[stop])
        model.train_on_batch(*batch(4))
        return model.get_weights()

    assert_close(*map(weights, pair(small, 2)))


def test_steps_per_execution_may_be_changed_without_compiling_again():
    parallel = compiled(parallelize(seeded(small), 2))
    for steps in 1, 2, 1:
        parallel.steps_per_execution = steps
        parallel.fit(X, Y, ROWS, shuffle=False, verbose=0)
    plain = compiled(reference(small))
    plain.fit(X, Y, ROWS, epochs=3, shuffle=False, verbose=0)
    assert_close(plain.get_weights(), parallel.get_weights())


def test_a_callback_may_run_the_same_step_on_another_batch():
    def outputs(model):
        others = []
        visit = keras.callbacks.LambdaCallback(
            on_predict_batch_end=lambda i, logs: others.append(model.predict_on_batch(-X[:ROWS]))
        )
        return model.predict(X, ROWS, 0, callbacks=[visit]), others

    assert_close(*map(outputs, pair(small, 2)))


def test_a_dataset_that_reads_a_callbacks_variable_is_not_read_early():
    def weights(model):
        with tf.device("CPU:0"):
            scale = tf.Variable(1.0)
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(ROWS)
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        data = data.map(lambda x, y: (x * scale, y)).with_options(options)
        shrink = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda i, logs: scale.assign(scale / 2)
        )
        compiled(model).train_on_batch(*batch(0))
        model.fit(data, shuffle=False, verbose=0, callbacks=[shrink])
        return model.get_weights()

    assert_close(*map(weights, pair(small, 2)))


def test_a_generator_may_wait_for_the_end_of_a_step():
    permits = queue.Queue()

    def batches():
        for i in range(5):
            if i > 2:
                permits.get(timeout=60)
            yield batch(i)

    allow = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda i, logs: i > 1 and permits.put(i)
    )
    parallel = compiled(parallelize(small, 2))
    parallel.fit(batches(), shuffle=False, verbose=0, callbacks=[allow])
    assert int(parallel.optimizer.iterations) == 5


def test_an_error_in_the_data_comes_after_the_steps_before_it():
    def batches():
        yield from map(batch, range(4))
        raise OSError("The disk is gone.")

    parallel = compiled(parallelize(small, 2))
    with pytest.raises(tf.errors.OpError, match="The disk is gone"):
        parallel.fit(batches(), shuffle=False, verbose=0)
    assert int(parallel.optimizer.iterations) == 4
