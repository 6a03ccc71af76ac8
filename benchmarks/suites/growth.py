"""Whether the process's memory stays flat, over many steps and over many models.

Each figure is from a new process, which has no freed memory to reuse.
"""

import keras

from benchmarks import fresh, peers, timing
from benchmarks.report import Bench, resident_megabytes
from benchmarks.workloads import Workload, classifier


def chain(depth: int, width: int = 8) -> Workload:
    def build() -> keras.Model:
        return classifier((width,), *(keras.layers.Dense(width, "tanh") for _ in range(depth)))

    return Workload(build, 32)


def growth(devices: list[str], peer: str, jit_compile: bool) -> list[float]:
    """Megabytes gained over 2,000 steps, and over 20 models."""
    wide = chain(2, 512)
    batch, sizes = wide.batch(wide.build()), []
    model = peers.compiled(peers.PEERS[peer], wide.build, devices, jit_compile)
    for steps in 200, 2000:
        timing.run(model, batch, steps)
        sizes.append(resident_megabytes())
    for _ in range(25):
        timing.run(peers.compiled(peers.PEERS[peer], wide.build, devices, jit_compile), batch, 2)
        keras.utils.clear_session()
        sizes.append(resident_megabytes())
    return [sizes[1] - sizes[0], sizes[-1] - sizes[-21]]


def run(bench: Bench) -> None:
    devices, names = bench.devices[:4], ["replicate", "One device"]
    rows = [
        [name, jit_compile, *fresh.call(growth, devices, name, jit_compile)]
        for jit_compile in (False, True)
        for name in names
    ]
    bench.say("Growth of the process in MB, for a model of 2 MB.")
    bench.table(["", "XLA", "Over 2,000 steps", "Over 20 models built and dropped"], rows)
