"""Sequences that are taken a few positions at a time. The GPUs are said to have 512 KB."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import replicate
from replicate._compat import tf_devices
from tests.parts import floats, ints, padded, stack
from tests.rig import DEVICES, assert_close, needs_emulation, needs_gpus, pair, parallelize, slow

pytestmark = [needs_gpus, pytest.mark.usefixtures("chunked")]
LENGTH, WORDS, ROWS = 67, 130, 7
IDS, TARGETS = padded(WORDS, LENGTH)[-ROWS:], ints(WORDS, LENGTH, rows=ROWS)
FROM_LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)


def language_model(*head, length=LENGTH, masks=False):
    body = layers.Embedding(WORDS, 8, mask_zero=masks), layers.Dense(8, "tanh")
    return stack((length,), *body, *(head or [layers.Dense(WORDS)]), dtype="int32")


class TiedHead(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((WORDS, 8))

    def call(self, ids):
        hidden = ops.tanh(ops.take(self.table, ids, axis=0))
        return 3 * ops.tanh(ops.matmul(hidden, ops.transpose(self.table)) / 3)


class ThroughTwoAxes(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], WORDS))

    def call(self, x):
        return tf.tensordot(x, self.kernel, 1)


def with_z_loss(targets, logits):
    picked = ops.sum(ops.one_hot(ops.cast(targets, "int32"), WORDS) * logits, -1)
    total = ops.logsumexp(logits, -1)
    return total - picked + 0.1 * total**2 + ops.mean(logits**2)


def attending(length=LENGTH, **options):
    def build():
        ids = keras.Input((length,), dtype="int32")
        x = layers.Embedding(WORDS, 8, mask_zero=True)(ids)
        for _ in range(2):
            x += layers.MultiHeadAttention(2, 4, **options)(x, x, use_causal_mask=True)
        return keras.Model(ids, layers.Dense(WORDS)(x))

    return build


def assert_trains_alike(build, loss=FROM_LOGITS, xla=False, data=None, tolerance=2e-5, **options):
    results = []
    for model in pair(build, 2, **{"recompute": True} | options):
        metrics = {"weighted_metrics": ["sparse_categorical_accuracy"]}
        metrics["metrics"] = ["sparse_top_k_categorical_accuracy"]
        model.supports_jit = model.supports_jit or (xla and not hasattr(model, "template"))
        model.compile(keras.optimizers.SGD(0.5), loss, jit_compile=xla, **metrics)
        given = data or {"x": IDS, "y": TARGETS, "sample_weight": floats(LENGTH, rows=ROWS) ** 2}
        given = given | ({} if data else {"batch_size": 6})
        logs = model.fit(**given, shuffle=False, verbose=0).history
        results.append([logs, model.get_weights()])
    assert_close(*results, tolerance)


HEADS = {
    "logits": (language_model, FROM_LOGITS),
    "softmax": (
        lambda: language_model(layers.Dense(WORDS, "softmax")),
        "sparse_categorical_crossentropy",
    ),
    "masked": (lambda: language_model(masks=True), FROM_LOGITS),
    "tied": (lambda: stack((LENGTH,), TiedHead(), dtype="int32"), FROM_LOGITS),
    "two_axes": (lambda: language_model(ThroughTwoAxes()), FROM_LOGITS),
    "own_loss": (language_model, with_z_loss),
    "ignored": (language_model, losses.SparseCategoricalCrossentropy(True, ignore_class=3)),
    "dropout": (lambda: language_model(layers.Dense(WORDS), layers.Dropout(0.3)), FROM_LOGITS),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_runs_in_chunks_with_its_loss_and_metrics(name, chunked):
    assert_trains_alike(*HEADS[name])
    assert chunked and all("ArgMax" in types for types in chunked)


@pytest.mark.parametrize("xla", [False, slow(True)])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_attention_runs_in_chunks_and_draws_one_devices_numbers(dropout, xla, chunked):
    assert_trains_alike(attending(dropout=dropout), xla=xla)
    attentions = [types for types in chunked if "Softmax" in types]
    assert len(attentions) >= 2 and len(chunked) == 1.5 * len(attentions)
    assert all(types & {"Cumsum", "MatrixBandPart"} for types in attentions)  # the causal mask
    assert all(any("Random" in kind for kind in types) == bool(dropout) for types in attentions)


@pytest.mark.parametrize("xla", [False, slow(True)])
def test_open_lengths_are_divided_as_each_batch_needs(xla, chunked):
    def batches():
        yield from ((IDS[:rows, :n], TARGETS[:rows, :n]) for rows, n in [(4, 9), (3, 1), (5, 67)])

    specs = (tf.TensorSpec((None, None), "int32"),) * 2
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)
    assert_trains_alike(attending(None, dropout=0.3), xla=xla, data={"x": data})
    assert any("Softmax" in types for types in chunked)


@pytest.mark.parametrize(
    "options",
    [{"stages": 2, "micro_batches": 2}, slow({"shares": [2, 1], "weights_device": "spread"})],
    ids=["stages", "shares"],
)
def test_chunks_go_with_other_options(options, chunked):
    assert_trains_alike(attending(), **options)
    assert chunked


def test_without_recompute_only_what_is_too_large_is_chunked(chunked):
    def fit(rows):
        parallel = parallelize(language_model, 2)
        parallel.compile("sgd", FROM_LOGITS, jit_compile=False)
        parallel.train_on_batch(ints(WORDS, LENGTH, rows=rows), ints(WORDS, LENGTH, rows=rows))
        return len(chunked)

    assert (fit(6), fit(8)) == (0, 1)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda: layers.Softmax(axis=1),
        lambda: layers.Lambda(lambda x: x - ops.mean(x, 1, keepdims=True)),
        lambda: layers.Lambda(lambda x: ops.cumsum(x, 1) / LENGTH),
        slow(lambda: layers.Lambda(lambda x: x - ops.mean(x, 0) / 2)),
        slow(layers.BatchNormalization),
        slow(lambda: layers.GaussianNoise(0.1)),
    ],
)
def test_what_mixes_positions_or_samples_gives_one_devices_result(mixing):
    assert_trains_alike(lambda: language_model(layers.Dense(WORDS), mixing()), tolerance=1e-4)


def test_a_gradient_of_a_gradient_goes_through_the_chunks(chunked):
    def build():
        x = keras.Input((LENGTH, 4))
        return keras.Model(x, layers.Dense(1)(layers.MultiHeadAttention(2, 4)(x, x)))

    def slopes(model):
        x = tf.constant(floats(LENGTH, 4, rows=4))
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                total = tf.reduce_sum(model(x) ** 2)
            penalty = tf.reduce_sum(inner.gradient(total, x) ** 2)
        return outer.gradient(penalty, model.trainable_weights)

    assert_close(*map(slopes, pair(build, 2, recompute=True)), 1e-4)
    assert chunked


@needs_emulation
def test_the_logits_never_exist_whole_and_the_estimate_knows_it(monkeypatch):
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: dict.fromkeys(DEVICES, 2**24))
    ids, gpu = np.ones((2, 1024), "int32"), DEVICES[1]
    parallel = parallelize(lambda: language_model(layers.Dense(4096), length=1024), 2)
    parallel.compile("sgd", FROM_LOGITS, metrics=["accuracy"], jit_compile=False)
    before = tf.config.experimental.get_memory_info(gpu)["current"]
    tf.config.experimental.reset_memory_stats(gpu)
    parallel.train_on_batch(ids, ids)
    peak = tf.config.experimental.get_memory_info(gpu)["peak"] - before
    assert peak < 2**24 / 6
    assert replicate.estimate_memory(parallel, ids, ids)[gpu] == pytest.approx(peak, rel=0.3)
