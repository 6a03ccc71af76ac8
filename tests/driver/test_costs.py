"""What a step costs, counted and never timed: bytes moved, traces made and memory kept."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.profile import profile
from benchmarks.suites.traffic import least_bytes
from benchmarks.workloads import Workload, classifier
from replicate._compat import tf_profiles
from replicate.util.devices import short_name
from tests import fakegpu
from tests.rig import DEVICES, HOST, KIND, parallelize, slow

layers = keras.layers


def custom_loss(y, outputs):
    return keras.losses.sparse_categorical_crossentropy(y, outputs)


def dense():
    return classifier((64,), layers.Dense(256, "relu"), layers.Dense(64))


def words():
    return classifier((32,), layers.Embedding(5000, 8), classes=500, dtype="int32")


def recurrent():
    body = layers.Embedding(5000, 8, mask_zero=True), layers.Bidirectional(layers.GRU(64))
    return classifier((8,), *body, dtype="int32")


def given_state():
    steps, state = keras.Input((8, 4)), keras.Input((64,))
    last = layers.SimpleRNN(64)(steps, initial_state=state)
    return keras.Model((steps, state), layers.Dense(5, "softmax")(last))


def moved(build, loss="sparse_categorical_crossentropy", jit_compile=False, **options):
    parallel = parallelize(build, **options)
    parallel.compile("adam", loss, metrics=[custom_loss], jit_compile=jit_compile)
    batch = Workload(build, 32, 5000).batch(parallel.template)
    parallel.train_on_batch(*batch)
    least = least_bytes(parallel.template, batch, 4)
    if KIND != "emulated":
        return profile(parallel, batch, HOST).moved / least
    copies = fakegpu.watch(lambda: parallel.train_on_batch(*batch))[0]
    return sum(size for link, size in copies.items() if ">" in link) / least


@pytest.mark.parametrize(
    "build, options",
    [
        (dense, {}),
        slow(dense, {"jit_compile": True}),
        (dense, {"micro_batches": 4}),
        (words, {}),
        (words, {"loss": custom_loss}),
        (recurrent, {}),
        slow(recurrent, {"loss": custom_loss}),
        (given_state, {}),
    ],
)
def test_bytes_are_near_the_least_possible(build, options):
    assert 0.95 <= moved(build, **options) <= 1.05


def compiled_on(build, **settings):
    parallel = parallelize(build, 2)
    parallel.compile("sgd", "sparse_categorical_crossentropy", **settings)
    batch = Workload(build, 4).batch(parallel.template)
    nodes = tf_profiles.executed_nodes(lambda: parallel.train_on_batch(*batch))
    return {short_name(node.device) for node in nodes if node.attr["_XlaMustCompile"].b}


def wide():
    return classifier((1000,), layers.Dense(1000))


def wide_rnn():
    return classifier((3, 4), layers.SimpleRNN(400))


EVERYWHERE = {HOST, *DEVICES[:2]}


@pytest.mark.parametrize(
    "build, jit_compile, devices",
    [
        (wide, False, set()),
        (dense, True, EVERYWHERE),
        (wide, "auto", EVERYWHERE),
        (wide_rnn, "auto", set(DEVICES[:2])),
    ],
)
def test_what_is_compiled(build, jit_compile, devices):
    assert compiled_on(build, jit_compile=jit_compile) == devices


class Counted(keras.Layer):
    traces = 0

    def call(self, x):
        Counted.traces += 1
        return keras.ops.tanh(x)


@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch", "predict_on_batch"])
def test_layers_are_traced_no_more_for_more_devices(method):
    def traces(devices, sizes):
        parallel = parallelize(lambda: classifier((3,), layers.Dense(3), Counted()), devices)
        parallel.compile("sgd", "mse")
        Counted.traces = 0
        for rows in sizes:
            batch = np.ones((rows, 3)), np.ones((rows, 10))
            getattr(parallel, method)(*batch[: 1 if "predict" in method else 2])
        return Counted.traces

    assert traces(8, [16, 13, 3, 40, 9]) == traces(2, [16, 13, 3]) > 0


def summed_inputs():
    first, second = keras.Input((4,)), keras.Input((4,))
    hidden = layers.Dense(4)(first + second)
    return keras.Model((first, second), (hidden, layers.Dense(4)(hidden)))


def alive(kind):
    gc.collect()
    return sum(issubclass(type(found), kind) for found in gc.get_objects())


@pytest.mark.parametrize(
    "loss, options",
    [("mse", {}), (lambda y, outputs: (y - outputs) ** 2, {}), ("mse", {"recompute": True})],
)
def test_a_dropped_model_is_freed(loss, options):
    def train():
        parallel = parallelize(summed_inputs, 2, **options)
        parallel.compile("adam", [loss, loss])
        parallel.train_on_batch(*[(np.ones((4, 4)),) * 2] * 2)

    train()
    before = alive(tf.Graph)
    train()
    assert alive(tf.Graph) <= before


def test_eager_gradients_are_freed():
    parallel, given = parallelize(summed_inputs, 2), (tf.ones((4, 4)), tf.zeros((4, 4)))

    def step():
        with tf.GradientTape() as tape:
            tape.watch(given)
            outputs = parallel(given)
        tape.gradient(outputs, given)

    step()
    before = alive(type(given[0]))
    step()
    assert alive(type(given[0])) <= before
