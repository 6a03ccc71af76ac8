"""`micro_batches="auto"`. The GPUs are said to have 1 MB, unless a test is to fill them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import replicate
from replicate._compat import tf_devices
from replicate.steps.step_function import StepFunction
from replicate.tuning import trials
from tests import fakegpu
from tests.parts import floats, ints, stack
from tests.rig import (
    DEVICES,
    assert_close,
    needs_emulation,
    needs_gpus,
    our_warnings,
    pair,
    parallelize,
    run_python,
    seeded,
    slow,
)

pytestmark = needs_gpus
X, Y, ROOM = floats(6, rows=512), floats(1, rows=512), 0.9 * 2**20


@pytest.fixture(autouse=True)
def small_gpus(monkeypatch):
    limits = dict.fromkeys(tf_devices.memory_limits(), 2**20)
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)


def wide(*middle):
    body = layers.Dense(512, "tanh"), *middle, layers.Dropout(0.2), layers.Dense(8)
    return stack((6,), *body, layers.Dense(1))


def trained(model, *data, loss="mse", **options):
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss, jit_compile=False)
    logs = model.fit(*data, shuffle=False, verbose=0, **options).history
    return logs, model.get_weights(), model.optimizer.iterations


def pins(capsys):
    """The arguments that each printed line gives."""
    lines = capsys.readouterr().out.splitlines()
    return [eval(f"dict({line.rpartition(' pass ')[2][:-1]})") for line in lines]


def peak(build, *batch, **options):
    parallel = parallelize(build, 2, **options)
    parallel.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", jit_compile=False)
    return replicate.estimate_memory(parallel, *batch)[DEVICES[0]]


def test_it_takes_the_fewest_parts_that_fit_and_changes_no_result(capsys):
    want, got = (trained(m, X, Y, 512, 2) for m in pair(wide, 2, micro_batches="auto"))
    assert_close(want, got)
    ((count,),) = (pin.values() for pin in pins(capsys))
    fewer, chosen = (peak(wide, X, Y, micro_batches=n) for n in (count - 1, count))
    assert fewer > ROOM >= chosen == peak(wide, X, Y, micro_batches="auto")


def test_a_batch_that_fits_is_taken_whole(capsys):
    trained(parallelize(wide, 2, micro_batches="auto"), X[:8], Y[:8])
    assert pins(capsys) == [{"micro_batches": 1}]


@needs_emulation
def test_a_larger_batch_that_fits_is_computed_once():
    parallel = parallelize(wide, 2, micro_batches="auto")
    trained(parallel, X[:8], Y[:8])
    first, second = (
        fakegpu.watch(lambda: parallel.train_on_batch(X[:32], Y[:32]))[1] for _ in "12"
    )
    assert first["GPU:1", "matmuls"] == second["GPU:1", "matmuls"] > 0


def test_a_count_that_was_given_stays(capsys):
    trained(parallelize(wide, 2, weights_device="auto", micro_batches=1), X, Y, 512)
    (pin,) = pins(capsys)
    assert pin["recompute"] and "micro_batches" not in pin


def test_batch_norm_keeps_the_whole_batch_and_so_does_the_pin(capsys):
    def build():
        body = layers.Dense(512, "tanh"), layers.Dense(8)
        return stack((6,), layers.BatchNormalization(), *body, layers.Dense(1))

    with our_warnings() as warned:
        want, got = (trained(m, X, Y, 512, 2) for m in pair(build, 2, micro_batches="auto"))
    (pin,) = pins(capsys)
    assert pin["micro_batches"] > 1 and pin["sync_batch_norm"] and not warned
    assert_close(want, got)
    assert_close(want, trained(parallelize(seeded(build), 2, **pin), X, Y, 512, 2))


def test_batch_norm_by_slice_keeps_its_slices(capsys):
    def build():
        return wide(layers.BatchNormalization())

    options = {"micro_batches": "auto"}, {}
    models = (parallelize(seeded(build), 2, sync_batch_norm=False, **own) for own in options)
    assert_close(*(trained(model, X, Y, 512) for model in models))
    assert pins(capsys)[0]["micro_batches"] == 1


def correlation(y, predicted):
    y, predicted = y - ops.mean(y), predicted - ops.mean(predicted)
    return -ops.sum(y * predicted) / ops.sqrt(ops.sum(y**2) * ops.sum(predicted**2))


@pytest.mark.slow
def test_a_loss_that_couples_the_batch_takes_recompute(capsys):
    models = pair(wide, 2, micro_batches="auto")
    assert_close(*(trained(model, X, Y, 512, loss=correlation) for model in models))
    (pin,) = pins(capsys)
    assert pin["recompute"] and pin["micro_batches"] > 1


@pytest.mark.slow
def test_it_says_if_nothing_exact_fits(capsys):
    def build():
        return wide(layers.BatchNormalization(), layers.Dense(64), layers.BatchNormalization())

    x, y = np.tile(X, (2, 1)), np.tile(Y, (2, 1))
    assert_close(*(trained(m, x, y, 1024) for m in pair(build, 2, micro_batches="auto")), 1e-4)
    assert "no exact one seems to fit: batch norm couples" in capsys.readouterr().out


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.slow
def test_a_tape_holds_every_part_so_an_own_step_takes_recompute(capsys):
    models = pair(lambda: OwnStep([keras.Input((6,)), *wide().layers]), 2, micro_batches="auto")
    assert_close(*(trained(model, X, Y, 512) for model in models))
    assert pins(capsys)[0]["recompute"]


@pytest.mark.slow
def test_ragged_batches_and_a_step_function_of_its_own_are_not_harmed(capsys):
    class OwnFunction(keras.Sequential):
        def make_train_function(self, force=False):
            super().make_train_function(force)
            usual = self.train_function
            self.train_function = lambda data: (calls.append(1), usual(data))[1]

    def build():
        return OwnFunction([keras.Input((None, 6), ragged=True), Pooled(), layers.Dense(1)])

    calls, x = [], tf.RaggedTensor.from_row_lengths(X[:36], range(1, 9))
    assert_close(*(trained(m, x, Y[:8], 4) for m in pair(build, 2, weights_device="auto")))
    assert len(calls) == 4 and "its step function is its own" in capsys.readouterr().out


class Pooled(layers.Layer):
    def call(self, x):
        return tf.reduce_sum(x, 1)

    def compute_output_spec(self, x):
        return keras.KerasTensor((x.shape[0], x.shape[-1]))


def sequences():
    body = layers.Embedding(50, 8), layers.Dense(128, "tanh"), layers.Dense(128, "tanh")
    return stack((None,), *body, layers.Dense(1), dtype="int32")


@pytest.mark.parametrize("together", [1, slow(2)], ids=["one_by_one", "two_at_once"])
def test_a_longer_batch_is_planned_for_and_no_sample_is_lost(together, capsys):
    def run(model):
        lengths = 4, 6, 4, 128, 5, 100
        batches = ((ints(50, n, rows=16), floats(n, 1, rows=16)) for n in lengths)
        model.compile("sgd", "mse", jit_compile=False, steps_per_execution=together)
        logs = model.fit(batches, steps_per_epoch=6, shuffle=False, verbose=0).history
        return logs, model.get_weights(), model.optimizer.iterations

    assert_close(*map(run, pair(sequences, 2, micro_batches="auto")))
    first, later = pins(capsys)
    assert first == {"micro_batches": 1} and later["micro_batches"] > 1


def test_a_later_fit_on_far_smaller_batches_is_planned_afresh(capsys):
    parallel = parallelize(wide, 2, micro_batches="auto")
    trained(parallel, X, Y, 512)
    parallel.fit(X, Y, 512, verbose=0)
    parallel.fit(X[:16], Y[:16], 8, verbose=0)
    assert [pin["micro_batches"] > 1 for pin in pins(capsys)] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("times", "recomputes"), [((1, 2), False), ((2, 1), True)])
def test_recompute_takes_the_place_of_many_parts_if_it_is_quicker(
    times, recomputes, monkeypatch, capsys
):
    def deep():
        return stack((6,), *(layers.Dense(n, "tanh") for n in [4, 256] * 24), layers.Dense(1))

    times = iter(times)
    monkeypatch.setattr(trials, "quickest", lambda *_: next(times))
    trained(parallelize(deep, 2, micro_batches="auto"), X, Y, 512)
    assert pins(capsys)[0].get("recompute", False) == recomputes


def test_the_summary_says_whether_the_batch_fits_and_which_would():
    def summary(rows, **options):
        parallel, lines = parallelize(wide, 2, batch_size=rows, **options), []
        parallel.compile("adam", "mse", jit_compile=False)
        parallel.summary(print_fn=lambda text, **_: lines.append(text))
        return lines[-1]

    text, chosen = summary(512), summary(512, micro_batches="auto")
    largest = int(text.split()[-2])
    assert "The batch does not fit." in text
    assert "The batch fits." in summary(largest) and "not fit" in summary(largest + 4)
    assert "micro-batches\n" in chosen and "The batch fits." in chosen


def test_a_step_that_runs_out_after_its_update_is_undone_and_taken_again(monkeypatch, capsys):
    usual, failures = StepFunction.__call__, [tf.errors.ResourceExhaustedError(None, None, "OOM")]

    def late_failure(step, data):
        results = usual(step, data)
        if failures:
            raise failures.pop()
        return results

    monkeypatch.setattr(StepFunction, "__call__", late_failure)
    models = pair(wide, 2, micro_batches="auto")
    assert_close(*(trained(model, X[:128], Y[:128], 64) for model in models))
    assert not failures and pins(capsys) != [{"micro_batches": 1}]


FULL_GPUS = """
    import keras, numpy as np, replicate, tensorflow as tf
    from tests.rig import assert_close
    def model_fn(*middle):
        keras.utils.set_random_seed(0)
        body = [keras.layers.Dense(1024, "tanh"), *middle, keras.layers.Dense(1024, "tanh")]
        return keras.Sequential([keras.Input((6,)), *body, keras.layers.Dense(1)])
    def run(model):
        model.compile(keras.optimizers.Adam(epsilon=1e-3), "mse", jit_compile=False)
        logs = model.fit(x, y, len(x), epochs=2, shuffle=False, verbose=0).history
        return logs, model.get_weights(), model.optimizer.variables
    x, y = (np.random.default_rng(n).random((2048, n), "f") for n in (6, 1))
"""


def on_full_gpus(code):
    return run_python(FULL_GPUS + code, CUDA_VISIBLE_DEVICES="0,1", FAKEGPU_MEMORY_MB="48").stdout


@needs_emulation
def test_where_the_estimate_is_too_low_the_next_setting_is_tried_and_no_weight_changes():
    code = """
    with tf.device("CPU:0"):
        want = run(plain := model_fn()), plain.predict(np.tile(x, (8, 1)), 16384, verbose=0)
    with tf.device("GPU:1"):
        held = tf.zeros(8 * 2**20)  # The estimate knows nothing of these 32 MB.
    model = replicate.to_multi_gpu(model_fn, 2, micro_batches="auto")
    assert_close(want, (run(model), model.predict(np.tile(x, (8, 1)), 16384, verbose=0)), 1e-4)
    assert replicate.estimate_memory(replicate.to_multi_gpu(model_fn, 2), x)["GPU:1"] < 40 * 2**20
    """
    assert "micro_batches=1." not in on_full_gpus(code)


@pytest.mark.slow
@needs_emulation
def test_if_nothing_exact_fits_the_error_says_so_and_nothing_has_changed():
    code = """
    x, y = np.tile(x, (16, 1)), np.tile(y, (16, 1))
    model = model_fn(keras.layers.BatchNormalization())
    model = replicate.to_multi_gpu(model, 2, micro_batches="auto")
    before = model.get_weights()
    try:
        run(model)
    except tf.errors.ResourceExhaustedError as error:
        print(error)
    assert_close(before, model.get_weights(), 0)
    """
    printed = on_full_gpus(code)
    assert "batch norm then gives another result" in printed and "a batch of" in printed
    assert "no exact one seems to fit: batch norm couples" in printed
