"""How well the devices overlap, when they wait in place of computing."""

from benchmarks import peers, timing
from benchmarks.report import Bench
from benchmarks.workloads import WAITING


def run(bench: Bench) -> None:
    batch, names = WAITING.batch(WAITING.build()), ["replicate", "Mirrored", "Sliced"]
    one, rows = peers.compiled(peers.one_device, WAITING.build, []), []
    for count in bench.counts:
        models = {"one": one, "limit": one}
        for name in names:
            models[name] = peers.compiled(peers.PEERS[name], WAITING.build, bench.devices[:count])
        share = tuple(array[::count] for array in batch)
        steps = timing.interleaved(models, batch, bench.rounds, steps=4, batches={"limit": share})
        rows.append([count, *(steps["one"] / steps[name] for name in [*names, "limit"])])
    bench.say("Speed-up over one device. The limit is plain Keras on one device's rows alone.")
    bench.table(["Devices", *names, "Limit"], rows)
