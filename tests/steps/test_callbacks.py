"""Every stock callback does with a parallel model what it does with a plain one."""

import inspect
import json
from unittest import mock

import keras
import numpy as np
import pytest
from keras import callbacks

from tests.parts import X, Y, mlp, stack
from tests.rig import HOST, assert_close, devices_of, pair, parallelize, seeded

MAKERS = {
    "BackupAndRestore": lambda folder: callbacks.BackupAndRestore(folder / "backup"),
    "CSVLogger": lambda folder: callbacks.CSVLogger(folder / "log.csv"),
    "EarlyStopping": lambda _: callbacks.EarlyStopping(min_delta=9, restore_best_weights=True),
    "History": lambda _: callbacks.History(),
    "LambdaCallback": lambda folder: callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (folder / str(batch)).touch()
    ),
    "LearningRateScheduler": lambda _: callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
    "ModelCheckpoint": lambda folder: callbacks.ModelCheckpoint(
        folder / "{epoch}.weights.h5", save_weights_only=True
    ),
    "ProgbarLogger": lambda _: callbacks.ProgbarLogger(),
    "ReduceLROnPlateau": lambda _: callbacks.ReduceLROnPlateau(min_delta=9, patience=1),
    "SwapEMAWeights": lambda _: callbacks.SwapEMAWeights(swap_on_epoch=True),
    "TensorBoard": lambda folder: callbacks.TensorBoard(folder, histogram_freq=1, update_freq=1),
    "TerminateOnNaN": lambda _: callbacks.TerminateOnNaN(),
}
TESTED_APART = ["OrbaxCheckpoint", "RemoteMonitor"]


def fit(model, *given, epochs=3):
    model.compile(keras.optimizers.Adam(0.01, use_ema=True), "mse")
    data = {"batch_size": 11, "validation_data": (X, Y), "shuffle": False, "verbose": 0}
    return model.fit(X, Y, epochs=epochs, callbacks=list(given), **data).history


def test_the_list_knows_every_callback():
    public = {name for name, _ in inspect.getmembers(callbacks, inspect.isclass)}
    assert public <= {*MAKERS, *TESTED_APART, "Callback", "CallbackList"}


@pytest.mark.parametrize("name", MAKERS)
def test_callback(name, tmp_path_factory):
    results, files = [], []
    for model in pair(lambda: stack((8,), keras.layers.Dense(3)), 2):
        folder = tmp_path_factory.mktemp("run")
        results.append((fit(model, MAKERS[name](folder)), model.get_weights()))
        files.append(sorted(path.name for path in folder.iterdir()))
    assert_close(*results)
    assert files[0] == files[1]


def test_remote_monitor():
    with mock.patch("requests.post") as post:
        history = fit(parallelize(mlp, 2), callbacks.RemoteMonitor(), epochs=1)
    assert_close(history["loss"][0], json.loads(post.call_args.args[1]["data"])["loss"])


def test_orbax_checkpoint(tmp_path):
    pytest.importorskip("orbax.checkpoint", reason="`make test-hub` installs it, with JAX")

    def build():  # Plain Keras 3.15 does not restore a Sequential's weights from Orbax.
        inputs = keras.Input((8,))
        return keras.Model(inputs, keras.layers.Dense(3)(inputs))

    folders = [str(tmp_path / name) for name in ("plain", "parallel")]
    for model, folder in zip(pair(build, 2), folders, strict=True):
        fit(model, callbacks.OrbaxCheckpoint(folder, save_on_background=False), epochs=1)
    assert_close(*(keras.saving.load_model(folder).get_weights() for folder in folders))


def test_backup_resumes_on_another_number_of_devices(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def backup():
        return callbacks.BackupAndRestore(tmp_path / "backup")

    plain, first = pair(mlp, 2)
    want = fit(plain)
    with pytest.raises(InterruptedError):
        fit(first, backup(), callbacks.LambdaCallback(on_epoch_begin=crash))
    second = parallelize(seeded(mlp), 3)
    assert_close(want["loss"][2:], fit(second, backup())["loss"])
    assert_close(plain.optimizer.variables, second.optimizer.variables)
    assert devices_of(second.optimizer.variables) == {HOST}
    assert np.asarray(second.optimizer.iterations) == 6
