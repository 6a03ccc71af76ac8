"""The time from building a model to the end of its first step, each in a new process.

In one process, the peers would share warm caches and collect each other's garbage.
"""

import subprocess
import sys
import time

import tensorflow as tf

import replicate
from benchmarks import peers, timing
from benchmarks.report import Bench
from benchmarks.workloads import WORKLOADS

ENTRANTS = {
    "replicate": (peers.ours, "auto"),
    "Without XLA": (peers.ours, False),
    "One device": (peers.one_device, "auto"),
    "Mirrored": (peers.mirrored, "auto"),
}


def seconds(entrant: str, model: str, *devices: str) -> float:
    if devices[0].startswith("CPU"):
        tf.config.set_visible_devices([], "GPU")
        replicate.simulate_gpus(len(devices))
    workload, (peer, jit_compile) = WORKLOADS[model], ENTRANTS[entrant]
    batch = workload.batch(workload.build())
    start = time.perf_counter()
    timing.run(peers.compiled(peer, workload.build, list(devices), jit_compile), batch, 1)
    return time.perf_counter() - start


def run(bench: Bench) -> None:
    devices, rows = bench.devices[: max(bench.counts)], []

    def measure(entrant: str, model: str) -> float:
        command = [sys.executable, "-m", __name__, entrant, model, *devices]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    for model in bench.chosen(WORKLOADS):
        ours, uncompiled, one, mirrored = (measure(entrant, model) for entrant in ENTRANTS)
        rows.append([model, ours, ours / one, ours / mirrored, uncompiled / mirrored])
    bench.say(f"To the first step on {len(devices)} devices.")
    bench.table(["Model", "s", "÷ One device", "÷ Mirrored", "Without XLA ÷ Mirrored"], rows)


if __name__ == "__main__":
    print(seconds(*sys.argv[1:]))
