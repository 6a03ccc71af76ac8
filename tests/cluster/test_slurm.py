import os
import pickle
import subprocess
import sys

import pytest

import replicate
from benchmarks.networks import can_isolate, linked
from replicate.cluster import slurm
from tests.cluster import jobs
from tests.rig import KIND, ROOT, assert_close, reference

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture
def step(monkeypatch):
    def enter(nodes="gpu[9-10],big", per_node="2(x2),1", count=5, **more):
        given = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": per_node, "STEP_NUM_TASKS": count}
        for name, value in {"JOB_ID": 7, "PROCID": 0, **given, **more}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    return enter


def test_tasks_keep_slurms_order_and_their_own_gpu(step):
    step(PROCID=3)
    found = slurm.cluster()
    hosts, ports = zip(*(address.split(":") for address in found.addresses), strict=True)
    assert hosts == ("gpu9", "gpu9", "gpu10", "gpu10", "big") and found.index == 3
    assert [int(port) - int(ports[0]) for port in ports] == [0, 1, 0, 1, 0]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"


def test_a_node_is_reached_at_its_address_and_not_by_its_name(step, tmp_path, monkeypatch):
    (program := tmp_path / "scontrol").write_text(
        "#!/bin/sh\necho NodeName=gpu10 Arch=x86_64 NodeAddr=127.0.0.10 NodeHostName=b\n"
        "echo NodeName=gpu9 NodeAddr=127.0.0.9\necho NodeName=big NodeAddr=localhost\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    step(per_node="1(x3)", count=3)
    hosts = [address.split(":")[0] for address in slurm.cluster().addresses]
    assert hosts == ["127.0.0.9", "127.0.0.10", "localhost"]


def test_a_task_is_on_its_own_node_whatever_the_distribution(step):
    step(PROCID=1, NODEID=1, LOCALID=0)
    found = slurm.cluster()
    assert found.addresses[found.index].startswith("gpu10:")


def test_jobs_and_steps_on_one_node_keep_apart(step):
    addresses = []
    for job, own in (7, 0), (8, 0), (7, 1):
        step(JOB_ID=job, STEP_ID=own)
        addresses += slurm.cluster().addresses
    assert len(set(addresses)) == 15
    step(STEP_RESV_PORTS="12001-12003")
    assert slurm.cluster().addresses[:2] == ("gpu9:12001", "gpu9:12002")


@pytest.mark.parametrize(
    "wrong", [{"count": 4}, {"count": 10**9}, {"PROCID": 5}, {"nodes": "a[1"}, {"per_node": ""}]
)
def test_variables_that_make_no_cluster_are_shown(wrong, step):
    step(**wrong)
    with pytest.raises(ValueError, match=r"SLURM_STEP_NODELIST=.*set TF_CONFIG"):
        replicate.join_cluster(slurm=True)


def test_without_the_argument_tasks_stay_apart_and_are_told_of_it(step):
    step(PROCID=3)
    with pytest.warns(UserWarning, match=r"one of 5 tasks.*join_cluster\(slurm=True\)"):
        assert replicate.join_cluster().count == 1


def test_a_batch_script_that_forgot_srun_is_told(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.warns(UserWarning, match="Start it with `srun`"):
        assert replicate.join_cluster(slurm=True).count == 1


@pytest.mark.parametrize(
    ("first", "code", "requeued"),
    [(":", 0, ""), (":", 1, ""), (":", 143, "requeue 7\n"), ("kill $PPID", 143, "")],
)
def test_the_batch_script_requeues_a_stopped_job_unless_cancelled(first, code, requeued, tmp_path):
    for name, body in ("srun", f"{first}; exit {code}"), ("scontrol", 'echo "$@"'):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "examples/slurm/seq2seq.sbatch"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, requeued)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """What each of three real tasks on two nodes got."""
    if KIND != "emulated" or not can_isolate():
        pytest.skip("needs emulated GPUs, and `unshare -rn`")
    folder = tmp_path_factory.mktemp("slurm")
    command = linked(2, 1e9, sys.executable, "tests/cluster/srun.py", folder)
    subprocess.run(command, cwd=ROOT, check=True, timeout=400)
    return [pickle.loads((folder / f"on_gpus-{i}.pickle").read_bytes()) for i in range(3)]


def test_each_task_keeps_its_gpus_and_neighbours_grow_into_theirs(found):
    want = [(0, "0", [True]), (1, "1", [True]), (2, "2,3", [None, None])]
    assert [own["environment"] for own in found] == want


def test_spread_weights_give_one_devices_result(found):
    results, places = zip(*(own["spread"] for own in found), strict=True)
    assert places == (["GPU:0"], ["GPU:0"], ["GPU:0", "GPU:1"])
    assert_close([jobs.clipped(reference(jobs.wide))] * 3, list(results))


def test_sums_in_unequal_shards_give_it_too(found):
    assert_close([jobs.single_batches(reference)] * 3, [own["in_shards"] for own in found])
