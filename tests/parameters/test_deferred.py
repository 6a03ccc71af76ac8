"""A weight that is loaded draws no random values, and any other draws the usual ones."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import initializers, layers

import replicate
from tests.rig import DEVICES, HOST, assert_close, pair, parallelize

WIDTH = 1024


def build(use=lambda layer: None, **options):
    keras.utils.set_random_seed(3)
    inputs, layer = keras.Input((WIDTH,)), layers.Dense(WIDTH, **options)
    model = keras.Model(inputs, layers.Dense(WIDTH)(layer(inputs)))
    use(layer)
    return model


def assert_built_alike(make):
    with tf.device(HOST):  # A call inside `make` would round differently on a GPU.
        plain = make()
    for own, usual in zip(parallelize(make).get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(own, usual)


def test_a_loaded_weight_draws_nothing(tmp_path, monkeypatch):
    saved, drawn, usual = build(), [], initializers.VarianceScaling.__call__
    saved.save(tmp_path / "model.keras")

    def draw(self, shape, dtype=None):
        drawn.append(shape)
        return usual(self, shape, dtype)

    monkeypatch.setattr(initializers.VarianceScaling, "__call__", draw)
    loaded = replicate.load_model(tmp_path / "model.keras", devices=DEVICES)
    assert not drawn
    np.testing.assert_array_equal(loaded.get_weights()[0], saved.get_weights()[0])


def assign_in_a_graph_that_never_runs(layer):
    tf.function(lambda: layer.kernel.assign(tf.zeros((WIDTH, WIDTH)))).get_concrete_function()


def fail_to_assign(layer):
    with pytest.raises(ValueError, match="shape"):
        layer.kernel.value.assign(tf.zeros(3))


USES = {
    "none": lambda layer: None,
    "call": lambda layer: layer.bias.assign(layer(tf.ones((1, WIDTH)))[0]),
    "traced call": lambda layer: layer.bias.assign(tf.function(layer)(tf.ones((1, WIDTH)))[0]),
    "add": lambda layer: layer.kernel.assign_add(tf.ones((WIDTH, WIDTH))),
    "assign a row": lambda layer: layer.kernel.value[0].assign(tf.ones(WIDTH)),
    "assign itself": lambda layer: layer.kernel.value.assign(layer.kernel.value),
    "copy": lambda layer: layer.bias.assign(copy.deepcopy(layer.kernel.value)[0]),
    "other seed": lambda layer: setattr(layer.kernel_initializer, "seed", 1),
    "quantize": lambda layer: layer.quantize("int8"),
    "unused graph": assign_in_a_graph_that_never_runs,
    "failure": fail_to_assign,
}


@pytest.mark.parametrize("use", USES)
def test_any_other_use_finds_the_usual_values(use):
    assert_built_alike(lambda: build(USES[use]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_weights_of_any_type(dtype):
    assert_built_alike(lambda: build(dtype=dtype))


def test_an_initializer_with_state_draws_in_its_turn():
    def make():
        shared = initializers.RandomNormal(seed=keras.random.SeedGenerator(1))
        model = keras.Sequential([keras.Input((WIDTH,))])
        for initializer in shared, shared, *[lambda shape, dtype: np.random.random(shape)] * 2:
            model.add(layers.Dense(WIDTH, kernel_initializer=initializer))
        for layer in model.layers[::2]:
            layer.kernel.assign(tf.zeros((WIDTH, WIDTH)))
        return model

    assert_built_alike(lambda: np.random.seed(0) or make())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("form", [np.asarray, np.transpose, np.float32, np.ndarray.tolist])
def test_an_array_is_assigned_as_keras_would_assign_it(dtype, form):
    given = form(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))
    assert_built_alike(lambda: build(lambda layer: layer.kernel.assign(given), dtype=dtype))


def test_tensorflow_is_never_handed_a_large_array_whole(monkeypatch):
    """It would copy that array twice."""
    given, sizes, usual = np.ones((WIDTH, WIDTH), "float32"), [], tf.convert_to_tensor

    def convert(value, *args, **kwargs):
        sizes.extend([value.size] if isinstance(value, np.ndarray) else [])
        return usual(value, *args, **kwargs)

    monkeypatch.setattr(tf, "convert_to_tensor", convert)
    model = parallelize(lambda: build(lambda layer: layer.kernel.assign(given)))
    assert 0 < max(sizes) <= given.size // 8
    given += 1
    assert (model.get_weights()[0] == 1).all()


def test_weights_can_be_copied_between_models_that_share_a_large_layer():
    def build():
        shared = layers.Dense(512)
        old, new = (keras.Sequential([keras.Input((512,)), shared]) for _ in range(2))
        for target, source in zip(new.weights, old.weights, strict=True):
            target.assign(source)
        return new

    assert_close(*(model.get_weights() for model in pair(build, 2)), 0)
