"""What a step costs, counted and never timed: bytes moved, and traces made."""

import keras
import numpy as np
import pytest

from benchmarks.profile import profile
from benchmarks.suites.traffic import least_bytes
from benchmarks.workloads import Workload, classifier
from tests.rig import HOST, parallelize

layers = keras.layers


def custom_loss(y, outputs):
    return keras.losses.sparse_categorical_crossentropy(y, outputs)


def dense(frozen=False):
    return classifier((64,), layers.Dense(256, "relu", trainable=not frozen), layers.Dense(64))


def words():
    return classifier((32,), layers.Embedding(5000, 8), classes=500, dtype="int32")


def recurrent():
    body = layers.Embedding(5000, 8, mask_zero=True), layers.Bidirectional(layers.GRU(64))
    return classifier((8,), *body, dtype="int32")


def given_state():
    steps, state = keras.Input((8, 4)), keras.Input((64,))
    last = layers.SimpleRNN(64)(steps, initial_state=state)
    return keras.Model((steps, state), layers.Dense(5, "softmax")(last))


def profiled(build, loss="sparse_categorical_crossentropy", jit_compile=False, **options):
    parallel = parallelize(build, **options)
    parallel.compile("adam", loss, metrics=["accuracy"], jit_compile=jit_compile)
    batch = Workload(build, 32, 5000).batch(parallel.template)
    parallel.train_on_batch(*batch)
    return profile(parallel, batch, HOST), least_bytes(parallel.template, batch, 4)


@pytest.mark.parametrize(
    "build, options",
    [
        (dense, {}),
        (dense, {"jit_compile": True}),
        (dense, {"micro_batches": 4}),
        (lambda: dense(frozen=True), {}),
        (words, {}),
        (recurrent, {}),
        (recurrent, {"loss": custom_loss}),
        (given_state, {}),
    ],
)
def test_bytes_are_near_the_least_possible(build, options):
    found, least = profiled(build, **options)
    assert 0.95 <= found.moved / least <= 1.05


def test_a_custom_loss_brings_the_outputs_to_the_host():
    found, least = profiled(words, custom_loss)
    assert found.moved > least + 32 * 32 * 500 * 4


class Counted(keras.Layer):
    traces = 0

    def call(self, x):
        Counted.traces += 1
        return keras.ops.tanh(x)


@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch", "predict_on_batch"])
def test_layers_are_traced_once_for_all_devices_and_batch_sizes(method):
    def traces(devices, sizes):
        parallel = parallelize(lambda: classifier((3,), layers.Dense(3), Counted()), devices)
        parallel.compile("sgd", "mse")
        Counted.traces = 0
        for rows in sizes:
            batch = np.ones((rows, 3)), np.ones((rows, 10))
            getattr(parallel, method)(*batch[: 1 if "predict" in method else 2])
        return Counted.traces

    assert traces(8, [16, 13, 3, 40]) == traces(2, [16]) > 0
