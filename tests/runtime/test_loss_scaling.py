"""Keras's loss scaling, traced with no conditional."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from tests.rig import assert_close, ops_by_device, pair, slow

IDS = np.random.default_rng(0).integers(0, 20, (8, 3))
OPTIMIZERS = {
    "adamw": lambda: optimizers.AdamW(0.01, weight_decay=0.1, global_clipnorm=1.0),
    "sgd": lambda: optimizers.SGD(0.1, momentum=0.9, use_ema=True),
    "nadam": lambda: optimizers.Nadam(0.01),
    "overwriting": lambda: optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=2),
    "accumulating": lambda: optimizers.RMSprop(0.01, gradient_accumulation_steps=2),
}


def build():
    bounded = layers.Dense(64, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.5))
    body = layers.Embedding(20, 16), layers.Flatten(), bounded, layers.Dense(64), layers.Dense(1)
    return keras.Sequential([keras.Input((3,), dtype="int32"), *body])


def scaling(inner):
    return optimizers.LossScaleOptimizer(inner, initial_scale=8.0, dynamic_growth_steps=2)


@pytest.mark.parametrize(
    ("place", "xla"),
    [
        ({"weights_device": "spread"}, False),
        slow({"weights_device": "spread"}, True),
        slow({}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_are_taken_and_skipped_as_in_keras(name, place, xla):
    plain, parallel = pair(build, 2, **place)
    plain.compile(scaling(OPTIMIZERS[name]()), "mse")
    parallel.compile(scaling(OPTIMIZERS[name]()), "mse", jit_compile=xla)
    for last in 1.0, np.inf, 1.0, 1.0, np.nan, 1.0:  # Only the second GPU's slice has it.
        for model in plain, parallel:
            model.train_on_batch(IDS, np.array([*[0.5] * 7, last], "float32"))
        assert_close(*([*m.weights, *m.optimizer.variables] for m in (plain, parallel)), 1e-4)
    assert float(parallel.optimizer.dynamic_scale) == 4


def test_the_update_has_no_conditional():
    _, parallel = pair(build, 2, weights_device="spread")
    parallel.compile(scaling(optimizers.Adam()), "mse", jit_compile=True)
    assert not ops_by_device(lambda: parallel.train_on_batch(IDS, np.ones(8)), "If", "Switch")
