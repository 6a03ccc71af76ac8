"""The one list of models that goes through every conformance check. A new model is one entry."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from replicate._compat import keras_loops
from tests import parts, recipes
from tests.parts import ROWS, SEQUENCES, X, Y, around, floats, ints, mlp, padded, stack


@dataclasses.dataclass
class Case:
    build: Callable[[], keras.Model]
    x: Any = dataclasses.field(default_factory=lambda: X)
    y: Any = dataclasses.field(default_factory=lambda: Y)
    settings: Callable[[], dict] = dict
    sample_weight: Any = None
    options: dict = dataclasses.field(default_factory=dict)
    tolerance: float = 3e-5
    reloads_as_saved: bool = True  # KerasHub compiles a task afresh, and merges its adapters
    notices: tuple = ()  # what each one is about

    def compile(self, model):
        defaults = {"optimizer": keras.optimizers.SGD(0.05, 0.9), "loss": "mse"}
        model.compile(**{**defaults, **self.settings()})
        return model

    def batch(self, start=0, stop=10):
        return keras.tree.map_structure(
            lambda data: _rows(data, start, stop), (self.x, self.y, self.sample_weight)
        )

    def exercise(self, model):
        """All that `fit`, `evaluate` and `predict` give, and the weights after them."""
        data = {"x": self.x, "batch_size": 10, "verbose": 0}
        labelled = {**data, "y": self.y, "sample_weight": self.sample_weight}
        return {
            "history": self.compile(model).fit(**labelled, epochs=2, shuffle=False).history,
            "scores": model.evaluate(**labelled, return_dict=True),
            "predictions": model.predict(**data),
            "weights": model.get_weights(),
        }


def _rows(data, start, stop):
    if isinstance(data, tf.SparseTensor):
        return tf.sparse.from_dense(tf.sparse.to_dense(data)[start:stop])
    return None if data is None else data[start:stop]


def cnn():
    return stack(
        (8, 8, 1),
        layers.Conv2D(4, 3, activation="tanh"),
        layers.MaxPool2D(),
        layers.Reshape((-1, 4)),
        layers.Flatten(),
        layers.Dense(3),
    )


def stateless_layers():
    repeat, halve = layers.RepeatVector(4, name="repeat"), layers.Lambda(parts.halve)
    return stack((8,), layers.Dense(5), repeat, halve, layers.SimpleRNN(3, unroll=True))


def dict_io():
    a, b = keras.Input((8,), name="a"), keras.Input((5,), name="b")
    h = layers.Dense(6, "tanh")(ops.concatenate([a, b], -1))
    return keras.Model(
        {"a": a, "b": b}, {"u": layers.Dense(3, name="u")(h), "v": layers.Dense(2, name="v")(h)}
    )


def nested_and_shared():
    inner = keras.Input((8,))
    hidden = mlp()(inner)
    twin = keras.Model(inner, [hidden, layers.Dense(2)(hidden)], name="twin")
    twin.layers[1].layers[0].trainable = False
    a, b = keras.Input((8,)), keras.Input((8,))
    (first, second), (other, _) = twin(a), twin(b)
    return keras.Model([a, b], [layers.Dense(3, name="u")(first - other), second])


def seq2seq():
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    _, *state = layers.LSTM(6, return_state=True)(layers.Embedding(9, 4, mask_zero=True)(source))
    embedded = layers.Embedding(7, 4, mask_zero=True)(target)
    decoded = layers.LSTM(6, return_sequences=True)(embedded, initial_state=state)
    return keras.Model([source, target], layers.Dense(7, "softmax")(decoded))


def state_as_input():
    steps, state = keras.Input((5, 4)), keras.Input((3,))
    return keras.Model(
        [steps, state], layers.Dense(3)(layers.SimpleRNN(3)(steps, initial_state=state))
    )


def tagger():
    body = layers.Embedding(9, 4, mask_zero=True), layers.Dense(5), layers.Dense(7, "softmax")
    return stack((6,), *body, dtype="int32")


def transformer():
    tokens = keras.Input((5,), dtype="int32")
    x = parts.Positions()(layers.Embedding(9, 4)(tokens))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, use_bias=False)(x, x))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def regularized():
    dense = layers.Dense(6, kernel_regularizer="l2", activity_regularizer="l1")
    return around(dense, parts.Penalty("mean"), parts.Penalty("sum"))


def fine_tuned():
    """What `training=False` on a nested model reaches depends on the version of Keras."""
    base = stack((8,), layers.Dense(6), layers.BatchNormalization(synchronized=True))
    inputs = keras.Input((8,))
    features = layers.BatchNormalization(synchronized=True)(base(inputs, training=False))
    return keras.Model(inputs, layers.Dense(3)(ops.tanh(features)))


def own_loss():
    inputs = keras.Input((8,))
    return parts.OwnLoss(inputs, mlp()(inputs))


def text():
    words = layers.TextVectorization(vocabulary=["a", "b", "c"])
    pooled = layers.Embedding(5, 4), layers.GlobalAveragePooling1D()
    return stack((), words, *pooled, layers.Dense(4), layers.Dense(3), dtype="string")


def ragged():
    pooled = layers.Lambda(_sum_steps, output_shape=(4,))
    return stack((None, 4), pooled, layers.Dense(4), layers.Dense(3), ragged=True)


@parts.serializable
def _sum_steps(x):
    return tf.reduce_sum(x, 1)


def batch_mean_output():
    inputs = keras.Input((8,))
    return keras.Model(inputs, ops.mean(mlp()(inputs), axis=0, keepdims=True) + inputs[:, :3])


def saturated(activation, y, loss):
    """Probabilities round to 0 and 1, so the loss is right only if it finds the logits."""
    return Case(
        lambda: stack((8,), layers.Dense(8), layers.Dense(3, activation)),
        30 * X,
        y,
        lambda: {"loss": loss, "optimizer": keras.optimizers.SGD(1e-4)},
        tolerance=2e-4,
    )


def classes():
    return {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}


def adam():
    return {"optimizer": keras.optimizers.Adam(0.01, epsilon=1e-4)}


CASES = {
    "mlp": Case(
        mlp,
        settings=lambda: {**adam(), "metrics": ["mae"], "weighted_metrics": ["mse"]},
        sample_weight=np.abs(floats()),
    ),
    "cnn": Case(cnn, floats(8, 8, 1)),
    "stateless_layers": Case(stateless_layers),
    "dict_io": Case(
        dict_io,
        {"a": X, "b": floats(5)},
        {"u": Y, "v": floats(2)},
        lambda: {"loss": {"u": "mse", "v": "mae"}, "metrics": {"u": ["mae"]}},
    ),
    "nested_and_shared": Case(
        nested_and_shared,
        [X, X[::-1]],
        [Y, floats(2)],
        lambda: {"loss": ["mse", "mae"], "loss_weights": [1.0, 0.3]},
    ),
    "seq2seq": Case(seq2seq, [padded(9, 6), padded(7, 5)], ints(7, 5), classes),
    "state_as_input": Case(state_as_input, [floats(5, 4), Y]),
    "masked_loss": Case(tagger, padded(9, 6), ints(7, 6), lambda: {**classes(), **adam()}),
    "transformer": Case(transformer, ints(9, 5), settings=adam),
    "stateful_lstm": Case(parts.stateful_lstm, SEQUENCES, Y[:20]),
    "regularized": Case(regularized),
    "saturated_softmax": saturated("softmax", ints(3), "sparse_categorical_crossentropy"),
    "saturated_sigmoid": saturated("sigmoid", ints(2, 3), "binary_crossentropy"),
    "whole_batch_loss": Case(
        mlp,
        settings=lambda: {
            "loss": parts.contrastive,
            "metrics": [parts.RowCount(), parts.summed_over_ten],
        },
        notices=("The loss",),
    ),
    "subclassed": Case(parts.Subclassed),
    "own_steps": Case(parts.OwnSteps),
    "gan": Case(recipes.Gan),
    # The reference is never compiled, and XLA draws other numbers.
    "diffusion": Case(recipes.Diffusion, settings=lambda: {"jit_compile": False}),
    "vae": Case(recipes.Vae, settings=lambda: {"jit_compile": False}),
    "distilled": Case(recipes.Distilled),
    "triplets": Case(recipes.Triplets),
    # Older versions of Keras trace with the rows open, so nothing says that the targets have any.
    "perceptual": Case(
        mlp,
        settings=lambda: {"loss": recipes.Perceptual()},
        notices=() if keras_loops.TAKES_BATCHES_IN_PYTHON else ("The loss",),
    ),
    "own_fit": Case(recipes.preprocessing),
    "ctc": Case(recipes.speech, floats(5, 4), notices=("Layer 'ctc'",)),
    "own_loss": Case(own_loss),
    "synchronized": Case(lambda: parts.normalized(synchronized=True)),
    "fine_tuned": Case(fine_tuned, X[:20], Y[:20]),
    "assigning_layer": Case(lambda: around(parts.Bookkeeper())),
    "fixed_rows": Case(
        lambda: stack((8,), layers.Dense(4), parts.FixedRows(), layers.Dense(3), batch_size=10),
        X[:20],
        Y[:20],
    ),
    "coupled": Case(
        lambda: around(parts.Center(), layers.Dense(6), layers.Softmax(-2, name="rows")),
        notices=("Layer 'rows'",),
    ),
    "batch_mean": Case(batch_mean_output),
    "strings": Case(text, np.array(["a b", "c", "b c a", "d a"] * 6, object)[:ROWS]),
    "ragged": Case(ragged, tf.RaggedTensor.from_tensor(floats(5, 4), ints(5) + 1)),
    "sparse": Case(
        lambda: stack((8,), layers.Dense(4), layers.Dense(3), sparse=True),
        tf.sparse.from_dense(X * (X > 0)),
        settings=adam,
    ),
    "mixed_bfloat16": Case(
        lambda: around(layers.Dense(16, "tanh", dtype="mixed_bfloat16")), tolerance=2e-2
    ),
}

if importlib.util.find_spec("keras_hub"):
    from tests import hub_models

    WORDS = np.array(hub_models.TEXTS * 2)[:ROWS]
    CASES["hub_text"] = Case(
        hub_models.text_classifier, WORDS, ints(3), hub_models.settings, reloads_as_saved=False
    )
    CASES["hub_lora"] = Case(
        hub_models.adapted,
        hub_models.TOKENS,
        ints(20, 6),
        hub_models.settings,
        reloads_as_saved=False,
    )
