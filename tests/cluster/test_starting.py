"""Each way to start real workers, run by an ordinary user, and what it leaves open."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.networks import can_isolate, isolated, linked
from tests.cluster import short_run
from tests.parts import mlp
from tests.rig import ROOT, assert_close, needs_emulation, reference

pytestmark = [needs_emulation, pytest.mark.skipif(not can_isolate(), reason="needs `unshare -rn`")]
SCRIPT, MPIEXEC = "tests/cluster/short_run.py", Path(sys.executable).with_name("mpiexec")
# Nothing may go through a proxy, and this one does not exist.
PROXIES = {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9", "no_proxy": ""}


def watched(folder, *command):
    return sys.executable, "tests/cluster/watched.py", folder, *command


def run(command, check=True, **environment):
    environment |= {"PYTHONPATH": str(ROOT), "FAKEGPU_COUNT": "4", **PROXIES}
    options = {"cwd": ROOT, "env": os.environ | environment, "text": True, "timeout": 400}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert not check or done.returncode == 0, done.stdout[-4000:]
    return done


def checked_results(folder, count):
    found = [pickle.loads((folder / f"result-{i}").read_bytes()) for i in range(count)]
    assert_close([short_run.job(reference(mlp))] * count, [own["result"] for own in found])
    for own in found:
        assert own["count"] == count and "CapEff:\t0000000000000000" in own["status"]
        assert "LISTEN" not in dict(own["sockets"])
    return found


def seen(folder):
    return [json.loads(path.read_text()) for path in folder.glob("watched-*")]


def test_the_launchers_workers_keep_to_loopback_and_show_no_secret(tmp_path):
    launcher = sys.executable, "-m", "replicate.launch", "-w", 2
    done = run(isolated(*watched(tmp_path, *launcher, SCRIPT, tmp_path)))
    (secret,) = {own["secret"] for own in checked_results(tmp_path, 2)}
    (watch,) = seen(tmp_path)
    assert watch["listened"] == ["127.0.0.1"]
    assert secret not in os.environ["REPLICATE_SECRET"] + done.stdout + "".join(watch["commands"])


@pytest.mark.slow
def test_machines_that_share_a_home_need_no_set_up_and_listen_on_one_address(tmp_path):
    alone = "env", "-u", "REPLICATE_SECRET", sys.executable, SCRIPT, tmp_path
    run(linked(2, 1e9, *watched(tmp_path, *alone)), XDG_CONFIG_HOME=str(tmp_path))
    checked_results(tmp_path, 2)
    listened = [address for watch in seen(tmp_path) for address in watch["listened"]]
    assert "10.0.0.1" in listened and set(listened) <= {"10.0.0.1", "10.0.0.2"}


@pytest.mark.slow
def test_mpiexec_makes_a_cluster_that_shares_out_the_gpus(tmp_path):
    run(isolated(*watched(tmp_path, MPIEXEC, "-n", 4, sys.executable, SCRIPT, tmp_path)))
    found = checked_results(tmp_path, 4)
    assert [own["gpus"] for own in found] == [["0"], ["1"], ["2"], ["3"]]
    assert {address for own in found for _, address in own["sockets"]} == {"127.0.0.1"}


@pytest.mark.slow
def test_mpiexec_ends_when_one_of_its_workers_fails():
    code = (
        "import replicate\nfrom tests.parts import mlp\n"
        "if replicate.join_cluster().index:\n    raise KeyError('no such column')\n"
        "replicate.to_multi_gpu(mlp)"
    )
    done = run(isolated(MPIEXEC, "-n", 2, sys.executable, "-c", code), check=False)
    assert done.returncode and "no such column" in done.stdout


@pytest.mark.slow
def test_workers_of_other_versions_are_all_refused(tmp_path):
    (script := tmp_path / "mixed.py").write_text(
        "import json, os, keras, replicate\n"
        "keras.__version__ = '3.%d' % json.loads(os.environ['TF_CONFIG'])['task']['index']\n"
        "try:\n    replicate.join_cluster()\nexcept ValueError as error:\n    print(error)\n"
    )
    done = run(isolated(sys.executable, "-m", "replicate.launch", "-w", 2, script))
    assert done.stdout.count("different versions of Keras") == 2 and "has 3.1." in done.stdout
