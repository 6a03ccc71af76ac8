"""Train a small model on this machine's GPUs, beside one device and beside MirroredStrategy.

Each function prints Markdown, and tells whether it found the machine sound.
"""

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from replicate.diagnostics import hardware
from replicate.driver.engine import Engine
from replicate.driver.options import Options
from replicate.emit.process_group import ALONE
from replicate.ir.layout import Layout
from replicate.model import ParallelModel
from replicate.parameters import deferred
from replicate.util import units
from replicate.util.changes import Scope

PLACES = {"weights on the CPU": "CPU:0", "weights spread": "spread"}
_TOLERANCE = 1e-3
_WIDTH, _DEPTH, _STEPS = 1024, 6, 8
_STEP_SECONDS = 0.03  # The race takes as many rows as keep one GPU busy for this long.


Build = Callable[[], keras.Model]
Results = Iterator[tuple[str, np.ndarray]]
Program = Callable[[keras.Model, bool | str], Results]  # It is given a `jit_compile`.


def _parallel_model(build: Build, gpus: list[str], place: str, memory: int = 0) -> ParallelModel:
    options = Options(Layout(hardware.HOST, tuple(zip(gpus)))).with_weights_on(place)
    with tf.device(hardware.HOST), deferred.initial_values():
        template = build()
    parallel = ParallelModel(engine := Engine(template, options, ALONE))
    capacity = engine.target.capacity._replace(total=memory or engine.target.capacity.total)
    engine.use(dataclasses.replace(engine.target, capacity=capacity))
    return parallel


def _convolutional() -> keras.Model:
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(16, 3, activation="tanh"), layers.BatchNormalization(), layers.Flatten()]
    return keras.Sequential(
        [keras.Input((8, 8, 3)), *body, layers.Dense(64, "tanh"), layers.Dense(1)]
    )


def compare(gpus: list[str]) -> bool:
    rng, rows = np.random.default_rng(0), 8 * len(gpus)
    x, y = rng.random((3 * rows, 8, 8, 3), "f"), rng.random((3 * rows, 1), "f")

    def program(model: keras.Model, jit_compile: bool | str) -> Results:
        start = weights_of(model)
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", jit_compile=jit_compile)
        model.fit(x, y, rows, shuffle=False, verbose=0)
        yield "`fit`", weights_of(model) - start

    return matches("Three steps of a convolutional net", program, _convolutional, gpus)


def matches(what: str, program: Program, build: Build, gpus: list[str], memory: int = 0) -> bool:
    """Compare a program's results with plain Keras's. With `memory`, plan for GPUs of that size."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    with tf.device(hardware.HOST):
        want, gaps = dict(program(build(), False)), []

    def rows() -> Iterator[list[str]]:
        for title, place in PLACES.items():
            for name, got in program(_parallel_model(build, gpus, place, memory), "auto"):
                gaps.append(np.abs(got - want[name]).max() / np.abs(want[name]).max())
                yield [f"{name}, {title}", f"{gaps[-1]:.1e}"]

    print(f"{what}, against plain Keras on the CPU. A figure is the")
    print(f"largest difference, over the largest value or change. Up to {_TOLERANCE} passes.\n")
    hardware.print_table(["", "Difference"], rows())
    return all(gap <= _TOLERANCE for gap in gaps)


def weights_of(model: keras.Model) -> np.ndarray:
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def _dense() -> keras.Model:
    body = (layers.Dense(_WIDTH, "relu") for _ in range(_DEPTH))
    return keras.Sequential([keras.Input((_WIDTH,)), *body, layers.Dense(1)])


def _step_seconds(model: keras.Model, rows: int, scope: Callable[[], Scope]) -> float:
    with scope():
        model.compile("adam", "mse")
    with tf.device(hardware.HOST):
        batch = tf.random.uniform((rows, _WIDTH)), tf.zeros((rows, 1))
        data = tf.data.Dataset.from_tensors(batch).repeat()
    ticks = list[float]()

    def tick(batch: int, logs: dict[str, float]) -> None:
        tf.test.experimental.sync_devices()
        ticks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=tick)
    model.fit(data, steps_per_epoch=_STEPS, shuffle=False, verbose=0, callbacks=[clock])
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ticks[1:]))


def race(gpus: list[str]) -> bool:
    products = _STEP_SECONDS / hardware.product_seconds(gpus[0])
    rows = min(max(round(products * _WIDTH / (3 * _DEPTH)), 8), 8192)
    one = _step_seconds(_dense(), rows, contextlib.nullcontext)

    def row(name: str, model: keras.Model, scope: Callable[[], Scope]) -> list[str]:
        seconds = _step_seconds(model, rows * len(gpus), scope)
        return [name, units.duration(seconds), f"{len(gpus) * one / seconds:.2f}"]

    def entrants() -> Iterator[list[str]]:
        yield ["Plain Keras on one GPU", units.duration(one), "1.00"]
        for name, place in PLACES.items():
            yield row(
                f"replicate, {name}", _parallel_model(_dense, gpus, place), contextlib.nullcontext
            )
        strategy = tf.distribute.MirroredStrategy(gpus)  # It comes last, as NCCL may hang.
        with strategy.scope():
            model = _dense()
        yield row("MirroredStrategy", model, strategy.scope)

    print(f"`fit` of {_DEPTH} Dense layers of {_WIDTH}, with Adam, and {rows} rows on each GPU.")
    print(f"Each has its own default for XLA. The limit of the speed-up is {len(gpus)}.\n")
    hardware.print_table(["", "A step", "Speed-up"], entrants())
    return True
