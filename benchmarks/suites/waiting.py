"""How well the devices overlap, when they wait in place of computing."""

from benchmarks import peers, timing
from benchmarks.report import Bench
from benchmarks.workloads import WAITING


def run(bench: Bench) -> None:
    batch, names = WAITING.batch(WAITING.build()), ["replicate", "Mirrored", "Sliced"]
    models = {"one": peers.compiled(peers.one_device, WAITING.build, [])}
    for count in bench.counts:
        for name in names:
            model = peers.compiled(peers.PEERS[name], WAITING.build, bench.devices[:count])
            models[f"{name} {count}"] = model
    steps = timing.interleaved(models, batch, bench.rounds, steps=3)
    bench.say("Speed-up over one device.")
    rows = [[n, *(steps["one"] / steps[f"{name} {n}"] for name in names)] for n in bench.counts]
    bench.table(["Devices", *names], rows)
