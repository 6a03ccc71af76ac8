"""What one training step of a real model moves and launches. Its plan is read, and not run."""

from typing import Any, NamedTuple

import keras

from benchmarks import fresh, peers
from benchmarks.report import Bench
from benchmarks.suites.race import PLACES
from benchmarks.workloads import FULL_SIZE
from replicate.frontend import paper
from replicate.ir.actions import Primitive
from replicate.ir.graph import Subgraph
from replicate.ir.layout import is_gpu
from replicate.plan import simulation

GPUS = 8


class Counts(NamedTuple):
    copies: int  # on all the streams together
    kernels: int  # programs and packing, on the busiest GPU
    exported: int  # the bytes that one GPU's forward programs write out, less the weights
    passes: float  # the bytes read and written in the host's memory ÷ the weights' size


def counts(model: Any, batch: Any) -> Counts:
    """For a compiled parallel model."""
    estimate = paper.estimate(model._engine, model._steps.workload("train_step", batch))
    plan, size = estimate.plan, estimate.size
    copies = [
        (action, slot)
        for action in plan.actions
        for slot in (action.reads if action.work is Primitive.COPY else [])
        if plan.small.get(slot.name.rstrip("+"), ((), ""))[1] != "int32"  # those use no stream
    ]
    kernels = [action for action in plan.actions if action.work is not Primitive.COPY]
    forward = (
        action
        for action in plan.unfused()
        if isinstance(action.work, Subgraph)
        and action.part == 0
        and not action.work.group.backward_of
    )
    on_host = sum(size(slot) for action, slot in copies if not all(map(is_gpu, action.ends)))
    on_host += sum(simulation.memory_traffic(a, size) for a in kernels if not is_gpu(a.device))
    return Counts(
        len(copies),
        max(sum(action.device == gpu for action in kernels) for gpu in plan.layout.devices),
        sum(size(slot) for action in forward for slot in action.writes),
        on_host / (4 * model.count_params()),
    )


def of_workload(devices: list[str], name: str, place: str) -> Counts:
    workload = FULL_SIZE[name]
    model = peers.compiled(peers.ours, workload.build, devices, True, weights_device=place)
    share = workload.batch(model.template)
    return counts(model, keras.tree.map_structure(lambda rows: rows.repeat(GPUS, 0), share))


def run(bench: Bench) -> None:
    rows = []
    with fresh.emulating(GPUS) as devices:
        for name in bench.chosen(FULL_SIZE):
            for label, place in PLACES.items():
                found = fresh.call(of_workload, devices, name, place)
                rows.append([f"{name}, {label}", *found._replace(exported=found.exported / 1e9)])
    bench.say(f"One training step on {GPUS} GPUs, with XLA.")
    header = ["Copies", "Kernels on a GPU", "Written out by forward programs, GB", "Host passes"]
    bench.table(["", *header], rows)
