"""Real worker processes, in a network that has loopback alone."""

import functools
import itertools
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.networks import can_isolate, isolated
from tests import resuming
from tests.cluster import disagreements, jobs
from tests.models import CASES
from tests.parts import X, mlp
from tests.rig import ROOT, assert_close, reference, seeded

pytestmark = [
    pytest.mark.xdist_group("cluster"),
    pytest.mark.skipif(not can_isolate(), reason="needs `unshare -rn`"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@functools.cache
def run(job, folder):
    with (folder / f"{job}.err").open("w") as errors:
        command = isolated(sys.executable, "tests/cluster/start.py", job, folder)
        subprocess.run(command, cwd=ROOT, stderr=errors, check=True)


def results(job, folder):
    run(job, folder)
    files = sorted(folder.glob(f"{job}-*.pickle"))
    assert files, (folder / f"{job}.err").read_text()[-4000:]
    return [pickle.loads(file.read_bytes()) for file in files]


@pytest.fixture
def both(folder):
    """The two workers' results of a scenario. The job starts from the backup of one that died."""

    def find(name):
        results("dies", folder)
        chief, worker = results("healthy", folder)
        return chief[name], worker[name]

    return find


def assert_everywhere(want, got, tolerance=3e-5):
    assert not isinstance(got[0], str), got[0]
    assert_close(want, got[0], tolerance)
    assert_close(*got, 0)


@pytest.mark.parametrize("name", jobs.MODELS)
def test_every_worker_gets_one_devices_result(name, both):
    case = CASES[name]
    assert_everywhere(case.exercise(reference(case.build)), both(name), case.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.MORE_MODELS)
def test_more_models(name, folder):
    case, got = CASES[name], [found[name] for found in results("more_models", folder)]
    assert_everywhere(case.exercise(reference(case.build)), got, case.tolerance)


@pytest.mark.parametrize("scenario", jobs.SAME_AS_PLAIN)
def test_other_ways_to_train(scenario, both):
    assert_everywhere(scenario(lambda build, **_: reference(build)), both(scenario.__name__))


def test_micro_batches(both):
    assert_everywhere(CASES["mlp"].exercise(reference(mlp)), both("micro"))


def test_workers_that_differ_agree_on_shares_and_micro_batches(folder):
    got, shares, counts = zip(*(found["auto"] for found in results("unequal", folder)), strict=True)
    assert_everywhere(jobs.noisy_epochs(reference(jobs.noisy)), got)
    assert shares == ((2, 2, 1),) * 2 and counts[0] == counts[1] > 1


def test_shares_list_the_replicas_of_every_worker(folder):
    found = {
        key: [own[key] for own in results("unequal", folder)]
        for key in ("given", "shards", "too_few")
    }
    assert_everywhere(jobs.noisy_epochs(reference(jobs.noisy)), found["given"])
    batches = [a + b for a, b in zip(*jobs.shard_rows("as_the_devices"), strict=True)]
    assert_everywhere(jobs.train_on(reference(mlp), batches), found["shards"])
    assert all("each of the 3 replicas" in error for error in found["too_few"])


def test_verify(both):
    assert both("verify") == (True, True)


def test_profile_times_a_step_and_leaves_the_weights(both):
    assert_everywhere((True, reference(mlp).get_weights()), both("profile"))


def test_the_workers_draw_one_devices_numbers(both):
    want = seeded(jobs.dropout)()(np.ones((3, 64)), training=True)
    assert_close((want, want), both("dropout"), 0)


@pytest.mark.parametrize("name", jobs.SHARDS)
def test_shards_make_up_one_batch_and_lose_no_row(name, both):
    batches = [a + b for a, b in itertools.zip_longest(*jobs.shard_rows(name), fillvalue=[])]
    assert_everywhere(jobs.train_on(reference(mlp), batches), both(name))


@pytest.mark.parametrize(("name", "count"), list(zip(jobs.SHARDS, (2, 1), strict=True)))
def test_shards_log_each_outputs_loss_as_one_device_does(name, count, folder):
    batches = [a + b for a, b in itertools.zip_longest(*jobs.shard_rows(name), fillvalue=[])]
    want = jobs.logs_of_each_output(reference(jobs.two_outputs), batches, count)
    assert_everywhere(want, [found[name] for found in results("outputs_of_shards", folder)])


def test_no_worker_makes_room_for_the_inputs_of_the_others(both):
    assert both("blanks") == (([True, True], []),) * 2


def test_a_shard_is_predicted_where_it_is(both):
    want = reference(mlp).predict(X, verbose=0)
    assert_close((want[0::2], want[1::2]), both("own_shard"))


def test_only_the_chief_prints_and_writes(both, folder):
    weights, _ = both("files")
    written = {path.name for path in (folder / "files-0").iterdir()}
    assert written == {"board", "checkpoint.keras", "log.csv", "saved.weights.h5"}
    assert list((folder / "files-1").iterdir()) == []
    assert "early stopping" in (folder / "healthy-0.out").read_text()
    assert (folder / "healthy-1.out").read_text() == ""
    loaded = keras.saving.load_model(folder / "files-0/checkpoint.keras")
    assert_close(weights, loaded.get_weights(), 0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("other_batches", "different batches"),
        ("other_models", "'units': 5"),
        ("other_options", "'sync_batch_norm': True"),
        ("other_calls", "out of step"),
        ("other_sums", "a sum of 10 numbers"),
        *((cause, cause) for cause in disagreements.REFUSED),
    ],
)
def test_workers_that_disagree_all_stop_and_say_why(name, cause, both):
    for error in both(name):
        assert isinstance(error, str) and "Error: The workers " in error and cause in error


@pytest.mark.parametrize("name", disagreements.ALLOWED)
def test_differences_that_leave_one_model_do_not_stop_the_job(name, both):
    (warned, chiefs), (_, workers) = both(name)
    cause = disagreements.ALLOWED[name][0]
    assert [cause in message for message in warned] == [True] * bool(cause)
    assert_close(chiefs, workers, 0)


def test_a_save_is_whole_when_any_worker_returns_from_it(both):
    assert both("saved") == (([1, 2], True),) * 2


def test_a_save_that_fails_on_the_chief_fails_on_all(both):
    chiefs, workers = both("not_saved")
    assert chiefs == "OSError: The disk is full"
    assert workers.startswith("OSError: chief 0") and workers.endswith(chiefs)


def test_the_chiefs_weights_arrive_in_pieces(both):
    for values, share in both("spare_memory"):
        assert values == [1] and share < 0.25


def test_a_sigterm_during_validation_stops_all_and_loses_nothing(both):
    stops, got = zip(*both("preempted"), strict=True)
    want = resuming.run(reference(disagreements.linear()), None, *resuming.with_memory())
    assert stops == ((143, 15),) * 2
    assert_everywhere(resuming.from_epoch(want, got[0]), got)


def test_shards_resume_where_they_stopped_though_one_had_run_out(both):
    stops, got = zip(*both("preempted_shards"), strict=True)
    rows = [a + b for a, b in itertools.zip_longest(*jobs.shard_rows("uneven"), fillvalue=[])]
    # Older versions of Keras count the step that finds no batch, unless they know the length.
    data = jobs.batches_of(rows).apply(tf.data.experimental.assert_cardinality(len(rows)))
    options = {"data": {"x": data}, "validates": False}
    want = resuming.run(reference(disagreements.linear()), None, **options)
    assert stops == ((143, 11),) * 2
    assert_everywhere(resuming.from_epoch(want, got[0]), got)


@pytest.mark.parametrize("job", ["dies", "freezes"])
def test_a_lost_peer_is_named_and_the_checkpoint_stays_whole(job, folder):
    assert "ConnectionError: Lost worker 0 (127.0.0.1:2222)" in results(job, folder)[0]["error"]
    assert int(keras.saving.load_model(folder / "last.keras").optimizer.iterations) == 6


def test_backup_and_restore_resumes_the_job(both):
    _, weights = jobs.four_epochs(reference(mlp))
    assert_everywhere(([2, 3], weights), both("resumed"))


def test_a_peer_that_never_starts_is_named():
    config = (
        '{"cluster": {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}, "task": {"type": "worker"}}'
    )
    code = "import replicate; replicate.join_cluster(timeout=1)"
    command = isolated("env", f"TF_CONFIG={config}", sys.executable, "-c", code)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert "TimeoutError: After 1 s, no answer from worker 1 (127.0.0.1:2223)" in done.stderr
