"""Small models that stand for large ones on emulated GPUs, whose time is scaled to match."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from benchmarks.machines import NVLINK, PCIE, TWO_T4, Machine
from tests import fakegpu

WIDTH, LEAST_ROWS = 64, 2
STRETCHED = 3.0  # time is slowed until a training step's arithmetic takes this many seconds
MACHINES = {NVLINK: 8, PCIE: 8, TWO_T4: 2}  # and their GPUs


class Size(NamedTuple):
    """What a stand-in stands for. All three figures are assumed."""

    weights: float  # bytes
    inputs: float  # bytes of one GPU's rows
    seconds: float  # an A100's for those rows, forward and back


SIZES = {"ResNet-50": Size(102e6, 38.5e6, 0.055), "BERT": Size(440e6, 0, 0.045)}


def dense(width: int = WIDTH) -> keras.Layer:
    return layers.Dense(width, use_bias=False)


def first_column() -> keras.Layer:
    """A classifier's outputs are far smaller than its images."""
    return layers.Lambda(lambda x: x[:, :1])


def even() -> keras.Model:
    return keras.Sequential([keras.Input((WIDTH,)), *(dense() for _ in range(24)), first_column()])


def uneven() -> keras.Model:
    """Residual blocks that widen, so that most weights come late, and one skip over them all."""
    x = inputs = keras.Input((WIDTH,))
    first = x = dense(32)(x)
    for width, blocks in (32, 3), (64, 4), (128, 2):
        x = dense(width)(x) if x.shape[-1] != width else x
        for _ in range(blocks):
            x = x + layers.Dense(width)(layers.Dense(width // 2, "relu")(x))
    return keras.Model(inputs, first_column()(dense()(layers.Concatenate()([x, first]))))


def embedded() -> keras.Model:
    """The table is a third of the weights."""
    body = layers.Embedding(12 * WIDTH, WIDTH), layers.Flatten(), *(dense() for _ in range(24))
    return keras.Sequential([keras.Input((1,), dtype="int32"), *body, first_column()])


@dataclasses.dataclass
class StandIn:
    build: Callable[[], keras.Model]
    sizes: tuple[str, ...]

    def __post_init__(self) -> None:
        self._model: keras.Model | None = None

    @property
    def model(self) -> keras.Model:
        self._model = self._model or self.build()
        return self._model

    def rows(self, size: str) -> int:
        """For one GPU, so that the inputs are in proportion to the weights."""
        share = SIZES[size].inputs / SIZES[size].weights
        return max(LEAST_ROWS, round(share * self.model.count_params() / WIDTH))

    def batch(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        x = np.random.default_rng(0).random((rows, WIDTH), "float32")
        ids = np.arange(rows, dtype="int32")[:, None]
        return (x if self.model.inputs[0].dtype == "float32" else ids), x[:, :1]

    def matmuls(self, method: str) -> int:
        """The inputs need no gradient, unless they are looked up."""
        count = sum(isinstance(layer, layers.Dense) for layer in self.model.layers)
        return 3 * count - (self.model.inputs[0].dtype == "float32") if method == "fit" else count

    def become(self, machine: Machine, size: str, cut: int = 1) -> tuple[Machine, float]:
        """Set the emulation's speeds. Gives them as a machine, and the seconds of a MatMul.

        That MatMul is for one GPU's rows, divided by `cut`.
        """
        seconds = SIZES[size].seconds * NVLINK.multiply_adds / machine.multiply_adds
        stretch, matmul = STRETCHED / seconds, STRETCHED / self.matmuls("fit") / cut
        slowdown = SIZES[size].weights / (4 * self.model.count_params()) * stretch
        rates = {name: getattr(machine, name) for name in ("memory", "host_memory", "link", "peer")}
        rates = {name: rate / slowdown for name, rate in rates.items() if rate}
        delays = {"launch": machine.launch * stretch, "latency": machine.latency * stretch}
        costs = {name: 1 / rate for name, rate in rates.items()}
        fakegpu.set_speeds(matmul, 100 * matmul, **costs, **delays, enqueue=machine.enqueue)
        return machine._replace(**rates, **delays), matmul


STAND_INS = {
    "Even": StandIn(even, ("ResNet-50", "BERT")),
    "Uneven": StandIn(uneven, ("ResNet-50", "BERT")),
    "Embedding": StandIn(embedded, ("BERT",)),
}
