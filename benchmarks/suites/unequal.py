"""Two emulated GPUs, of which one is half as quick: `fit` against the quick one alone."""

import contextlib
import io
import statistics
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import replicate
from benchmarks import fresh
from benchmarks.report import Bench
from tests import fakegpu

ROWS, WIDTH, DEPTH, STEPS = 192, 64, 6, 6
ROW_SECONDS = 2e-4  # for each row of a product. A step on the quick GPU then takes 0.7 s.
ENTRANTS: dict[str, dict[str, Any] | None] = {
    "Plain Keras on the quick GPU": None,
    "Equal shares": {},
    "`shares=[2, 1]`": {"shares": [2, 1]},
    '`weights_device="auto"`': {"weights_device": "auto"},
}


def model_fn() -> keras.Model:
    body = (keras.layers.Dense(WIDTH, "relu") for _ in range(DEPTH))
    return keras.Sequential([keras.Input((WIDTH,)), *body, keras.layers.Dense(1)])


def step_seconds(devices: list[str], options: dict[str, Any] | None) -> tuple[float, str]:
    """The median step of `fit`, and the arguments that "auto" has printed."""
    fakegpu.set_speeds(row=ROW_SECONDS)
    model = (
        model_fn() if options is None else replicate.to_multi_gpu(model_fn, len(devices), **options)
    )
    model.compile("adam", "mse")
    ticks, x = [], np.ones((ROWS * STEPS, WIDTH), "float32")

    def tick(batch: int, logs: Any) -> None:
        tf.test.experimental.sync_devices()
        ticks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=tick)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        model.fit(x, x[:, :1], ROWS, verbose=0, callbacks=[clock])
    return statistics.median(np.diff(ticks)), said.getvalue().partition("pass ")[2].strip(".\n")


def run(bench: Bench) -> None:
    with fresh.emulating(2, FAKEGPU_SPEED="1,0.5") as devices:
        found = {name: fresh.call(step_seconds, devices, own) for name, own in ENTRANTS.items()}
    (alone, _), *_ = found.values()
    bench.say("The limit of the speed-up is 1.5.")
    bench.table(
        ["", "Speed-up", "It chose"], [[n, alone / s, pin] for n, (s, pin) in found.items()]
    )
