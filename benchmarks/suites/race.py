"""Speed-up beside MirroredStrategy where links take time: on real GPUs, or else emulated ones."""

import functools
import itertools
import operator
import statistics
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from benchmarks import fresh, peers, plots, timing
from benchmarks.machines import PCIE
from benchmarks.report import Bench
from benchmarks.simulation import step_seconds
from benchmarks.stand_ins import LEAST_ROWS, MACHINES, STAND_INS, StandIn
from benchmarks.workloads import FULL_SIZE, Workload
from replicate.estimates import paper
from replicate.ir.actions import Action
from tests import fakegpu

PLACES = {"CPU": "CPU:0", "Spread": "spread"}
AUTO = "Auto, XLA"
# Mirrored refuses `jit_compile=True`. The suite `cuda` has it with its `call` under XLA.
ENTRANTS = {
    "Mirrored, no XLA": (peers.mirrored, False, {}),
    **{f"{n}, XLA": (peers.ours, True, {"weights_device": p}) for n, p in PLACES.items()},
    AUTO: (peers.ours, True, {"weights_device": "auto"}),
    **{f"{n}, no XLA": (peers.ours, False, {"weights_device": p}) for n, p in PLACES.items()},
}
METHODS = {"fit": 4, "predict": 6}  # steps in a turn
Gains = dict[str, dict[str, dict[str, float]]]  # by method, race and entrant


def entrants(build: peers.Build, devices: list[str], **settings: Any) -> dict[str, keras.Model]:
    return {
        name: peers.compiled(peer, build, devices, jit_compile, **settings, **options)
        for name, (peer, jit_compile, options) in ENTRANTS.items()
    }


def on_hardware(devices: list[str], workloads: dict[str, Workload], rounds: int) -> Gains:
    """Over plain Keras on one GPU, with one GPU's rows."""
    gains: Gains = {method: {} for method in METHODS}
    for name, workload in workloads.items():
        one = peers.compiled(peers.one_device, workload.build, devices)
        share = workload.batch(one)
        batch = keras.tree.map_structure(lambda rows: rows.repeat(len(devices), 0), share)
        models = {"one": one, **entrants(workload.build, devices)}
        for method, steps in METHODS.items():
            seconds = timing.interleaved(models, batch, rounds, method, steps, {"one": share})
            gains[method][name] = {e: len(devices) * seconds["one"] / seconds[e] for e in ENTRANTS}
        keras.utils.clear_session()
    return gains


def emulated(devices: list[str], names: list[str], stem: Path) -> tuple[Gains, list[list[Any]]]:
    """Over one GPU that does arithmetic and nothing else. Also the cost model's errors."""
    tf.config.threading.set_inter_op_parallelism_threads(64)  # a launch holds a thread
    gains: Gains = {method: {} for method in METHODS}
    errors = []
    for name in names:
        stand_in = STAND_INS[name]
        made = functools.cache(lambda n, own=stand_in: entrants(own.build, devices[:n], loss="mse"))
        for size, (machine, gpus) in itertools.product(stand_in.sizes, MACHINES.items()):
            race, count = f"{name}, {machine.name}, {size}", min(gpus, len(devices))
            (scaled, matmul), rows = stand_in.become(machine, size), stand_in.rows(size)
            # It chooses once, so each machine needs a new model.
            made(count)[AUTO] = entrants(stand_in.build, devices[:count], loss="mse")[AUTO]
            for method, steps in METHODS.items():
                seconds = {}
                for entrant, model in made(count).items():
                    # Mirrored prefetches its inputs, so they are taken to cost it nothing.
                    batch = stand_in.batch(count * (LEAST_ROWS if "Mirrored" in entrant else rows))
                    seconds[entrant] = statistics.median(timing.run(model, batch, steps, method))
                ideal = count * matmul * stand_in.matmuls(method)
                gains[method][race] = {entrant: ideal / own for entrant, own in seconds.items()}
                if method == "fit":
                    ours = [f"{place}, XLA" for place in PLACES]
                    guesses = (predicted(made(count)[e], scaled, matmul, rows) for e in ours)
                    errors.append([race, *map(operator.truediv, guesses, map(seconds.get, ours))])
        if name == names[0]:
            one_step(stand_in, made(len(devices))["CPU, XLA"], stem.with_name("timeline.png"))
    return gains, errors


def predicted(model: Any, machine: Any, matmul: float, rows: int) -> float:
    work = model._steps.last_training().with_rows(rows * len(model._engine.target.layout.devices))
    estimate = paper.estimate(model._engine, work)
    program = estimate.program

    def seconds(action: Action) -> float:
        return matmul * sum("MatMul" in op.type for op in program.operations(action.work))

    return step_seconds(estimate.plan, machine, estimate.size, seconds)


def one_step(stand_in: StandIn, model: keras.Model, path: Path) -> None:
    machine, size = PCIE, stand_in.sizes[-1]
    batch = stand_in.batch(len(model._engine.target.layout.devices) * stand_in.rows(size))
    stand_in.become(machine, size)
    model.train_on_batch(*batch)  # traces it
    spans = fakegpu.timeline(lambda: model.train_on_batch(*batch))
    plots.timeline(spans, f"One step, weights on the CPU: emulated {machine.name}, {size}", path)


def run(bench: Bench) -> None:
    count = max(bench.counts)
    if bench.kind == "real":
        gains = on_hardware(bench.devices[:count], bench.chosen(FULL_SIZE), bench.rounds)
        where, errors = f"{count} GPUs", []
    else:
        with fresh.emulating(count) as devices:
            names = list(bench.chosen(STAND_INS))
            gains, errors = fresh.call(emulated, devices, names, bench.stem) if names else ({}, [])
        where = "emulated GPUs"
    for method, races in gains.items():
        bench.say(f"`{method}`: speed-up on {where}. The limit is the number of GPUs.")
        bench.table(["", *ENTRANTS], [[race, *own.values()] for race, own in races.items()])
    if errors:
        bench.say("The cost model's step ÷ the measured one.")
        bench.table(["", *PLACES], errors)
    if gains.get("fit"):
        plots.speed_ups(gains, f"Speed-up on {where}", count, bench.stem.with_suffix(".png"))
