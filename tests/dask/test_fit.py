import json
import subprocess
import sys

import pytest

from benchmarks.networks import can_isolate, isolated
from tests.rig import ROOT, assert_close, needs_emulation

pytestmark = [
    pytest.mark.xdist_group("dask_fit"),
    pytest.mark.skipif(not can_isolate(), reason="needs `unshare -rn`"),
]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    path = tmp_path_factory.mktemp("dask") / "found.json"
    command = isolated(sys.executable, "tests/cluster/dask_job.py", path)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(path.read_text())


def test_the_history_weights_and_optimizer_are_one_devices(found):
    assert_close(found["want"], found["got"])


def test_a_failure_comes_with_the_workers_traceback(found):
    assert "in broken_on_one_worker" in found["error"]
    assert "KeyError: 'no such column'" in found["error"]


def test_no_process_is_left_behind(found):
    assert found["left"] == [0, 0]


@pytest.mark.slow
@needs_emulation
def test_predicting_workers_divide_the_gpus_that_they_share_and_grow_into_them():
    command = isolated(sys.executable, "tests/cluster/dask_gpus_job.py", "0,1", "0,1", "3,2")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads(done.stdout) == [[["0", True]], [["1", True]], [["2", True], ["3", True]]]
