"""Matrices that are too large for a GPU. The GPUs are said to have 64 KB."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from replicate._compat import tf_devices
from replicate.estimates import paper
from replicate.parameters import wide_layers
from tests.parts import floats, ints, stack
from tests.rig import (
    HOST,
    assert_close,
    devices_of,
    needs_emulation,
    needs_gpus,
    our_warnings,
    pair,
    parallelize,
    run_python,
    slow,
)

pytestmark = needs_gpus
X, IDS, CLASSES = floats(6)[:8], ints(300, 1)[:8], ints(300)[:8]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture(autouse=True)
def small_gpus(monkeypatch):
    limits = dict.fromkeys(tf_devices.memory_limits(), 2**16)
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)


def dense(units=300):
    return stack((6,), layers.Dense(16, "tanh"), layers.Dense(units, "softmax", name="wide"))


def einsum():
    wide = layers.EinsumDense("ab,bcd->acd", (100, 3), "tanh", bias_axes="cd", name="wide")
    return stack((6,), layers.Dense(16, "tanh"), wide, layers.Flatten())


def tied(tie_weights=True):
    ids = keras.Input((1,), dtype="int32")
    table = layers.ReversibleEmbedding(300, 16, tie_weights, logit_soft_cap=2.0, name="wide")
    return keras.Model(ids, table(layers.Dense(16, "tanh")(table(ids)), reverse=True)[:, 0])


def blocks_of(parallel):
    found = paper.estimate(parallel._engine, parallel._steps.last_training())
    return found.program.trace.recorder.blocks.found


def assert_alike(build, x, change="", **options):
    def changed():
        model = build()
        if "int8" in change:
            model.get_layer("wide").quantize("int8")
        if "lora" in change:
            model.get_layer("wide").enable_lora(2)
        return model

    def results(model):
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), LOSS, jit_compile=False)
        logs = [model.train_on_batch(x, CLASSES) for _ in range(2)]
        return logs, model.get_weights(), model.predict_on_batch(x), model(x)

    plain, parallel = pair(changed, 2, strict=True, **options)
    assert_close(results(plain), results(parallel), 2e-4)
    assert len(blocks_of(parallel)) > 3
    return parallel


@pytest.mark.filterwarnings("ignore:.*from_logits")
@pytest.mark.parametrize("change", ["", slow("lora"), slow("int8"), "int8 lora"])
@pytest.mark.parametrize("build", [dense, einsum, tied])
def test_a_wide_layer_is_cut_and_gives_one_devices_result(build, change):
    if build is tied and not hasattr(layers, "ReversibleEmbedding"):
        pytest.skip("this version of Keras has no ReversibleEmbedding")
    assert_alike(build, IDS if build is tied else X, change)


@pytest.mark.parametrize(
    "options",
    [{"recompute": True}, {"stages": 2, "micro_batches": 2, "weights_device": "spread"}],
    ids=["recompute", "stages"],
)
def test_blocks_under_other_plans_and_their_checkpoint(options, tmp_path):
    parallel = assert_alike(einsum, X, **options)
    assert devices_of(parallel.get_layer("wide").weights[:1]) == {HOST}
    parallel.save(tmp_path / "model.keras")
    assert_close(
        parallel.get_weights(), keras.saving.load_model(tmp_path / "model.keras").get_weights()
    )


def test_a_tape_gets_the_whole_gradient():
    def gradients(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    assert_close(*map(gradients, pair(einsum, 2)))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_layer_wider_than_a_gpu_turns_recompute_on_and_says_so(quantized):
    def build():
        model = dense(800)
        if quantized:
            model.get_layer("wide").quantize("int8")
        return model

    with our_warnings() as warned:
        plain, parallel = pair(build, 2)
        assert_close(plain.predict_on_batch(X), parallel.predict_on_batch(X))
    assert len(warned) == 1 and "needs 50.00 KB, and a GPU has 64.00 KB" in warned[0]
    assert parallel._engine.target.policy.reshard_after_forward


def test_a_weight_that_cannot_be_cut_is_refused_before_the_step():
    model = stack((2, 64), layers.Conv1D(100, 2, name="broad"), layers.Flatten())
    parallel = parallelize(model, 2, recompute=True)
    parallel.compile("sgd", LOSS)
    message = r"broad/kernel' takes 50.00 KB, and as much again .* a GPU has 64.00 KB"
    with pytest.raises(tf.errors.ResourceExhaustedError, match=message):
        parallel.train_on_batch(np.ones((2, 2, 64)), np.ones(2))
    assert parallel.optimizer.iterations == 0


@pytest.mark.slow
@needs_emulation
def test_frozen_weights_that_fill_two_thirds_of_the_gpus_train_in_stages(tmp_path):
    code = """
        import sys, keras, numpy as np, replicate
        from tests import fakegpu

        def model_fn():  # 32 MB, of which the head is a half
            widths = [512] * 16 + [8192]
            body = [keras.layers.Dense(width, use_bias=False, trainable=False) for width in widths]
            return keras.Sequential([keras.Input((4,)), keras.layers.Dense(512), *body])

        for place in "CPU:0", "spread":
            options = dict(stages=4, micro_batches=2, weights_device=place)
            model = replicate.to_multi_gpu(model_fn, 4, **options)
            model.compile("adam", "mse")
            batch = np.ones((2, 4)), np.ones((2, 8192))
            assert model.train_on_batch(*batch) > model.train_on_batch(*batch)
            print(sum(fakegpu.watch(lambda: model.train_on_batch(*batch))[0].values()))
            model.set_weights(model.get_weights())
            model.save(f"{sys.argv[1]}/model.keras")
            del model
            keras.utils.clear_session()
    """
    printed = run_python(
        code, tmp_path, CUDA_VISIBLE_DEVICES="0,1,2,3", FAKEGPU_MEMORY_MB="12"
    ).stdout
    assert [int(size) < 2**19 for size in printed.split()] == [True, True]


def test_a_layer_that_overrides_its_kernel_is_not_cut():
    class Normalised(layers.Dense):
        @property
        def kernel(self):
            return self._kernel / keras.ops.norm(self._kernel, axis=1, keepdims=True)

    stock, own = layers.Dense(64), Normalised(64)
    for layer in stock, own:
        layer.build((None, 64))
    assert wide_layers.cut_of(stock, {}, wide_layers.Capacity(2**14))
    assert not wide_layers.cut_of(own, {}, wide_layers.Capacity(2**14))
