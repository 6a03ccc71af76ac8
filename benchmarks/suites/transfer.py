"""The stalls of transfer learning with ResNet50, each entrant in a new process.

The recipe is that of Keras's guide: train a new head on a frozen network, then unfreeze the top of
that network, compile again and go on. Each epoch and each validation ends in a short batch.
"""

import time

import keras
import numpy as np
from keras import layers

import replicate
from benchmarks import fresh
from benchmarks.report import Bench

SIDE, BATCH, SHORT, CLASSES = 64, 16, 10, 5
KINDS = "step", "short batch", "validation", "short validation"


def build() -> keras.Model:
    base = keras.applications.ResNet50(
        include_top=False, weights=None, input_shape=(SIDE, SIDE, 3), pooling="avg"
    )
    base.trainable = False
    images = keras.Input((SIDE, SIDE, 3))
    features = base(layers.RandomFlip("horizontal")(images), training=False)
    return keras.Model(images, layers.Dense(CLASSES)(layers.Dropout(0.2)(features)))


class Clock(keras.callbacks.Callback):
    """This notes the CPU seconds of each batch, whether of training or of validation."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._start = time.process_time()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.seconds.append(time.process_time() - self._start)

    on_test_batch_begin, on_test_batch_end = on_train_batch_begin, on_train_batch_end


def stalls(devices: list[str], place: str | None, jit_compile: bool | str) -> list[float]:
    """The CPU seconds that each batch of a first epoch takes beyond its time in the second."""
    rng = np.random.default_rng(0)
    x = rng.random((BATCH + SHORT, SIDE, SIDE, 3), "float32")
    y, found = rng.integers(0, CLASSES, len(x)), []
    model = (
        replicate.to_multi_gpu(build, devices=devices, weights_device=place) if place else build()
    )
    for phase in range(2):
        for layer in model.get_layer("resnet50").layers if phase else []:
            layer.trainable = layer.name.startswith("conv5") and "_bn" not in layer.name
        loss, clock = keras.losses.SparseCategoricalCrossentropy(from_logits=True), Clock()
        model.compile("adam", loss, metrics=["accuracy"], jit_compile=jit_compile)
        model.fit(x, y, BATCH, 2, verbose=0, callbacks=[clock], validation_data=(x, y))
        first, second = np.reshape(clock.seconds, (2, -1))
        found += np.maximum(first - second, 0).tolist()
    return found


def run(bench: Bench) -> None:
    entrants = [(place, jit) for jit in (False, True, "auto") for place in (None, "CPU:0")]
    rows, plain = [], {}
    with fresh.emulating(4) as devices:
        for place, jit_compile in [*entrants, ("auto", "auto")]:
            own = fresh.call(stalls, devices, place, jit_compile)
            ratio = sum(own) / plain.setdefault(jit_compile, sum(own))
            rows.append([place or "Plain Keras", jit_compile, *own, sum(own), ratio])
    bench.say("Stalls in CPU seconds, on 4 GPUs. The last four follow the second `compile`.")
    bench.table(["Weights", "`jit_compile`", *KINDS, *KINDS, "All", "÷ Plain Keras"], rows)
