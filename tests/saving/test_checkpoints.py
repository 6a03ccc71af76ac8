"""Files, pickles and copies."""

import copy
import json
import os
import pickle
import shutil
import signal
import uuid
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from tests.parts import X, Y, around, mlp, stack
from tests.rig import HOST, assert_close, devices_of, on, pair, parallelize, run_python

OLD_FILES = Path(__file__).parents[1] / "data"


def stepped(model, steps=2):
    model.compile("rmsprop", keras.losses.MeanSquaredError())
    for _ in range(steps):
        model.train_on_batch(X, Y)
    return model


def test_every_format_opens_without_this_library(tmp_path):
    parallel = stepped(parallelize(mlp))
    parallel.save(tmp_path / "model.keras")
    parallel.save(tmp_path / "model.h5")
    keras.saving.save_model(parallel, tmp_path / "function.keras")
    parallel.save_weights(tmp_path / "model.weights.h5")
    parallel.export(tmp_path / "exported", verbose=False)
    np.savez(tmp_path / "want.npz", x=X, y=parallel.predict(X, verbose=0))
    run_python(
        """
        import sys
        sys.modules["replicate"] = None
        import keras, numpy as np, tensorflow as tf
        want = np.load("want.npz")
        models = [keras.saving.load_model(f) for f in ("model.keras", "model.h5", "function.keras")]
        models.append(keras.models.clone_model(models[0]))
        models[-1].load_weights("model.weights.h5")
        exported = tf.saved_model.load("exported")
        for model in (*models, exported.serve):
            np.testing.assert_allclose(model(want["x"]), want["y"], atol=1e-5)
        assert int(models[0].optimizer.iterations) == 2
        """,
        cwd=tmp_path,
    )


def test_weights_go_both_ways(tmp_path):
    plain, parallel, path = mlp(), parallelize(mlp), tmp_path / "model.weights.h5"
    for source, target in ((parallel, mlp()), (plain, parallel)):
        source.save_weights(path)
        target.load_weights(path)
        assert_close(source.get_weights(), target.get_weights(), 0)


@pytest.mark.parametrize("compile_first", [True, False])
def test_tensorflows_checkpoints_go_both_ways(tmp_path, compile_first):
    for source, target in ((parallelize(mlp), mlp()), (mlp(), parallelize(mlp))):
        path = tf.train.Checkpoint(model=stepped(source)).write(tmp_path / "step")
        status = tf.train.Checkpoint(model=stepped(target, 1) if compile_first else target).read(
            path
        )
        assert_close(source.get_weights(), target.get_weights(), 0)
        if not compile_first:
            target.compile("rmsprop", "mse")
        assert target.optimizer.iterations == 2
        status.expect_partial()


def test_tensorflows_saved_model_is_the_templates(tmp_path):
    parallel = stepped(parallelize(mlp))
    tf.saved_model.save(parallel, tmp_path)
    assert b"replica_0" not in (tmp_path / "saved_model.pb").read_bytes()
    (outputs,) = (
        tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(X)).values()
    )
    assert_close(parallel(X), outputs)


def test_resuming_on_other_devices_is_as_unbroken_training(tmp_path):
    plain, parallel = pair(mlp)
    stepped(parallel).save(tmp_path / "model.keras")
    resumed = replicate.load_model(tmp_path / "model.keras", **on(3))
    assert_close(parallel.optimizer.variables, resumed.optimizer.variables, 0)
    resumed.train_on_batch(X, Y)
    assert_close(stepped(plain, 3).get_weights(), resumed.get_weights())
    assert devices_of(resumed.variables + resumed.optimizer.variables) == {HOST}


def test_safe_mode_is_kept(tmp_path):
    parallelize(lambda: around(layers.Lambda(lambda x: x * 2, (6,)))).save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="safe_mode"):
        replicate.load_model(tmp_path / "m.keras", **on())
    assert replicate.load_model(tmp_path / "m.keras", safe_mode=False, **on())(X).shape == Y.shape


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_parallel_and_independent(duplicate):
    parallel = stepped(parallelize(mlp, 3))
    twin, before = duplicate(parallel), parallel.get_weights()
    twin.train_on_batch(X, Y)
    assert_close(before, parallel.get_weights(), 0)
    parallel.train_on_batch(X, Y)
    assert_close(parallel.get_weights(), twin.get_weights())
    assert len(twin.replicas) == 3 and devices_of(twin.variables) == {HOST}


def test_config_is_the_templates():
    parallel = parallelize(mlp)
    assert copy.deepcopy(parallel.get_config()) == parallel.template.get_config()
    assert json.loads(parallel.to_json()) == json.loads(parallel.template.to_json())


def test_full_disk_and_kill_leave_the_earlier_files_whole(tmp_path):
    done = run_python(
        """
        import os, resource, signal, sys
        import keras, numpy as np, replicate
        os.chdir(sys.argv[1])
        template = keras.Sequential([keras.Input((300,)), keras.layers.Dense(300)])
        model = replicate.to_multi_gpu(template, devices=["CPU:0"])
        model.save("model.keras")
        model.save_weights("model.weights.h5")
        np.save("kernel.npy", model.get_weights()[0])
        model.set_weights([weight + 1 for weight in model.get_weights()])

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            model.save("model.keras")
        except OSError:
            print(sorted(os.listdir()), flush=True)
        template.layers[0].save_own_variables = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        model.save_weights("model.weights.h5")
        """,
        tmp_path,
        check=False,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stdout.strip() == "['kernel.npy', 'model.keras', 'model.weights.h5']"
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(np.load(tmp_path / "kernel.npy"), model.get_weights()[0], 0)
    model.load_weights(tmp_path / "model.weights.h5")
    assert_close(np.load(tmp_path / "kernel.npy"), model.get_weights()[0], 0)


def test_saving_again_keeps_links_and_neighbours(tmp_path):
    parallel = parallelize(mlp)
    (tmp_path / "latest.keras").symlink_to(tmp_path / "real.keras")
    parallel.save(tmp_path / "latest.keras")
    assert (tmp_path / "latest.keras").is_symlink() and (tmp_path / "real.keras").is_file()
    for _ in range(2):
        parallel.export(tmp_path, verbose=False)
    exported = tf.saved_model.load(tmp_path)
    assert_close(parallel(X), exported.serve(X))
    assert (tmp_path / "real.keras").is_file()


def old_template(suffix=""):
    return stack(
        (5, 4),
        layers.Conv1D(4, 2, name=f"conv{suffix}"),
        layers.BatchNormalization(name=f"norm{suffix}"),
        layers.Flatten(),
        layers.Dense(3, name=f"out{suffix}"),
    )


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("old_parallel", ""), ("old_parallel", "_renamed"), ("old_parallel_frozen", "_f")],
)
def test_files_of_the_old_multi_gpu_model_load(name, suffix):
    parallel, want = parallelize(old_template(suffix)), np.load(OLD_FILES / f"{name}.npz")
    parallel.load_weights(OLD_FILES / f"{name}.h5")
    assert_close(want["y"], parallel.template(want["x"]))


def test_old_file_by_name_lists_what_it_could_not_restore():
    template = old_template()
    template.layers[-1].name = "head"
    parallel, before = parallelize(template), template.get_weights()
    with pytest.raises(ValueError, match=r"'head' expects.*found nothing"):
        parallel.load_weights(OLD_FILES / "old_parallel.h5", by_name=True)
    assert_close(before, template.get_weights(), 0)


def test_old_file_that_points_into_another_file_is_refused(tmp_path):
    path = shutil.copy(OLD_FILES / "old_parallel.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        name = next(iter(file))
        del file[name]
        file[name] = h5py.ExternalLink(OLD_FILES / "old_parallel.h5", name)
    with pytest.raises(ValueError, match="stored in the file"):
        parallelize(old_template()).load_weights(path)


def test_a_save_removes_the_drafts_of_killed_ones(tmp_path):
    killed = """
        import os, signal, sys
        from replicate.saving.checkpoints import save_atomically
        save_atomically(lambda _: os.kill(os.getpid(), signal.SIGKILL), sys.argv[1])
    """
    run_python(killed, tmp_path / "model.keras", check=False)
    assert [path.name[:8] for path in tmp_path.iterdir()] == [".saving-"]
    parallelize(mlp).save(tmp_path / "model.keras")
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]


class Failing(layers.Identity):
    fails = False

    def save_own_variables(self, store):
        if self.fails:
            raise ZeroDivisionError


@pytest.mark.parametrize("folder", ["local", "remote"])
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
@pytest.mark.parametrize("of_template", [False, True])
def test_a_checkpoint_that_fails_leaves_the_earlier_one(of_template, name, folder, tmp_path):
    folder = f"ram://{uuid.uuid4()}" if folder == "remote" else str(tmp_path)
    parallel, path = stepped(parallelize(around(Failing()), 2)), f"{folder}/{name}"
    callback = keras.callbacks.ModelCheckpoint(path, save_weights_only="weights" in name)
    callback.set_model(parallel.template if of_template else parallel)
    callback.on_epoch_end(0, {})
    saved = tf.io.read_file(path).numpy()
    parallel.layers[1].fails = True
    with pytest.raises(ZeroDivisionError):
        callback.on_epoch_end(1, {})
    assert tf.io.read_file(path).numpy() == saved and len(saved) > 1000
    assert [os.path.basename(each) for each in tf.io.gfile.listdir(folder)] == [name]


@pytest.mark.parametrize("answer", ["n", "y"])
def test_a_remote_file_is_overwritten_only_if_the_user_agrees(answer, monkeypatch):
    tf.io.write_file(path := f"ram://{uuid.uuid4()}/model.keras", "earlier")
    monkeypatch.setattr("builtins.input", lambda prompt: answer)
    parallelize(mlp, 2).save(path, overwrite=False)
    assert (tf.io.read_file(path).numpy() == b"earlier") == (answer == "n")


@pytest.mark.parametrize("name", ["model.h5", "model.weights.h5"])
def test_a_disk_without_room_is_found_before_hdf5_writes(name, tmp_path, monkeypatch):
    parallel = stepped(parallelize(around(layers.Dense(300)), 2))
    save = parallel.save_weights if "weights" in name else parallel.save
    save(path := tmp_path / name)
    usage = shutil.disk_usage(tmp_path)._replace(free=path.stat().st_size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(OSError, match=rf"No space left.*{name}.*earlier file is whole"):
        save(path)


def test_a_trained_variable_that_the_file_lacks_is_named(tmp_path):
    parallel = parallelize(mlp, 2)
    parallel.compile("adam", "mse")
    parallel.optimizer.build([*parallel.trainable_weights, keras.Variable(1.0, name="temperature")])
    with pytest.warns(replicate.ReplicateWarning, match="'temperature', so the saved file") as told:
        parallel.save_weights(tmp_path / "model.weights.h5")
    assert [each.filename for each in told] == [__file__]


def test_a_saved_choice_of_no_xla_is_kept(tmp_path):
    model = mlp()
    model.compile("sgd", "mse", jit_compile=False)
    model.save(tmp_path / "model.keras")
    assert replicate.load_model(tmp_path / "model.keras", **on(2))._steps.jit_compile is False
