"""Ways for two workers to differ. Each is given a way to wrap a model, and the worker's index."""

import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, ops, optimizers

from replicate._compat import keras_variables
from tests.parts import X, Y, stack


def linear(*before):
    return lambda: stack((8,), *before, layers.Dense(3))


def train(model, optimizer="sgd", loss="mse", *given, epochs=2, **compiling):
    model.compile(optimizer, loss, **compiling)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, Y, batch_size=22, epochs=epochs, callbacks=list(given), verbose=0)
    return [str(w.message) for w in caught if "workers" in str(w.message)], model.get_weights()


class Scaled(layers.Layer):
    def __init__(self, gain=1.0, talks=False, eager=False):
        super().__init__()
        self.gain, self.talks, self.eager = gain, talks, eager

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if self.talks:
            tf.print(tf.shape(x)[1], output_stream="file:///dev/null")
        if self.eager:
            return tf.ensure_shape(tf.py_function(lambda t: t * self.gain, [x], x.dtype), x.shape)
        return x * self.gain


class Unrepeatable(layers.Layer):
    """The gradient of its weight's own work is never twice the same, as with some GPU kernels."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], initializer="ones")

    def call(self, x):
        def noisy(gradient):
            return np.random.default_rng().normal(gradient, 0.01).astype(gradient.dtype)

        @tf.custom_gradient
        def same(gain):
            return tf.identity(gain), lambda g: tf.numpy_function(noisy, [g], g.dtype, False)

        return x * same(tf.convert_to_tensor(self.gain))


def skipping(is_early):
    x = keras.Input((8,))
    first = layers.Dense(8)(x)
    return keras.Model(x, layers.Dense(3)(layers.Dense(8)(first) + (x if is_early else first)))


def adapted(rows):
    layer = layers.Normalization()
    layer.adapt(rows)
    return layer


def power(exponent):
    return lambda y, outputs: ops.mean(abs(y - outputs) ** exponent, -1)


def decaying(excluded):
    optimizer = optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=excluded)
    return optimizer


def changing(index, change, hook="on_epoch_begin"):
    """A callback that the chief lacks."""
    callback = callbacks.LambdaCallback(**{hook: lambda *_: change(callback.model)})
    return [callback] * index


def nudge(model):
    kernel = model.weights[0]
    kernel.assign(np.nextafter(kernel.numpy(), 9))


def cosine(steps):
    return optimizers.schedules.CosineDecay(0.1, steps)


# What the error names, and the job.
REFUSED = {
    "'momentum': 0.9": lambda wrap, i: train(wrap(linear()), optimizers.SGD(momentum=0.9 * i)),
    "decay_steps': 11": lambda wrap, i: train(wrap(linear()), optimizers.SGD(cosine(10 + i))),
    "'weight decay': False": lambda wrap, i: train(wrap(linear()), decaying(["bias"] * i)),
    "'loss': 'mae'": lambda wrap, i: train(wrap(linear()), "sgd", ["mse", "mae"][i]),
    "'loss.label_smoothing': 0.5": lambda wrap, i: train(
        wrap(linear()), "sgd", keras.losses.BinaryCrossentropy(label_smoothing=0.5 * i)
    ),
    "'exponent': 3": lambda wrap, i: train(wrap(linear()), "sgd", power(2 + i)),
    "'epochs': 3": lambda wrap, i: train(wrap(linear()), epochs=2 + i),
    "'negative_slope': 0.5": lambda wrap, i: wrap(linear(layers.LeakyReLU(0.5 * i))),
    "'kernel_regularizer.l2': 2": lambda wrap, i: wrap(
        linear(layers.Dense(8, kernel_regularizer=keras.regularizers.L2(1 + i)))
    ),
    "'gain': 2": lambda wrap, i: train(wrap(linear(Scaled(1 + i)))),
    "'gain': 3": lambda wrap, i: wrap(linear(Scaled(2 + i)))(X),
    "compute different things": lambda wrap, i: train(wrap(lambda: skipping(i))),
    "normalization": lambda wrap, i: train(wrap(linear(adapted(X[i::2])))),
    "epoch 1, 'SGD/learning_rate' on worker": lambda wrap, i: train(
        wrap(linear()),
        optimizers.SGD(name="SGD"),
        "mse",
        *changing(i, lambda model: model.optimizer.learning_rate.assign(0.5)),
    ),
    "bias' on worker": lambda wrap, i: train(
        wrap(linear()),
        "sgd",
        "mse",
        *changing(i, lambda model: model.weights[1].assign_add([0, 1e-4, 0])),
    ),
}


def harmless(wrap, index):
    """Names, first values, seeds and printing."""
    start = keras.initializers.RandomNormal(stddev=1 + index)
    dense = layers.Dense(8, kernel_initializer=start, name=f"of_{index}")
    dropout = layers.Dropout(0.1, seed=index)
    model = wrap(linear(dense, dropout, Scaled(talks=not index)))
    sample = changing(
        index, lambda _: keras_variables.storage(dropout.variables[0]).assign_add([0, 1])
    )
    return train(model, "adam", power(2), *sample)


# What the chief's warning names, if there is one, and the job. All end on the same weights.
ALLOWED = {
    "harmless": (None, harmless),
    "rounding": (None, lambda wrap, i: train(wrap(linear()), "sgd", "mse", *changing(i, nudge))),
    "unrepeatable": (None, lambda wrap, i: train(wrap(linear(Unrepeatable())))),
    "rate": (
        "'learning_rate': 0.02",
        lambda wrap, i: train(wrap(linear()), optimizers.SGD(0.01 * (1 + i))),
    ),
    "python": ("'gain': 2", lambda wrap, i: train(wrap(linear(Scaled(1 + i, eager=True))))),
}
