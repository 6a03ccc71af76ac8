"""Programs written against a release keep working, and what they saved still opens."""

import inspect
import pickle
import shutil

import keras
import numpy as np
import pytest

import replicate
import replicate.dask
from tests.data.make_format_1 import compiled, fit
from tests.data.make_mid_epoch_backup import callbacks
from tests.parts import floats
from tests.rig import HOST, KERAS, ROOT, assert_close, devices_of, needs_gpus, on

FORMAT_1 = ROOT / "tests/data/format_1"
# A later release may add to the end of these, with defaults, and may change nothing else.
RELEASED = {
    "join_cluster": "*, sharded=False, timeout=300, slurm=False",
    "load_model": "path, gpus=None, *, custom_objects=None, compile=True, safe_mode=True, "
    "**options",
    "multi_gpu_model": "model, gpus=None, cpu_merge=True, cpu_relocation=False",
    "estimate_memory": "parallel, x, y=None",
    "profile": "parallel, x, y=None, batch_size=None",
    "simulate_gpus": "n, *, memory_limit=1024",
    "to_multi_gpu": "model, gpus=None, *, devices=None, weights_device='CPU:0', batch_size=None, "
    "sync_batch_norm=None, stages=None, micro_batches=None, recompute=False, strict=False",
    "verify": "parallel, x, y=None, sample_weight=None",
    "dask.dataset": "x, y=None, sample_weight=None, *, batch_size=32, shuffle=None, seed=None, "
    "chunks_at_once=2, drop_remainder=False",
    "dask.fit": "client, model_fn, x, y=None, sample_weight=None, *, batch_size=32, shuffle=True, "
    "seed=None, chunks_at_once=2, drop_remainder=False, timeout=300, **options",
    "dask.predict": "model, data, *, batch_size=256, custom_objects=None",
}
needs_the_keras_that_saved = pytest.mark.skipif(
    KERAS < (3, 16), reason="Keras does not open the configurations of a later Keras"
)


@pytest.mark.parametrize("name", RELEASED)
def test_released_signatures(name):
    function = replicate
    for part in name.split("."):
        function = getattr(function, part)
    now = inspect.signature(function).parameters
    released = inspect.signature(eval(f"lambda {RELEASED[name]}: None")).parameters
    for position, (key, old) in enumerate(released.items()):
        assert (now[key].kind, now[key].default) == (old.kind, old.default)
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[position] == key
    assert all(now[key].default is not inspect.Parameter.empty for key in now.keys() - released)


def test_what_is_exported_is_listed_above():
    exported = replicate.__all__ + [f"dask.{name}" for name in replicate.dask.__all__]
    assert set(exported) == {*RELEASED, "ReplicateWarning"}


def arrays(name):
    return list(np.load(FORMAT_1 / f"{name}.npz").values())


def assert_whole_and_trains_on(model):
    state = model.weights + model.optimizer.variables
    assert_close(arrays("saved"), state, 0)
    fit(model, 1)
    assert_close(arrays("an_epoch_later"), model.get_weights())
    assert devices_of(state) == {HOST}


@needs_the_keras_that_saved
def test_keras_file():
    path = FORMAT_1 / "model.keras"
    assert_whole_and_trains_on(replicate.load_model(path, **on(3), sync_batch_norm=True))


def test_weights_file():
    model = compiled(**on(2))
    model.optimizer.build(model.trainable_weights)
    model.load_weights(FORMAT_1 / "model.weights.h5")
    assert_whole_and_trains_on(model)


@needs_gpus
@needs_the_keras_that_saved
def test_pickle():
    model, lines = pickle.loads((FORMAT_1 / "parallel.pickle").read_bytes()), []
    assert_whole_and_trains_on(model)
    model.summary(print_fn=lines.append)
    assert "GPU:0, GPU:1: 8 of 8 rows, in 2 micro-batches" in lines[-1]


@needs_gpus
@needs_the_keras_that_saved
def test_a_pickle_with_spread_weights():
    model = pickle.loads((ROOT / "tests/data/format_2.pickle").read_bytes())
    assert_close(arrays("saved"), model.weights + model.optimizer.variables)
    fit(model, 1)
    assert_close(arrays("an_epoch_later"), model.get_weights())
    assert devices_of(model.trainable_weights) == {"GPU:0", "GPU:1"}
    assert model.__reduce__()[1][1]["strict"] is True


def test_backup(tmp_path):
    backup = keras.callbacks.BackupAndRestore(shutil.copytree(FORMAT_1 / "backup", tmp_path / "b"))
    model = compiled(**on(2))
    assert fit(model, 3, backup).epoch == [2]
    assert_close(arrays("an_epoch_later"), model.get_weights())


@needs_gpus
@needs_the_keras_that_saved
def test_a_pickle_that_chooses_its_settings():
    model = pickle.loads((ROOT / "tests/data/format_3/parallel.pickle").read_bytes())
    assert_close(arrays("saved"), model.weights + model.optimizer.variables)
    fit(model, 1)
    assert_close(arrays("an_epoch_later"), model.get_weights())
    assert model.__reduce__()[1][1]["auto"] is True


@needs_gpus
@needs_the_keras_that_saved
def test_a_pickle_of_the_earlier_default_still_normalises_each_slice():
    model = pickle.loads((ROOT / "tests/data/format_4/parallel.pickle").read_bytes())
    x = floats(*model.input_shape[1:], rows=8)
    halves = [model.template(half, training=True) for half in np.split(x, 2)]
    assert_close(np.concatenate(halves), model(x, training=True))


@needs_gpus
@needs_the_keras_that_saved
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("format_5", "GPU:0: 16 of 32 rows, in 2 micro-batches"),
        ("format_6", "GPU:0: 24 of 32 rows"),
    ],
)
def test_a_pickle_keeps_its_micro_batches_and_shares(name, rows):
    model, lines = pickle.loads((ROOT / "tests/data" / name / "parallel.pickle").read_bytes()), []
    model.compile("sgd", "mse")
    model.train_on_batch(x := floats(*model.input_shape[1:], rows=32), model.template(x))
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert rows in lines[-1]
    assert model.__reduce__()[1][1]["auto_micro_batches"] == (name == "format_6")


@pytest.mark.parametrize("name", ["mid_epoch_backup", "format_3/backup", "format_4/backup"])
def test_a_backup_from_the_middle_of_an_epoch(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "old")
    resumed, unbroken = compiled(**on(2)), compiled(**on(2))
    got, want = fit(resumed, 3, *callbacks(folder)), fit(unbroken, 3, *callbacks(tmp_path / "new"))
    assert_close(want.history["loss"][1:], got.history["loss"])
    assert_close(unbroken.get_weights(), resumed.get_weights())
