"""Train a small model on this machine's GPUs, beside one device and beside MirroredStrategy.

Each function prints Markdown, and tells whether it found the machine sound.
"""

import contextlib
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


def parallel_model(build: Callable[[], keras.Model], gpus: list[str], place: str) -> ParallelModel:
    options = Options(Layout(hardware.HOST, tuple(zip(gpus))))
    with tf.device(hardware.HOST), deferred.initial_values():
        template = build()
    return ParallelModel(Engine(template, options.with_weights_on(place), ALONE))


def _convolutional() -> keras.Model:
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(16, 3, activation="tanh"), layers.BatchNormalization(), layers.Flatten()]
    return keras.Sequential(
        [keras.Input((8, 8, 3)), *body, layers.Dense(64, "tanh"), layers.Dense(1)]
    )


def compare(gpus: list[str]) -> bool:
    tf.config.experimental.enable_tensor_float_32_execution(False)
    rng, rows = np.random.default_rng(0), 8 * len(gpus)
    x, y = rng.random((3 * rows, 8, 8, 3), "f"), rng.random((3 * rows, 1), "f")

    def trained(model: keras.Model, jit_compile: bool | str) -> np.ndarray:
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", jit_compile=jit_compile)
        model.fit(x, y, rows, shuffle=False, verbose=0)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    with tf.device(hardware.HOST):
        start = np.concatenate([weight.ravel() for weight in _convolutional().get_weights()])
        want = trained(_convolutional(), False)
    gaps = {
        name: np.abs(trained(parallel_model(_convolutional, gpus, place), "auto") - want).max()
        / np.abs(want - start).max()
        for name, place in PLACES.items()
    }
    print("Three steps of a convolutional net, against plain Keras on the CPU. A figure is the")
    print(f"largest difference in a weight, over the largest change. Up to {_TOLERANCE} passes.\n")
    hardware.print_table(["", "Difference"], ([name, f"{gap:.1e}"] for name, gap in gaps.items()))
    return all(gap <= _TOLERANCE for gap in gaps.values())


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
                f"replicate, {name}", parallel_model(_dense, gpus, place), contextlib.nullcontext
            )
        strategy = tf.distribute.MirroredStrategy(gpus)  # It comes last, as NCCL may hang.
        with strategy.scope():
            model = _dense()
        yield row("MirroredStrategy", model, strategy.scope)

    print(f"`fit` of {_DEPTH} Dense layers of {_WIDTH}, with Adam, and {rows} rows on each GPU.")
    print(f"Each has its own default for XLA. The limit of the speed-up is {len(gpus)}.\n")
    hardware.print_table(["", "A step", "Speed-up"], entrants())
    return True
