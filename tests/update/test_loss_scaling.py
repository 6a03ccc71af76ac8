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


def before_batch_norm():
    """The convolution's bias has no gradient on the whole batch, and a large one on a slice."""
    ids = keras.Input((6,), dtype="int32")
    x = layers.SpatialDropout1D(0.2)(layers.Embedding(50, 8)(ids))
    norm = layers.BatchNormalization()
    x = norm(layers.SeparableConv1D(8, 3, padding="same")(x)) + norm(layers.GaussianNoise(0.1)(x))
    return keras.Model(ids, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


@pytest.fixture
def mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("place", [{"weights_device": "spread"}, slow({})], ids=str)
def test_batch_norm_skips_no_update_that_one_device_takes(place, mixed_float16):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 50, (23, 6)), rng.normal(size=(23, 2))
    plain, parallel = pair(before_batch_norm, 3, **place)
    for model in plain, parallel:
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(x, y, batch_size=10, epochs=6, shuffle=False, verbose=0)
    assert int(parallel.optimizer.inner_optimizer.iterations) == 18
    assert_close(*([*m.weights, *m.optimizer.variables] for m in (plain, parallel)), 1e-3)


class Scaled(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return x * keras.ops.exp(keras.ops.reshape(self.scale, (1, 1, -1)) - 1)


@pytest.mark.parametrize("xla", [False, slow(True)])
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (lambda: layers.Dense(2), {}),
        (lambda: layers.Dense(2, lora_rank=1), {"micro_batches": 2}),
        (lambda: layers.Conv1D(2, 1), {"weights_device": "spread"}),
        (lambda: layers.EinsumDense("abc,cd->abd", (1, 2), bias_axes="d"), {"recompute": True}),
        (Scaled, {}),
    ],
    ids=["dense", "lora", "convolution", "einsum", "scale"],
)
def test_a_step_is_taken_when_only_the_slices_terms_overflow(layer, options, xla, mixed_float16):
    """A GPU adds a batch's terms in float32. A CPU does not, so the reference is in float32."""
    x, y = np.full((64, 1, 2), 0.5), np.repeat([16.0, -16.0], 32).reshape(64, 1, 1) * np.ones(2)
    _, parallel = pair(lambda: keras.Sequential([keras.Input((1, 2)), layer()]), 2, **options)
    parallel.compile("sgd", "mse", jit_compile=xla)
    keras.config.set_dtype_policy("float32")
    plain = keras.Sequential([keras.Input((1, 2)), layer()])
    plain.compile("sgd", "mse")
    plain.set_weights(parallel.get_weights())
    for model in plain, parallel:
        model.train_on_batch(x, y)
    assert int(parallel.optimizer.inner_optimizer.iterations) == 1
    assert_close(plain.weights, parallel.weights, 1e-3)
