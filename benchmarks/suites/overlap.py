"""Whether copies hide in the other kinds of plan, on emulated GPUs."""

import statistics
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from benchmarks import fresh, peers, timing
from benchmarks.machines import NVLINK
from benchmarks.report import Bench
from benchmarks.stand_ins import STAND_INS, even
from benchmarks.suites.race import PLACES

SIZE = "ResNet-50"


class OwnStep(keras.Sequential):
    def train_step(self, data: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def own_step() -> keras.Model:
    model = even()
    return OwnStep([keras.Input(model.input_shape[1:]), *model.layers])


class Case(NamedTuple):
    gpus: int
    limit: float  # the speed-up if copies, launches and updates were free
    options: dict[str, Any]
    build: peers.Build = even
    cut: int = 1  # A micro-batch is the race's batch for one GPU, divided by this.


PIPELINE = {"stages": 4, "micro_batches": 16}
CASES = {
    "Your own `train_step`": Case(8, 8, {}, own_step),
    "`recompute=True`": Case(8, 8, {"recompute": True}),
    "`micro_batches=2`": Case(8, 8, {"micro_batches": 2}),
    "`stages=4, micro_batches=16`": Case(4, 4 * 16 / 18, PIPELINE),
    "The same, on a batch a sixteenth as large": Case(4, 4 * 16 / 18, PIPELINE, cut=16),
}


def speed_up(devices: list[str], name: str, place: str) -> float:
    tf.config.threading.set_inter_op_parallelism_threads(64)  # a launch holds a thread
    case, stand_in = CASES[name], STAND_INS["Even"]
    options = {**case.options, "weights_device": place}
    model = peers.compiled(peers.ours, case.build, devices[: case.gpus], True, "mse", **options)
    slices = len(model._engine.target.layout.slices)
    batch = stand_in.batch(slices * stand_in.rows(SIZE) // case.cut)
    matmul = stand_in.become(NVLINK, SIZE, case.cut)[1]
    step = statistics.median(timing.run(model, batch, 3 if case.cut == 1 else 12))
    return slices * matmul * stand_in.matmuls("fit") / step


def run(bench: Bench) -> None:
    rows = []
    with fresh.emulating(8) as devices:
        for name, case in bench.chosen(CASES).items():
            gains = (fresh.call(speed_up, devices, name, place) for place in PLACES.values())
            rows.append([name, case.gpus, float(case.limit), *gains])
    bench.say(f"Speed-up of `fit` on the NVLink machine, for the stand-in of {SIZE}, with XLA.")
    bench.table(["", "GPUs", "Limit", *PLACES], rows)
