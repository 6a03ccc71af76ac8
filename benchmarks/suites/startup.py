"""How building scales with the layers, and whether memory stays flat."""

import time

import keras
import numpy as np

from benchmarks import peers, timing
from benchmarks.report import Bench, resident_megabytes
from benchmarks.workloads import Workload, classifier


def chain(depth: int, width: int = 8) -> Workload:
    def build() -> keras.Model:
        return classifier((width,), *(keras.layers.Dense(width, "tanh") for _ in range(depth)))

    return Workload(build, 32)


def first_step(peer: str, workload: Workload, devices: list[str]) -> tuple[float, float, float]:
    """Seconds to build, seconds more to the end of the first step, and megabytes gained."""
    batch, before = workload.batch(chain(0).build()), resident_megabytes()
    start = time.perf_counter()
    model = peers.compiled(peers.PEERS[peer], workload.build, devices)
    built = time.perf_counter()
    timing.run(model, batch, 1)
    return built - start, time.perf_counter() - built, resident_megabytes() - before


def run(bench: Bench) -> None:
    devices, names = bench.devices[:4], ["replicate", "One device"]
    wide = chain(2, 512)
    batch, growth = wide.batch(wide.build()), []
    for name in names:
        model = peers.compiled(peers.PEERS[name], wide.build, devices)
        timing.run(model, batch, 200)
        before = resident_megabytes()
        timing.run(model, batch, 2000)
        growth.append([name, resident_megabytes() - before])
        for i in range(25):
            before = resident_megabytes() if i == 5 else before
            timing.run(peers.compiled(peers.PEERS[name], wide.build, devices), batch, 2)
            keras.utils.clear_session()
        growth[-1].append(resident_megabytes() - before)
    bench.say("Growth of the process in MB, for a model of 2 MB.")
    bench.table(["", "Over 2,000 steps", "Over 20 models built and dropped"], growth)

    rows = []
    for name in names:
        small, large = (np.array(first_step(name, chain(n), devices)) for n in (100, 1000))
        rows.append(
            [name, *(f"{a:.1f}, {b:.1f} (x{b / a:.1f})" for a, b in zip(small, large, strict=True))]
        )
    bench.say("At 100 and at 1,000 layers.")
    bench.table(["", "Build, s", "First step, s", "Memory, MB"], rows)
