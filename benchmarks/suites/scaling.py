"""What the cost model says of ResNet50 on 64 machines. The plan is real, and nothing is run."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from benchmarks import fresh
from benchmarks.machines import NVLINK, PCIE, Network
from benchmarks.report import Bench
from benchmarks.simulation import step_seconds
from replicate.driver.engine import Engine
from replicate.driver.options import Options
from replicate.emit.process_group import ProcessGroup
from replicate.estimates import paper
from replicate.estimates.estimate import Estimate
from replicate.ir.graph import Subgraph, Way
from replicate.ir.layout import Layout

GPUS, ROWS, ARITHMETIC = 8, 64, 0.1
# A worker sums on one thread. In the suite `cluster`, that sends 4 MB in about 3.7 ms of CPU time.
OVER_TCP = 4e6 / 3.7e-3
NETWORK = Network(workers=64, rate=OVER_TCP, latency=100e-6, message=10e-6)
NETWORKS = {
    "10 Gbit/s or more, at the measured rate": NETWORK,
    "10 Gbit/s, if the link were the limit": NETWORK._replace(rate=1.25e9),
    "25 Gbit/s, if the link were the limit": NETWORK._replace(rate=3.125e9),
    "100 Gbit/s, if the link were the limit": NETWORK._replace(rate=12.5e9),
}
MACHINE = PCIE._replace(host_memory=NVLINK.host_memory)
BATCH_NORM = {"Default": None, "sync_batch_norm=False": False}
# Before its plan, a step waits for the shards' sizes, and gathers the labels.
LABELS, PYTHON = 4 * ROWS * GPUS, 0.004  # bytes, and seconds


class Imagined(ProcessGroup):
    """Enough of a cluster to plan for."""

    count = NETWORK.workers

    def replica_counts(self, own: int, settings: Mapping[str, object]) -> list[int]:
        return [own] * self.count


def shares_of_ideal(devices: list[str]) -> list[list[Any]]:
    with tf.device("CPU:0"):
        template = keras.applications.ResNet50(weights=None)
    layout, rows = Layout("CPU:0", tuple(zip(devices))), ROWS * GPUS * NETWORK.workers
    estimates = []
    for sync in BATCH_NORM.values():
        engine = Engine(template, Options(layout, sync_batch_norm=sync), Imagined())
        work = paper.declared(engine, jit_compile=True).with_rows(rows)
        estimates.append(paper.estimate(engine, work))

    def share(estimate: Estimate, network: Network) -> str:
        guess, first = estimate.program.seconds, estimate.plan.on(devices[0])
        total = sum(guess(action.work) for action in first if isinstance(action.work, Subgraph))
        step = step_seconds(
            estimate.plan,
            MACHINE._replace(network=network),
            estimate.size,
            lambda action: guess(action.work) * ARITHMETIC / total,
        )
        before = network.round() + network.seconds(Way.GATHER, LABELS) + PYTHON
        return f"{ARITHMETIC / (before + step):.0%}"

    return [[name, *(share(e, own) for e in estimates)] for name, own in NETWORKS.items()]


def run(bench: Bench) -> None:
    with fresh.emulating(GPUS) as devices:
        rows = fresh.call(shares_of_ideal, devices)
    bench.say("An estimate of the share of a step that the GPUs spend on arithmetic.")
    bench.table(["", *BATCH_NORM], rows)
