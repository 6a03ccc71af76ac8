"""What the cost model says of ResNet50 on 64 machines. The plan is real, and nothing is run."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from benchmarks import fresh
from benchmarks.report import Bench
from benchmarks.suites.race import PLACES
from replicate.frontend import paper
from replicate.ir.graph import Subgraph
from replicate.ir.layout import Layout
from replicate.plan.cost import NVLINK, PCIE, Network
from replicate.runtime.engine import Engine
from replicate.runtime.options import Options
from replicate.runtime.process_group import ProcessGroup

GPUS, ROWS, ARITHMETIC = 8, 64, 0.1
NETWORK = Network(workers=64, rate=12.5e9, latency=100e-6, message=10e-6)
NETWORKS = {
    "100 Gbit/s": NETWORK,
    "25 Gbit/s": NETWORK._replace(rate=NETWORK.rate / 4),
    "100 Gbit/s, 50 µs a message": NETWORK._replace(message=50e-6),
}
MACHINES = PCIE._replace(host_memory=NVLINK.host_memory), NVLINK
# Before its plan a step waits for three rounds: the shards' sizes, and the labels' shapes and rows.
ROUNDS, PYTHON = 3, 0.004


class Imagined(ProcessGroup):
    """Enough of a cluster to plan for."""

    count = NETWORK.workers

    def replica_counts(self, own: int, settings: Mapping[str, object]) -> list[int]:
        return [own] * self.count


def shares_of_ideal(devices: list[str]) -> list[list[Any]]:
    with tf.device("CPU:0"):
        template = keras.applications.ResNet50(weights=None)
    layout, rows = Layout("CPU:0", tuple(zip(devices))), ROWS * GPUS * NETWORK.workers
    engine = Engine(template, Options(layout), Imagined())
    work = paper.declared(engine, jit_compile=True).with_rows(rows)
    places = {place: engine.options.with_weights_on(place) for place in PLACES.values()}
    estimates = {place: paper.estimate(engine, work, own) for place, own in places.items()}

    def share(machine: Any, network: Network, place: str) -> str:
        estimate = estimates[place]
        guess, first = estimate.program.seconds, estimate.plan.on(devices[0])
        total = sum(guess(action.work) for action in first if isinstance(action.work, Subgraph))
        step = estimate.seconds(
            machine._replace(network=network),
            lambda action: guess(action.work) * ARITHMETIC / total,
        )
        return f"{ARITHMETIC / (step + ROUNDS * network.round() + PYTHON):.0%}"

    return [
        [name, *(share(m, network, place) for m in MACHINES for place in PLACES.values())]
        for name, network in NETWORKS.items()
    ]


def run(bench: Bench) -> None:
    with fresh.emulating(GPUS) as devices:
        rows = fresh.call(shares_of_ideal, devices)
    bench.say("An estimate of the share of a step that the GPUs spend on arithmetic.")
    bench.table(["", *(f"{m.name}, {name}" for m in MACHINES for name in PLACES)], rows)
