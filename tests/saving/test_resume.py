"""After a SIGTERM, the same program goes on from the next step, to the unbroken run's result."""

import concurrent.futures
import functools
import gc
import json
import multiprocessing
import os
import signal
import threading
import time
import uuid

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

from tests import resuming
from tests.parts import SEQUENCES, X, Y, mlp, stack, stateful_lstm
from tests.resuming import DATA, Terminate, from_epoch, run, with_memory
from tests.rig import assert_close, our_warnings, parallelize, reference, run_python, seeded, slow


def linear():
    return stack((8,), layers.Dense(3))


def fresh(build=linear, count=2, **options):
    return parallelize(seeded(build), count, **options)


def stopped(*args, **kwargs):
    with pytest.raises(SystemExit) as caught:
        run(*args, **kwargs)
    assert caught.value.code == 143
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@functools.cache
def unbroken():
    return run(reference(linear), None, *with_memory())


@pytest.mark.parametrize(
    ("hook", "turn", "steps", "epochs_left"),
    [
        slow("on_train_begin", 1, 0, 4),
        ("on_train_batch_end", 12, 12, 2),
        slow("on_train_batch_begin", 3, 3, 4),
        slow("on_train_batch_end", 15, 15, 2),
        ("on_test_batch_end", 12, 15, 2),
        ("on_epoch_end", 2, 10, 2),
        ("on_epoch_end", 4, 20, 0),
        ("on_train_end", 1, 20, 0),
    ],
)
def test_at_any_moment(hook, turn, steps, epochs_left, tmp_path):
    first = fresh()
    stopped(first, tmp_path / "b", *with_memory(), Terminate(hook, turn))
    assert first.optimizer.iterations == steps
    got = run(fresh(count=3), tmp_path / "b", *with_memory())
    assert len(got[0].get("loss", [])) == epochs_left
    assert_close(from_epoch(unbroken(), got), got)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    "data", ["unknown_length", "repeated", *map(slow, ["reshuffled", "generator", "py_dataset"])]
)
def test_with_any_data_in_a_repeatable_order(data, tmp_path):
    options = {"data": data, "validates": False}
    # In a graph, Keras 3.10 may count the step that finds the data at its end.
    want = run(reference(linear), None, run_eagerly=True, **options)
    turn = int(want[1][1][0]) * 5 // 8 + 1  # in the third epoch
    stopped(fresh(), tmp_path, Terminate("on_train_batch_end", turn), **options)
    got = run(fresh(), tmp_path, **options)
    assert_close(from_epoch(want, got), got)


def test_twice_in_one_epoch_with_several_steps_at_once(tmp_path):
    options = {"steps_per_execution": 2, "validates": False}
    for turn in 4, 1:
        stopped(fresh(), tmp_path, Terminate("on_train_batch_end", turn), **options)
    got = run(fresh(), tmp_path, **options)
    assert_close(from_epoch(run(reference(linear), None, **options), got), got)


def noisy():
    jitter = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), (8,))
    return stack((8,), layers.BatchNormalization(), layers.Dropout(0.5), jitter, layers.Dense(3))


class NoisySteps(keras.Sequential):
    def __init__(self):
        super().__init__(noisy().layers)
        self.build((None, 8))

    def train_step(self, data):
        return super().train_step((data[0] * tf.random.uniform(tf.shape(data[0])), *data[1:]))


def sequences():
    x = np.concatenate([SEQUENCES[:10], SEQUENCES[10:20], SEQUENCES[5:15]])
    return {"x": x, "y": np.ones((30, *stateful_lstm().output_shape[1:])), "batch_size": 10}


@pytest.mark.parametrize(
    ("build", "data"),
    [(noisy, DATA["arrays"]), slow(NoisySteps, DATA["arrays"]), slow(stateful_lstm, sequences)],
)
def test_noise_and_rnn_state_go_on_too_on_other_devices(build, data, tmp_path):
    options = {"data": data(), "validates": False, "epochs": 2}
    stopped(fresh(build), tmp_path, Terminate("on_train_batch_end", 2), **options)
    assert_close(run(fresh(build), None, **options), run(fresh(build, 3), tmp_path, **options))


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = stack((8,), layers.Dense(8)), linear()
        self.built = True

    def compile(self, **kwargs):
        super().compile(**kwargs)
        self.other = keras.optimizers.RMSprop(0.01)

    def train_step(self, data):
        for part, optimizer in (self.first, self.optimizer), (self.second, self.other):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.second(self.first(data[0])) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        return {"last": loss}


def test_two_optimizers_with_spread_weights(tmp_path):
    model = functools.partial(fresh, TwoOptimizers, weights_device="spread")
    options = {"validates": False, "metrics": None}
    stopped(model(), tmp_path, Terminate("on_train_batch_end", 7), **options)
    got = run(model(), tmp_path, **options)
    assert_close(from_epoch(run(reference(TwoOptimizers), None, **options), got), got)


def test_a_backup_between_batches_survives_a_crash_and_opens_in_plain_keras(tmp_path):
    def backup():
        return callbacks.BackupAndRestore(tmp_path, 3, True, delete_checkpoint=False)

    countdown = iter(range(12, -1, -1))
    crash = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / next(countdown))
    with pytest.raises(ZeroDivisionError):
        run(fresh(), None, backup(), crash)
    assert json.loads((tmp_path / "training_metadata.json").read_text())["epoch"] == 2
    assert len(list(tmp_path.iterdir())) == 4
    plain = reference(linear)
    assert run(plain, None, backup(), epochs=2)[0] == {} and plain.optimizer.iterations == 12
    model = fresh()
    got = run(model, None, backup())
    assert_close(from_epoch(run(reference(linear), None), got), got)
    assert model.fit(X, Y, verbose=0).epoch == [0]


@pytest.mark.slow
def test_a_remote_folder():
    folder = f"ram://{uuid.uuid4()}"
    stopped(fresh(), folder, *with_memory(), Terminate("on_train_batch_end", 7))
    got = run(fresh(), folder, *with_memory())
    assert_close(from_epoch(unbroken(), got), got)


def flip_a_weight(path):
    with h5py.File(path, "r+") as stored:
        stored["layers/dense/vars/1"][0] += 1


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("latest.weights.h5", lambda path: path.write_bytes(path.read_bytes()[:2000])),
        ("latest.weights.h5", flip_a_weight),
        ("training_metadata.json", lambda path: path.write_text("{")),
    ],
    ids=["cut short", "changed", "metadata"],
)
def test_a_damaged_backup_is_named_and_kept(name, damage, tmp_path):
    stopped(fresh(), tmp_path, Terminate("on_train_batch_end", 7))
    damage(tmp_path / name)
    with pytest.raises(OSError, match=rf"{name} is damaged.*delete the folder"):
        run(fresh(), tmp_path)
    assert (tmp_path / name).exists()


def test_with_two_backups_the_earlier_one_replaces_a_damaged_one(tmp_path):
    def backup():
        return callbacks.BackupAndRestore(tmp_path, double_checkpoint=True)

    stopped(fresh(), None, backup(), Terminate("on_train_batch_end", 7))
    (tmp_path / "latest.weights.h5").write_bytes(b"")
    with pytest.warns(UserWarning, match="goes on from the backup before it"):
        got = run(fresh(), None, backup())
    assert_close(from_epoch(run(reference(linear), None), got), got)


def test_half_a_deleted_backup_skips_no_epoch(tmp_path):
    (tmp_path / "training_metadata.json").write_text('{"epoch": 4, "batch": 0}')
    assert_close(unbroken(), run(fresh(), tmp_path, *with_memory()))


def test_other_batches_start_the_epoch_again_and_say_so(tmp_path):
    stopped(fresh(), tmp_path, Terminate("on_train_batch_end", 2), validates=False)
    model, data = fresh(), {"x": X, "y": Y, "batch_size": 11}
    with pytest.warns(UserWarning, match="2 batches into epoch 1.*samples are seen twice"):
        run(model, tmp_path, data=data, epochs=1, validates=False)
    assert model.optimizer.iterations == 4


class Tally(layers.Layer):
    """It counts how often it has seen each sample, whose number is its input."""

    def build(self, shape):
        self.seen = self.add_weight((20,), "zeros", trainable=False)

    def call(self, x):
        self.seen.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(x[:, 0], "int32"), 20), 0))
        return x


NUMBERED = np.arange(20, dtype="f")[:, None], Y[:20]


def seen_after_resuming(folder, first, second, **compiling):
    def fit(data, *extra):
        model = parallelize(stack((1,), Tally(), layers.Dense(3)), 2)
        run(model, folder, *extra, data=data, epochs=1, validates=False, **compiling)
        return model.layers[0].seen.numpy()

    with pytest.raises(SystemExit):
        fit(first, Terminate("on_train_batch_end", 2))
    with our_warnings() as warned:
        seen = fit(second)
    return seen, warned


@pytest.mark.parametrize("steps", [1, slow(2)])
@pytest.mark.parametrize("order", [np.arange(20)[::-1], np.r_[0:2, 19:1:-1]], ids=["all", "later"])
def test_data_in_another_order_leaves_no_sample_out(order, steps, tmp_path):
    first, second = (
        {"x": NUMBERED[0][own], "y": NUMBERED[1][own], "batch_size": 2}
        for own in (range(20), order)
    )
    seen, warned = seen_after_resuming(tmp_path, first, second, steps_per_execution=steps)
    assert seen.min() == 1 and seen.max() == 2 and "no sample is left out" in warned[0]


def test_keras_own_shuffle_keeps_its_order_with_no_seed(tmp_path):
    tf.random.set_seed(None)
    data = {"x": NUMBERED[0], "y": NUMBERED[1], "batch_size": 2, "shuffle": True}
    seen, warned = seen_after_resuming(tmp_path, data, data)
    assert set(seen) == {1} and warned == []


def with_unlisted_state():
    steps, generator = tf.Variable(0.0, trainable=False), tf.random.Generator.from_seed(1)
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)

    class Drifting(keras.Sequential):
        def train_step(self, data):
            table.insert(
                "sum", total := tf.reshape(table.lookup("sum"), ()) + generator.uniform(())
            )
            return super().train_step((data[0] + steps.assign_add(0.1) - total / 9, data[1]))

    return Drifting([keras.Input((8,)), layers.Dense(3)])


@pytest.mark.parametrize("hook", ["on_train_batch_end", slow("on_epoch_end")])
def test_state_that_keras_does_not_list_goes_on_too(hook, tmp_path):
    def fit(model, *args):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05), 4.0)
        # Keras's XLA cannot run the table, and the generator's numbers depend on that setting.
        return run(model, *args, validates=False, epochs=3, optimizer=optimizer, jit_compile=False)

    with pytest.raises(SystemExit):
        fit(fresh(with_unlisted_state), tmp_path, Terminate(hook, 2))
    got = fit(fresh(with_unlisted_state), tmp_path)
    assert_close(from_epoch(fit(reference(with_unlisted_state), None), got), got)


IN_A_THREAD = """
    import os, signal, sys, threading, time
    import keras, replicate
    from tests.parts import X, Y, mlp

    def terminate(batch, logs):
        if batch == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)

    model = replicate.to_multi_gpu(mlp, devices=["CPU:0"])
    model.compile("sgd", "mse")
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=terminate)
    given = [stop, keras.callbacks.BackupAndRestore(sys.argv[1])]
    threading.Thread(target=lambda: model.fit(X, Y, 2, callbacks=given, verbose=0)).start()
    time.sleep(100)
"""


def test_a_fit_in_another_thread_is_backed_up_before_the_signal_ends_the_process(tmp_path):
    assert run_python(IN_A_THREAD, tmp_path, check=False).returncode == -signal.SIGTERM
    model = parallelize(mlp, 2)
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_weights)
    model.load_weights(tmp_path / "latest.weights.h5")
    assert model.optimizer.iterations == 3


@pytest.fixture
def handle():
    yield functools.partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def test_a_programs_own_handler_may_end_the_fit_its_own_way(handle, tmp_path):
    model = fresh()
    handle(own := lambda *_: setattr(model, "stop_training", True))
    assert len(run(model, tmp_path, Terminate("on_train_batch_end", 2))[0]["loss"]) == 1
    assert signal.getsignal(signal.SIGTERM) is own


def test_a_programs_own_handler_may_end_a_fit_in_another_thread_too(handle, tmp_path):
    def terminate(batch, logs):
        os.kill(os.getpid(), signal.SIGTERM)
        assert handled.wait(20)

    model, handled = fresh(), threading.Event()
    handle(lambda *_: (setattr(model, "stop_training", True), handled.set()))
    stop = callbacks.LambdaCallback(on_train_batch_end=terminate)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        assert len(threads.submit(run, model, tmp_path, stop).result()[0]["loss"]) == 1


def test_what_a_programs_own_handler_raises_waits_for_the_backup(handle, tmp_path):
    handle(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(fresh(), tmp_path, Terminate("on_train_batch_begin", 2), validates=False)
    assert (tmp_path / "latest.weights.h5").exists()


def test_a_forked_data_loader_can_still_be_terminated(tmp_path):
    def fork(logs):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    run(fresh(), tmp_path, callbacks.LambdaCallback(on_train_begin=fork), epochs=0)


def test_without_a_backup_the_signal_is_left_alone():
    seen = []
    look = callbacks.LambdaCallback(lambda *_: seen.append(signal.getsignal(signal.SIGTERM)))
    resuming.run(fresh(), None, look, epochs=1, validates=False)
    assert seen == [signal.SIG_DFL]


def test_no_iterator_outlives_a_fit_that_has_a_backup(tmp_path):
    """One that waits for the garbage collector keeps its buffers, and may stall a later step."""
    model = fresh()
    gc.collect()
    before = live_iterators()
    gc.disable()
    try:
        run(model, tmp_path, epochs=2)
        assert live_iterators() == before
    finally:
        gc.enable()


def live_iterators():
    return sum(issubclass(type(thing), tf.data.Iterator) for thing in gc.get_objects())
