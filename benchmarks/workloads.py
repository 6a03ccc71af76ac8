"""The models that are timed, each with a batch of data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers


@dataclasses.dataclass
class Workload:
    build: Callable[[], keras.Model]
    batch_size: int
    vocabulary: int = 2  # integer inputs are ids below this

    def batch(self, model: keras.Model) -> tuple[Any, Any]:
        random = np.random.default_rng(0)

        def rows(tensor: Any) -> Any:
            shape = [self.batch_size, *(size or 32 for size in tensor.shape[1:])]
            if tensor.dtype == "int32":
                return random.integers(1, self.vocabulary, shape, "int32")
            return random.random(shape, "float32")

        x = [rows(tensor) for tensor in model.inputs]
        *steps, classes = model.outputs[0].shape[1:]
        y = random.integers(0, classes, [self.batch_size, *(n or 32 for n in steps)], "int32")
        return (x[0] if len(x) == 1 else tuple(x)), y


def classifier(shape: tuple, *body: Any, classes: int = 10, dtype: str = "float32") -> keras.Model:
    x = inputs = keras.Input(shape, dtype=dtype)
    for layer in body:
        x = layer(x)
    return keras.Model(inputs, layers.Dense(classes, "softmax")(x))


def mlp() -> keras.Model:
    return classifier((784,), layers.Dense(2048, "relu"), layers.Dense(2048, "relu"))


def cnn() -> keras.Model:
    def block(filters: int) -> list[Any]:
        convolution = layers.Conv2D(filters, 3, activation="relu")
        return [convolution, layers.BatchNormalization(), layers.MaxPool2D()]

    return classifier((28, 28, 1), *block(32), *block(64), layers.Flatten(), layers.Dropout(0.3))


def lstm() -> keras.Model:
    return classifier((32, 64), layers.LSTM(256))


def transformer_block(x: Any) -> Any:
    width = x.shape[-1]
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
    hidden = layers.Dense(4 * width, "relu")(x)
    return layers.LayerNormalization()(x + layers.Dense(width)(hidden))


def transformer(blocks: int = 2, tokens: int = 32) -> keras.Model:
    body = [transformer_block] * blocks
    return classifier((tokens, 128), *body, layers.GlobalAveragePooling1D())


def embedding() -> keras.Model:
    body = layers.Embedding(200_000, 32), layers.GlobalAveragePooling1D(), layers.Dense(64, "relu")
    return classifier((16,), *body, dtype="int32")


def language_model() -> keras.Model:
    body = layers.Embedding(30_000, 128), transformer_block
    return classifier((32,), *body, classes=30_000, dtype="int32")


def bert_block(x: Any) -> Any:
    attended = layers.MultiHeadAttention(12, 64, dropout=0.1)(x, x)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
    hidden = layers.Dense(768)(layers.Dense(3072, "gelu")(x))
    return layers.LayerNormalization()(x + layers.Dropout(0.1)(hidden))


def bert() -> keras.Model:
    """BERT-base, less its embeddings of positions and segments."""
    body = layers.Embedding(30_000, 768), layers.LayerNormalization(), *[bert_block] * 12
    return classifier((128,), *body, lambda x: x[:, 0], layers.Dense(768, "tanh"), dtype="int32")


def u_net() -> keras.Model:
    """The U-Net of Ronneberger et al., with padded convolutions, on images of 256 by 256."""

    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = inputs = keras.Input((256, 256, 3))
    skipped = []
    for filters in 64, 128, 256, 512:
        skipped.append(block(x, filters))
        x = layers.MaxPool2D()(skipped[-1])
    x = block(x, 1024)
    for skip in reversed(skipped):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.Concatenate()([skip, x]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(3, 1, activation="softmax")(x))


FIVE = {
    "MLP": Workload(mlp, 256),
    "CNN": Workload(cnn, 256),
    "LSTM": Workload(lstm, 128),
    "Transformer": Workload(transformer, 64),
    "Embedding": Workload(embedding, 512, 200_000),
}
WORKLOADS = {**FIVE, "Language model": Workload(language_model, 32, 30_000)}
# For real GPUs. The rows are one GPU's.
FULL_SIZE = {
    "ResNet-50": Workload(lambda: keras.applications.ResNet50(weights=None), 32),
    "BERT": Workload(bert, 16, 30_000),
}
