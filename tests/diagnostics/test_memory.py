"""`estimate_memory` against measured peaks, and the error when memory runs out."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from tests import fakegpu
from tests.parts import stack
from tests.rig import DEVICES, HOST, needs_emulation, parallelize, run_python, slow


def dense():
    return stack((6,), *(layers.Dense(256, "tanh") for _ in range(8)), layers.Dense(1))


def attention():
    x = inputs = keras.Input((32, 6))
    x = layers.Dense(64)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))


@needs_emulation
@pytest.mark.parametrize(
    "build, shape", [(dense, (1024, 6)), slow(attention, (64, 32, 6))], ids=["dense", "attention"]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"weights_device": "spread"}, {"recompute": True}, {"stages": 2, "micro_batches": 4}],
    ids=["cpu", "spread", "recompute", "stages"],
)
def test_the_estimate_is_within_a_fifth_of_the_peak(build, shape, options):
    gc.collect()
    before = {gpu: tf.config.experimental.get_memory_info(gpu)["current"] for gpu in DEVICES[:4]}
    parallel, batch = parallelize(build, **options), (np.ones(shape), np.ones((shape[0], 1)))
    parallel.compile("adam", "mse", jit_compile=False)
    expected = {}
    kernels = fakegpu.watch(lambda: expected.update(replicate.estimate_memory(parallel, *batch)))[1]
    assert not [op for _, op in kernels if op == "matmuls"] and not parallel.optimizer.built
    for gpu in before:
        tf.config.experimental.reset_memory_stats(gpu)
    parallel.train_on_batch(*batch)
    peaks = [tf.config.experimental.get_memory_info(g)["peak"] - n for g, n in before.items()]
    assert max(map(expected.get, before)) == pytest.approx(max(peaks), rel=0.2)


@pytest.mark.parametrize("optimizer, copies", [("sgd", 2), ("rmsprop", 3), ("adam", 4)])
def test_the_host_holds_the_weights_their_gradients_and_the_optimizers_slots(optimizer, copies):
    parallel = parallelize(dense, 2)
    parallel.compile(optimizer, "mse")
    held = replicate.estimate_memory(parallel, [[1.0] * 6] * 4, [1.0] * 4)[HOST]
    assert copies - 1 < held / (4 * parallel.count_params()) < copies + 1.5


@pytest.mark.parametrize(("dtype", "least"), [("float32", 3 * 2**36), ("int8_from_float32", 2**34)])
def test_a_model_whose_weights_were_never_made_can_be_estimated(dtype, least):
    def huge():  # 64 GB in float32
        wide = (layers.Dense(2**15, use_bias=False, dtype=dtype) for _ in range(16))
        return stack((2**15,), *wide, layers.Dense(1))

    with keras.StatelessScope(initialize_variables=False):
        model = huge()
    keras.utils.clear_session()
    sizes = replicate.estimate_memory(parallelize(model, 2), np.ones((2, 2**15)))
    assert sizes[HOST] > least


def test_what_cannot_be_estimated_is_refused():
    parallel = parallelize(dense, 2)
    with pytest.raises(TypeError, match="not its template"):
        replicate.estimate_memory(parallel.template, np.ones((4, 6)))
    with pytest.raises(TypeError, match=r"estimate_memory\(parallel, \*next"):
        replicate.estimate_memory(parallel, tf.data.Dataset.range(3))
    with pytest.raises(ValueError, match=r"cannot be planned.*expected"):
        replicate.estimate_memory(parallel, np.ones((4, 7)))


@needs_emulation
def test_running_out_of_memory_names_only_settings_that_then_train():
    code = """
        import keras, numpy as np, replicate, tensorflow as tf

        def model_fn():  # 24 MB
            body = [keras.layers.Dense(512, use_bias=False) for _ in range(24)]
            return keras.Sequential([keras.Input((512,)), *body])

        def losses(**options):
            model, x = replicate.to_multi_gpu(model_fn, 2, **options), np.ones((4, 512))
            model.compile(keras.optimizers.Adam(1e-5), "mse", jit_compile=False)
            return model.fit(x, x, epochs=3, validation_data=(x, x), verbose=0).history["val_loss"]

        first, _, last = losses(recompute=True)
        assert last < first
        for place in "CPU:0", "spread", "GPU:1":  # these fail in a step, a move and the build
            try:
                losses(weights_device=place)
            except tf.errors.ResourceExhaustedError as error:
                assert isinstance(error.__cause__, tf.errors.OpError)
                print(error, end="|")
    """
    printed = run_python(code, CUDA_VISIBLE_DEVICES="0,1", FAKEGPU_MEMORY_MB="12").stdout
    in_step, in_move, in_build, _ = (text.splitlines() for text in printed.split("|"))
    assert "ran out of memory. It has 12.00 MB. A training step on 4 rows needs" in in_step[0]
    assert in_step[3].startswith("  dense") and max(len(in_step), len(in_move)) <= 15
    assert in_step[-2].endswith("would fit:") and in_step[-1].startswith("  recompute=True: about")
    assert in_move[-1].startswith('  recompute=True, weights_device="CPU:0": about')
    assert in_build[0].startswith("GPU:1 ran out of memory as the model was built")


def failing_with(error):
    def fail(epoch, logs):
        raise error

    parallel = parallelize(lambda: stack((8,), layers.Dense(3)), 2)
    parallel.compile("sgd", "mse", jit_compile=False)
    with pytest.raises(tf.errors.OpError) as caught:
        stop = keras.callbacks.LambdaCallback(on_epoch_end=fail)
        parallel.fit(np.ones((4, 8)), np.ones((4, 3)), callbacks=[stop], verbose=0)
    return caught.value.message


def test_a_full_disk_is_not_called_a_full_gpu():
    text = "backup/latest; No space left on device"
    assert failing_with(tf.errors.ResourceExhaustedError(None, None, text)) == text


@pytest.mark.parametrize(
    "words", ["Failed to call DoRnnForward", "No algorithm worked", "Autotuning failed"]
)
def test_cudnns_words_for_a_full_gpu_are_known(words):
    message = failing_with(tf.errors.InternalError(None, None, f"{words}!"))
    assert "ran out of memory" in message and words in message and "should fit" not in message
