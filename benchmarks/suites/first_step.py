"""The time from building a model to the end of its first step, each in a new process."""

import time

from benchmarks import fresh, peers, timing
from benchmarks.report import Bench
from benchmarks.workloads import WORKLOADS

ENTRANTS = {
    "replicate": (peers.ours, "auto"),
    "Without XLA": (peers.ours, False),
    "One device": (peers.one_device, "auto"),
    "Mirrored": (peers.mirrored, "auto"),
}


def seconds(devices: list[str], entrant: str, model: str) -> float:
    workload, (peer, jit_compile) = WORKLOADS[model], ENTRANTS[entrant]
    batch = workload.batch(workload.build())
    start = time.perf_counter()
    timing.run(peers.compiled(peer, workload.build, devices, jit_compile), batch, 1)
    return time.perf_counter() - start


def run(bench: Bench) -> None:
    devices, rows = bench.devices[: max(bench.counts)], []
    for model in bench.chosen(WORKLOADS):
        ours, uncompiled, one, mirrored = (fresh.call(seconds, devices, e, model) for e in ENTRANTS)
        rows.append([model, ours, ours / one, ours / mirrored, uncompiled / mirrored])
    bench.say(f"To the first step on {len(devices)} devices.")
    bench.table(["Model", "s", "÷ One device", "÷ Mirrored", "Without XLA ÷ Mirrored"], rows)
