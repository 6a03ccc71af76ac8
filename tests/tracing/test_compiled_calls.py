"""Layers that hold a function with `jit_compile=True`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.rig import assert_close, our_warnings, pair, slow

X = np.random.default_rng(0).normal(size=(10, 6, 4)).astype("float32")
Y = X[:, 0, :1]


class Compiled(layers.Layer):
    """Its function is traced once, and keeps the variables' handles."""

    def __init__(self, body):
        super().__init__()
        self.function = tf.function(lambda x: body(self, x), jit_compile=True, autograph=False)

    def build(self, shape):
        self.kernel = self.add_weight((4, 4))
        self.count = self.add_weight((), "ones", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(x)


def reads(layer, x):
    return tf.nn.silu(x @ layer.kernel) * layer.count


def assigns(layer, x):
    before = layer.count * 1.0
    layer.count.assign_add(0.5)
    return x @ layer.kernel * before / layer.count


def calls_another(layer, x):
    return tf.function(lambda y: reads(layer, y), autograph=False)(x) + x


def loops(layer, x):
    def turn(i, y):
        return i + 1, tf.tanh(y @ layer.kernel)

    return tf.while_loop(lambda i, _: i < 2, turn, (0, x), maximum_iterations=2)[1]


class GroupedCell(layers.Layer):
    state_size = 4

    def build(self, shape):
        self.convolution = layers.Conv1D(4, 1, groups=2)
        self.convolution.build((None, 1, 4))

    def call(self, x, states):
        y = tf.tanh(self.convolution(x[:, None])[:, 0] + states[0])
        return y, [y]


LAYERS = {
    "grouped": lambda: layers.Conv1D(4, 3, groups=2),
    "grouped_in_a_loop": lambda: layers.RNN(GroupedCell(), return_sequences=True),
    **{f.__name__: lambda f=f: Compiled(f) for f in (reads, assigns, calls_another, loops)},
}


def around(name):
    body = layers.Dense(4), LAYERS[name](), layers.GlobalAveragePooling1D(), layers.Dense(1)
    return keras.Sequential([keras.Input(X.shape[1:]), *body])


@pytest.mark.parametrize(
    ("place", "xla"), [({}, False), slow({"weights_device": "spread"}, True)], ids=str
)
@pytest.mark.parametrize("name", LAYERS)
def test_it_is_spread_and_trains_as_on_one_device(name, place, xla):
    plain, parallel = pair(lambda: around(name), 2, **place)
    plain.supports_jit = True  # Keras differentiates a compiled loop only within a compiled step.
    plain.compile("sgd", "mse", jit_compile=name == "loops")
    parallel.compile("sgd", "mse", jit_compile=xla)
    with our_warnings() as warned:
        for model in plain, parallel:
            model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
    assert_close(plain.get_weights(), parallel.get_weights())
    assert not warned


def test_its_gradient_can_be_differentiated():
    def penalty_gradients(model):
        x = tf.constant(X)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = model(x)
            penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, model.trainable_weights[:-1])

    assert_close(*map(penalty_gradients, pair(lambda: around("reads"), 2)))
