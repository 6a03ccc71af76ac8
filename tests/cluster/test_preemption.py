"""Real processes, stopped by real signals. `TRIALS=20` makes the random ones a longer test."""

import contextlib
import functools
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time

import keras
import pytest

from benchmarks.networks import can_isolate, isolated
from tests.cluster import long_run
from tests.parts import mlp
from tests.resuming import from_epoch
from tests.rig import ROOT, assert_close, reference, slow

pytestmark = pytest.mark.skipif(not can_isolate(), reason="needs `unshare -rn`")
TRIALS, STEPS = int(os.environ.get("TRIALS", 2)), 20


@contextlib.contextmanager
def launched(workers, *arguments, script="tests/cluster/long_run.py", options=(), **environment):
    launcher = ["-m", "replicate.launch", "-w", workers, *options] if workers > 1 else []
    command = isolated(sys.executable, *launcher, script, *arguments)
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, start_new_session=True
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(workers, *folders, **environment):
    with launched(workers, *folders, **environment) as process:
        return process.wait(300)


def steps(folder, worker=0):
    """Each step that was taken, after the process that took it."""
    path = folder / f"steps-{worker}"
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


@functools.cache
def unbroken():
    return long_run.job(reference(mlp), None)


def assert_as_unbroken(folder):
    results = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("result-*"))]
    assert results and not (folder / "backup").exists()
    for got in results:
        assert_close(from_epoch(unbroken(), got), got)


def test_all_stop_when_one_is_terminated_and_another_number_go_on(tmp_path):
    assert finish(2, tmp_path, STRIKE="1:12") == 143
    assert steps(tmp_path, 0)[-1][1] == steps(tmp_path, 1)[-1][1] == 13
    assert finish(1, tmp_path) == 0
    assert [step for _, step in steps(tmp_path)] == list(range(1, STEPS + 1))
    assert_as_unbroken(tmp_path)


@pytest.mark.slow
def test_a_backup_that_a_cluster_wrote_in_format_3_resumes(tmp_path):
    """At commit e7b5b21, two workers of `long_run.py` wrote it, with `STRIKE=1:12`."""
    shutil.copytree(ROOT / "tests/data/format_3/cluster_backup", tmp_path / "backup")
    assert finish(2, tmp_path) == 0
    assert [step for _, step in steps(tmp_path)] == list(range(14, STEPS + 1))
    assert_as_unbroken(tmp_path)


def test_the_launcher_starts_a_failed_job_again(tmp_path):
    assert finish(2, tmp_path, options=["--max-restarts", 1], CRASH="1:12") == 0
    assert len({process for process, _ in steps(tmp_path)}) == 2
    assert_as_unbroken(tmp_path)


@pytest.mark.parametrize(("code", "starts"), [(3, 3), slow(143, 1)])
def test_restarts_are_counted_and_a_sigterm_is_no_failure(code, starts, tmp_path):
    (script := tmp_path / "fails.py").write_text(
        f"import sys\nopen(sys.argv[1], 'a').write('x')\nsys.exit({code})\n"
    )
    command = "-m", "replicate.launch", "-w", "1", "--max-restarts", "2", script, tmp_path / "log"
    assert subprocess.run([sys.executable, *command], cwd=ROOT).returncode == code
    assert (tmp_path / "log").read_text() == "x" * starts


@pytest.mark.slow
def test_every_worker_is_told_of_a_damaged_backup_at_once(tmp_path, capfd):
    (backup := tmp_path / "backup").mkdir()
    (backup / "latest.weights.h5").write_text("damaged")
    (script := tmp_path / "catches.py").write_text(
        "from tests.cluster import long_run\n"
        "try:\n    long_run.main()\nexcept OSError as error:\n    print('Caught:', error)\n"
    )
    assert finish(2, tmp_path, script=script) == 0
    assert capfd.readouterr().out.count(f"Caught: The backup {backup}/latest.weights.h5 is") == 2


@pytest.mark.parametrize(("seconds", "grace", "is_done"), [(1, 60, True), slow(60, 1, False)])
def test_the_launcher_passes_the_signal_on_and_waits(seconds, grace, is_done, tmp_path):
    (script := tmp_path / "slow.py").write_text(
        "import os, pathlib, signal, sys, time\n"
        "note = lambda name: pathlib.Path(sys.argv[1], f'{name}-{os.getpid()}').touch()\n"
        f"leave = lambda *_: (time.sleep({seconds}), note('done'), sys.exit(143))\n"
        "signal.signal(signal.SIGTERM, leave)\n"
        "note('ready'), time.sleep(100)\n"
    )
    with launched(2, tmp_path, script=script, options=["--grace", grace]) as process:
        wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2, process)
        process.terminate()
        assert process.wait(30) == (143 if is_done else 137)
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    assert len(list(tmp_path.glob("done-*"))) == 2 * is_done


def trials(root, strike):
    """Each start finishes the last trial's job, and is then struck in a new one."""
    chance, last = random.Random(0), []
    for trial in range(TRIALS):
        (folder := root / str(trial)).mkdir()
        with launched(chance.choice([1, 2, 2, 3]), *last, folder, PAUSE="0.02") as process:
            strike(process, folder, chance)
        yield from last
        last = [folder]
    assert finish(2, *last) == 0
    yield from last


@pytest.mark.slow
def test_sigterm_at_random_moments(tmp_path):
    def strike(process, folder, chance):
        turn = chance.randint(1, STEPS - 4)
        wait_for(lambda: len(steps(folder)) >= turn, process)
        time.sleep(chance.uniform(0, 0.06))
        workers = [steps(folder, i)[0][0] for i in range(3) if steps(folder, i)]
        os.kill(chance.choice([process.pid, *workers]), signal.SIGTERM)
        assert process.wait(100) == 143

    for folder in trials(tmp_path, strike):
        assert [step for _, step in steps(folder)] == list(range(1, STEPS + 1))
        assert_as_unbroken(folder)


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path):
    def strike(process, folder, chance):
        backup, turn = folder / "backup", chance.randint(6, 14)
        wait_for(lambda: len(steps(folder)) >= turn, process)
        if chance.random() < 0.5:  # few moments fall inside a write by chance
            wait_for(lambda: list(backup.glob(".saving-*")), process)
        time.sleep(chance.uniform(0, 0.05))
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"Killed after step {len(steps(folder))}: {sorted(os.listdir(backup))}")
        plain = reference(mlp)
        plain.compile(keras.optimizers.Adam(), "mse")
        plain.optimizer.build(plain.trainable_weights)
        plain.load_weights(backup / "latest.weights.h5")
        assert int(plain.optimizer.iterations) in (5, 10, 15)
        assert json.loads((backup / "training_metadata.json").read_text())["epoch"] in (1, 2, 3)

    for folder in trials(tmp_path, strike):
        assert_as_unbroken(folder)
