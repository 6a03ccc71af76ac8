"""One worker: run a job's scenarios, and keep what each returns or raises."""

import importlib
import pickle
import sys
import traceback
from pathlib import Path

import replicate

name, folder, devices = sys.argv[1:]
if devices != "slurm":
    replicate.simulate_gpus(int(devices))
# Scenarios that raise leave iterators behind, and TensorFlow may take a minute to discard one.
timeout = {"freezes": 15, "dies": 60}.get(name, 180)
index = replicate.join_cluster(timeout=timeout, slurm=devices == "slurm").index
jobs = importlib.import_module("tests.cluster.jobs")  # this starts TensorFlow

found = {}
for key, scenario in getattr(jobs.Job(Path(folder), index), name)():
    try:
        found[key] = scenario()
    except Exception as error:
        traceback.print_exc()
        found[key] = f"{type(error).__name__}: {error}"
    Path(folder, f"{name}-{index}.pickle").write_bytes(pickle.dumps(found))
