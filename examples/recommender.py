"""Train a recommender whose embedding tables are shared out over the GPUs.

The ratings are made up: each is the product of a user's and an item's hidden tastes, plus noise.
"""

import quiet  # noqa: F401

# isort: split
import keras
import numpy as np
from common import start
from keras import layers

import replicate

SIZES = {"user": 2000, "item": 1000}
RATINGS, BATCH_SIZE, WIDTH = 200_000, 1024, 32


def ratings() -> tuple[dict[str, np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    ids = {name: rng.integers(0, size, RATINGS) for name, size in SIZES.items()}
    users, items = (rng.normal(size=(size, 4))[ids[name]] for name, size in SIZES.items())
    return ids, (users * items).mean(1) + rng.normal(0, 0.1, RATINGS)


def model_fn() -> keras.Model:
    ids = {name: keras.Input((), dtype="int32", name=name) for name in SIZES}
    rows = [
        layers.Embedding(size, WIDTH, name=f"{name}s")(ids[name]) for name, size in SIZES.items()
    ]
    features = layers.Concatenate()([*rows, layers.Multiply()(rows)])
    return keras.Model(ids, layers.Dense(1)(layers.Dense(64, "relu")(features)))


def main() -> None:
    arguments = start(__doc__, "recommender", epochs=5)
    keras.utils.set_random_seed(0)
    # Each table that fits moves to a GPU, and only ids and looked-up rows travel.
    model = replicate.to_multi_gpu(model_fn, arguments.gpus, weights_device="spread")
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(*ratings(), BATCH_SIZE, arguments.epochs, validation_split=0.1)
    model.summary()
    model.save(arguments.output / "model.keras")


if __name__ == "__main__":
    main()
