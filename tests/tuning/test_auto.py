"""`weights_device="auto"`. The clock is replaced, so that each choice can be had."""

import pickle

import keras
import pytest
import tensorflow as tf
from keras import layers

from replicate._compat import tf_devices
from replicate.tuning import choice, trials
from tests.parts import floats, stack
from tests.rig import HOST, assert_close, devices_of, needs_gpus, parallelize, seeded

pytestmark = needs_gpus
X, Y = floats(6), floats(1)


def noisy():
    frozen, norm = layers.Dense(64, trainable=False), layers.BatchNormalization()
    return stack((6,), layers.Dense(64), frozen, norm, layers.Dropout(0.3), layers.Dense(1))


def drawing():
    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1), lambda shape: shape)
    return stack((6,), layers.Dense(8), noise, layers.Dense(1))


def counting():
    steps, generator = tf.Variable(0.0, trainable=False), tf.random.Generator.from_seed(1)
    own = layers.Lambda(lambda x: x + steps.assign_add(1.0) + generator.normal(()), (8,))
    return stack((6,), layers.Dense(8), own, layers.Dense(1))


def clock(monkeypatch, spread, update, cpu):
    times = iter([spread, cpu] * 2)

    def quickest(run, group):
        run()
        return next(times)

    monkeypatch.setattr(trials, "quickest", quickest)
    monkeypatch.setattr(choice, "quickest", lambda *_, **__: update)


def trained(build, place, **compiling):
    parallel = parallelize(seeded(build), 2, weights_device=place)
    parallel.compile("adam", "mse", metrics=["mae"], jit_compile=False, **compiling)
    batches = ((X[i : i + 4], Y[i : i + 4]) for i in range(0, 12, 4))
    logs = parallel.fit(batches, steps_per_epoch=3, validation_data=(X, Y), verbose=0).history
    return parallel, (
        logs,
        parallel.get_weights(),
        [v.numpy() for v in parallel.optimizer.variables],
    )


@pytest.mark.parametrize(
    "build, times, place, said",
    [
        (noisy, (1, 0.5, 2), "spread", "1.00 s spread, and 2.00 s on the CPU"),
        (noisy, (2, 0.5, 1), "CPU:0", "2.00 s spread, and 1.00 s on the CPU"),
        (noisy, (1, 0.01, 2), "spread", "1.00 s spread, and at least 990 ms on the CPU"),
        (drawing, (1, 0.5, 2), "spread", "1.00 s spread"),
        (counting, (1, 0.5, 2), "spread", "1.00 s spread"),
    ],
    ids=["spread", "cpu", "no_second_trial", "tf_random", "raw_variables"],
)
def test_it_trains_as_the_setting_that_it_chose(build, times, place, said, monkeypatch, capsys):
    clock(monkeypatch, *times)
    parallel, got = trained(build, "auto")
    (line,) = capsys.readouterr().out.splitlines()
    assert said in line and line.endswith(f'pass weights_device="{place}".')
    assert (devices_of(parallel.trainable_weights) == {HOST}) == (place == "CPU:0")
    assert_close(trained(build, place)[1], got, 1e-6)


def test_a_frozen_weight_that_moved_and_moved_back_is_still_watched(monkeypatch):
    clock(monkeypatch, 1, 0.5, 2)
    results = []
    for place in "auto", "spread":
        parallel = trained(noisy, place)[0]
        kernel = parallel.layers[1].kernel
        halve = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, k=kernel, **__: k.assign(k / 2)
        )
        results.append(
            parallel.fit(X[:12], Y[:12], 4, shuffle=False, verbose=0, callbacks=[halve]).history
        )
    assert_close(*results, 1e-6)


def test_a_step_that_runs_python_is_not_repeated(capsys):
    calls = []

    def count(x):
        calls.append(1)
        return x

    def build():
        own = layers.Lambda(
            lambda x: tf.ensure_shape(tf.numpy_function(count, [x], x.dtype), x.shape), (6,)
        )
        return stack((6,), own, layers.Dense(1))

    parallel = parallelize(build, 1, weights_device="auto")
    parallel.compile("sgd", "mse")
    parallel.train_on_batch(X, Y)
    assert len(calls) == 1 and "PyFunc op cannot be undone" in capsys.readouterr().out


def test_it_drops_what_would_not_fit_and_chooses_again_when_more_is_trained(monkeypatch, capsys):
    clock(monkeypatch, 2, 0.5, 1)
    limits = dict.fromkeys(tf_devices.memory_limits(), 5 * 2**19)
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)
    model = stack((6,), *(layers.Dense(256, trainable=False) for _ in range(9)), layers.Dense(1))
    parallel = parallelize(model, 2, weights_device="auto")
    for _ in range(2):
        parallel.compile("adam", "mse", jit_compile=False)
        parallel.train_on_batch(X, Y)
        parallel.train_on_batch(X, Y)
        for layer in model.layers:
            layer.trainable = True
    frozen, whole = capsys.readouterr().out.splitlines()
    assert not frozen.endswith("recompute=True.")
    assert "spread" not in whole and whole.endswith('weights_device="CPU:0", recompute=True.')
    assert pickle.loads(pickle.dumps(parallel))._engine.target.recompute is False


def test_a_backup_resumes_under_another_choice(monkeypatch, tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch:
                raise KeyboardInterrupt

    def weights(place, *callbacks):
        parallel = parallelize(seeded(noisy), 2, weights_device=place)
        parallel.compile("adam", "mse", jit_compile=False)
        parallel.fit(X[:8], Y[:8], 4, 2, shuffle=False, verbose=0, callbacks=list(callbacks))
        return parallel.get_weights()

    clock(monkeypatch, 1, 0.01, 2)
    with pytest.raises(KeyboardInterrupt):
        weights(HOST, keras.callbacks.BackupAndRestore(tmp_path / "backup"), Stop())
    assert_close(
        weights(HOST), weights("auto", keras.callbacks.BackupAndRestore(tmp_path / "backup"))
    )
