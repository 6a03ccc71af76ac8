"""The bytes that cross between devices in a training step, and the memory that it holds."""

import math
from typing import Any

import keras

from benchmarks import peers, timing
from benchmarks.profile import profile
from benchmarks.report import Bench
from benchmarks.workloads import WORKLOADS


def least_bytes(model: keras.Model, batch: Any, count: int) -> int:
    """Each weight out and its gradient back, for each device; each row once; looked-up rows."""
    x, y = batch
    total = y.nbytes
    for layer in model.layers:
        if isinstance(layer, keras.layers.Embedding):
            total += 2 * 4 * x.size * layer.output_dim
        else:
            total += count * 4 * sum(math.prod(w.shape) * (1 + w.trainable) for w in layer.weights)
    return total + sum(rows.nbytes for rows in keras.tree.flatten(x) if rows.dtype.kind == "f")


def run(bench: Bench) -> None:
    devices, moved, held = bench.devices[:4], [], []
    others = [name for name in peers.PEERS if name != "replicate"]
    for name, workload in bench.chosen(WORKLOADS).items():
        plain, found = workload.build(), {}
        batch = workload.batch(plain)
        default = peers.compiled(peers.ours, workload.build, devices)
        timing.run(default, batch, 1)
        for peer in peers.PEERS:
            try:
                model = peers.compiled(peers.PEERS[peer], workload.build, devices, False)
                timing.run(model, batch, 1)
            except Exception:
                if peer == "replicate":
                    raise
            else:
                found[peer] = profile(model, batch)
        ours, least = found["replicate"], least_bytes(plain, batch, len(devices))
        moved.append([name, least / 1e6, f"{profile(default, batch).moved / least:.3f}"])
        moved[-1] += [found[p].moved / least if p in found else None for p in others[1:]]
        held.append([name, ours.peak[peers.HOST] / 1e6, ours.fullest_device / 1e6])
        one = max(found["One device"].peak.values())
        held[-1] += [ours.fullest_device / one]
        held[-1] += [
            ours.fullest_device / found[p].fullest_device if p in found else None
            for p in others[1:]
        ]
    bench.say(f"Bytes moved on {len(devices)} devices: the least possible, then each ÷ that.")
    bench.table(["Model", "Least, MB", "replicate", *others[1:]], moved)
    bench.say("Peak memory without XLA: ours, then our fullest device's ÷ each peer's.")
    bench.table(["Model", "Host, MB", "Device, MB", *others], held)
