"""What a training step asks of CUDA."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from replicate.lowering import compiler
from tests.cuda.steps import compiled, late_step, of_kind, ones, pageable, round_trips
from tests.parts import stack
from tests.rig import slow
from tests.tracing import test_compiled_calls

SPREAD = {"gpus": 2, "weights_device": "spread"}


def pooled():
    body = layers.Embedding(4096, 256), layers.Dense(256), layers.Dropout(0.1)
    head = layers.GlobalAveragePooling1D(), layers.Dense(1)
    return keras.Sequential([keras.Input((8,), dtype="int32"), *body, *head])


def convolutions():
    blocks = [(layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU()) for _ in range(3)]
    return stack((10, 10, 8), *sum(blocks, ()), layers.Flatten(), layers.Dense(1))


def attention():
    x = inputs = keras.Input((16, 64))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x))
    return keras.Model(inputs, layers.Dense(1)(layers.Dense(64, "gelu")(x)[:, 0]))


@pytest.mark.parametrize("place", [SPREAD, slow({"gpus": 2})], ids=str)
def test_a_step_in_float16_never_holds_the_host_up(place):
    calls = late_step(compiled(pooled, "mixed_float16", **place))
    assert {call.device for call in of_kind(calls, "kernel")} == {0, 1}
    assert not of_kind(calls, "module", "graph_edit", "error")
    assert not round_trips(calls) and not pageable(calls)
    if place is SPREAD:  # Each GPU says once whether its gradients are finite.
        assert sorted(call.bytes for call in of_kind(calls, "d2h")) == [1, 1, 4, 4]


@pytest.mark.parametrize("name", ["grouped", slow("assigns")])
def test_a_compiled_function_in_a_layer_runs_on_each_gpu(name):
    calls = late_step(compiled(lambda: test_compiled_calls.around(name), xla=False, **SPREAD))
    assert {call.device for call in of_kind(calls, "kernel") if "XlaModule" in call.op} == {0, 1}
    assert not of_kind(calls, "module", "error")


@pytest.mark.slow
def test_a_function_that_is_not_inlined_brings_back_no_shape_and_names_its_error(monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_INLINED", 0)
    calls = late_step(compiled(attention, xla=False, gpus=2))
    assert not round_trips(calls) and not of_kind(calls, "error")
    assert not [call for call in of_kind(calls, "sync") if "subgraph" in call.op]

    too_large = layers.Lambda(
        lambda x: tf.reduce_max(tf.tile(x[..., None], [1, 1, 2**22]), 2), (64,)
    )
    model = compiled(lambda: stack((64,), layers.Dense(64), too_large), xla=False, **SPREAD)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        model.train_on_batch(*ones(model))


@pytest.mark.slow
def test_without_xla_the_layout_changes_about_as_often_as_in_keras():
    def transposes(**options):
        kernels = of_kind(late_step(compiled(convolutions, xla=False, **options)), "kernel")
        return sum(call.device == 0 and "Transpose" in call.op for call in kernels)

    assert 0 < transposes(gpus=2) <= 1.5 * transposes()


@pytest.mark.slow
def test_copies_are_few_where_the_arithmetic_could_hide_little():
    def copies(rows):
        model = compiled(
            lambda: stack((512,), *(layers.Dense(512) for _ in range(16))),
            xla=False,
            gpus=4,
            weights_device="spread",
        )
        return len(of_kind(late_step(model, (np.ones((rows, 512), "f"),) * 2), "peer"))

    assert 2 * copies(8) < copies(2**15)


def long_sequences():
    x = inputs = keras.Input((2047, 64))
    x += layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x, use_causal_mask=True)
    x += layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
    return keras.Model(inputs, layers.Dense(1)(layers.Dense(16384, "relu")(x)))


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, "auto"])
def test_chunks_of_a_sequence_neither_hold_the_host_up_nor_add_up(xla):
    model = compiled(long_sequences, xla=xla, gpus=2, recompute=True)
    batch = ones(model, rows=2)
    calls = late_step(model, batch)
    assert not of_kind(calls, "module", "error")
    # Without XLA, TensorFlow works on int32 in the host's memory: Keras's seed, and its mask.
    assert not [op for op in round_trips(calls) if not re.search(r"dropout\w*/Cast|Cumsum", op)]
    assert not [
        call.op for call in of_kind(calls, "sync") if call.op and "edge_name=copy" not in call.op
    ]
    before = tf.config.experimental.get_memory_info("GPU:1")["current"]
    tf.config.experimental.reset_memory_stats("GPU:1")
    model.train_on_batch(*batch)
    peak = tf.config.experimental.get_memory_info("GPU:1")["peak"] - before
    assert peak < 2 * 2047 * 16384 * 4  # The wide layer's result and its gradient would take more.
    assert replicate.estimate_memory(model, *batch)["GPU:1"] == pytest.approx(peak, rel=0.3)
