"""A process that works alone, beside a chief that runs the same script."""

import json

import keras
import pytest

import replicate
from replicate.saving import file_claims
from tests.parts import X, Y, mlp
from tests.resuming import Terminate
from tests.rig import assert_close, parallelize

CLUSTER = {"chief": ["a:1"], "worker": ["b:1"], "evaluator": ["c:1"]}
ALONE = {
    "evaluator-0": {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": "evaluator"}})},
    "task-3": {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"},
}


def become(role, monkeypatch):
    for name, value in ALONE[role].items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match="alone"):
        replicate.join_cluster()


def weights_in(path):
    model = mlp()
    model.load_weights(path)
    return model.get_weights()


@pytest.mark.parametrize("role", ALONE)
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_it_keeps_the_chiefs_file_and_loses_none_of_its_own(role, name, tmp_path, monkeypatch):
    chiefs, own = parallelize(mlp, 2), parallelize(mlp, 2)
    method = "save" if name.endswith(".keras") else "save_weights"
    getattr(chiefs, method)(tmp_path / name)
    become(role, monkeypatch)
    with pytest.raises(FileExistsError, match=f"saved to .*{role}/{name} instead"):
        getattr(own, method)(tmp_path / name)
    assert_close(chiefs.get_weights(), weights_in(tmp_path / name), 0)
    assert_close(own.get_weights(), weights_in(tmp_path / role / name), 0)


def test_it_saves_over_its_own_file_until_the_chief_takes_that_path(tmp_path, monkeypatch):
    become("task-3", monkeypatch)
    path = tmp_path / "model.weights.h5"
    for model in parallelize(mlp, 2), parallelize(mlp, 2):
        model.save_weights(path)
        assert_close(model.get_weights(), weights_in(path), 0)
    file_claims.act_as(file_claims.CHIEF)
    model.save_weights(path)
    become("task-3", monkeypatch)
    with pytest.raises(FileExistsError):
        model.save_weights(path)


def test_it_neither_resumes_nor_deletes_anothers_backup(tmp_path, monkeypatch):
    def fit(*extra):
        model = parallelize(mlp, 2)
        model.compile("sgd", "mse")
        given = [keras.callbacks.BackupAndRestore(tmp_path / "backup"), *extra]
        model.fit(X, Y, batch_size=8, epochs=2, callbacks=given, verbose=0)

    with pytest.raises(SystemExit):
        fit(Terminate("on_train_batch_end", 1))
    before = {path: path.read_bytes() for path in (tmp_path / "backup").iterdir()}
    become("evaluator-0", monkeypatch)
    with pytest.raises(OSError, match="belongs to the cluster"):
        fit()
    assert before == {path: path.read_bytes() for path in (tmp_path / "backup").iterdir()}
