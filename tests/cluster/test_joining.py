import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import replicate
from replicate.cluster import config, processes, secret
from tests.rig import ROOT, run_python


def tf_config(kind="worker", index=0, **cluster):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


@pytest.mark.parametrize("text", ["", "{}", tf_config(worker=["localhost:2222"])])
def test_without_a_cluster_the_script_runs_alone(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    worker = replicate.join_cluster()
    assert (worker.index, worker.count) == (0, 1)


def test_the_chief_comes_first():
    workers = ["job-worker-0.ml.svc:2222", "job-worker-1.ml.svc:2222"]
    found = config.parse(tf_config("worker", 1, worker=workers, chief=["job-chief-0.ml.svc:2222"]))
    assert (found.addresses[0], found.index) == ("job-chief-0.ml.svc:2222", 2)
    assert config.parse(tf_config("worker", 1, worker=workers)).index == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{'cluster'", "not JSON"),
        ("[]", '"cluster" and a "task"'),
        (tf_config(worker="a:1"), "must be a list"),
        (tf_config(worker=["a", "b:1"]), "host:port"),
        (tf_config(worker=["a:1", "a:1"]), "same address"),
        (tf_config(index=2, worker=["a:1", "b:1"]), "worker 2, is not one of"),
        (tf_config(worker=["a:1"], ps=["b:1"]), r"remove the jobs \['ps'\]"),
        (tf_config("chief", chief=["a:1", "b:1"]), "one chief"),
    ],
)
def test_a_malformed_config_is_explained(text, problem, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=f"Malformed TF_CONFIG.*{problem}"):
        replicate.join_cluster()


@settings(derandomize=True, database=None)
@given(st.integers(1, 16), st.integers(1, 16))
def test_processes_share_out_the_gpus(count, sharers):
    gpus = [str(i) for i in range(count)]
    shares = [processes.share_of(gpus, i, sharers) for i in range(sharers)]
    listed = [gpu for share in shares for gpu in share]
    assert all(shares)
    assert set(listed) == set(gpus)
    assert len(listed) == max(count, sharers)


def test_a_started_process_sees_its_own_gpus_and_grows_into_them(monkeypatch):
    monkeypatch.setattr(processes, "visible_gpus", lambda: ["4", "5", "6", "7"])
    started = processes.local_environments(2)
    assert [own["CUDA_VISIBLE_DEVICES"] for own in started] == ["4,5", "6,7"]
    assert {own["TF_FORCE_GPU_ALLOW_GROWTH"] for own in started} == {"true"}
    assert [config.parse(own["TF_CONFIG"]).index for own in started] == [0, 1]


@pytest.mark.parametrize(
    ("seen", "want"),
    [
        ("3210 3210", "32 10"),
        ("0 0 12", "0 0 12"),
        ("0123 1230 2301 3012", "0 1 2 3"),
        ("0123 1230", "0 1"),
        ("0123 2301", "01 23"),
    ],
)
def test_gpus_that_were_set_for_each_process_are_respected(seen, want):
    assert processes.shares(list(map(list, seen.split()))) == list(map(list, want.split()))


def test_an_evaluator_works_alone_and_the_others_do_not_wait_for_it():
    cluster = {"chief": ["a:1"], "worker": ["b:1"], "evaluator": ["c:1"]}
    code = "import replicate; print(replicate.join_cluster(timeout=1))"
    done = run_python(code, TF_CONFIG=tf_config("evaluator", **cluster))
    assert done.stdout == "Worker(index=0, count=1)\n" and "an evaluator" in done.stderr
    assert config.parse(tf_config("worker", **cluster)).addresses == ("a:1", "b:1")


def test_every_pod_has_the_secret_and_starts_again_after_losing_a_peer():
    job, tfjob = (
        next(yaml.safe_load_all((ROOT / f"examples/kubernetes/{name}.yaml").read_text()))["spec"]
        for name in ("job", "tfjob")
    )
    roles = list(tfjob["tfReplicaSpecs"].values())
    assert {role["restartPolicy"] for role in roles} == {"OnFailure"}
    for spec in job, *roles:
        (container,) = spec["template"]["spec"]["containers"]
        variables = {variable["name"]: variable for variable in container["env"]}
        assert "secretKeyRef" in variables[secret.VARIABLE]["valueFrom"]


def test_the_indexed_job_gives_each_pod_its_place():
    job, service, _ = yaml.safe_load_all((ROOT / "examples/kubernetes/job.yaml").read_text())
    pod, count = job["spec"]["template"]["spec"], job["spec"]["completions"]
    assert pod["subdomain"] == service["metadata"]["name"] and job["spec"]["parallelism"] == count
    for index in range(count):
        found = config.parse(
            pod["containers"][0]["env"][1]["value"].replace("$(INDEX)", str(index))
        )
        assert (found.index, len(found.addresses)) == (index, count)
        assert (
            found.addresses[index] == f"{job['metadata']['name']}-{index}.{pod['subdomain']}:2222"
        )
