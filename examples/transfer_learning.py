"""Train a new head on a frozen ResNet50, and then fine-tune the network's last blocks.

It downloads ImageNet weights (95 MB). The data is scikit-learn's digits, enlarged to colour images.
"""

import quiet  # noqa: F401

# isort: split
import keras
import numpy as np
from common import start
from keras import layers
from sklearn.datasets import load_digits

import replicate

SIDE, BATCH_SIZE, TRAINING_ROWS = 32, 64, 1500


def build(weights: str | None) -> keras.Model:
    network = keras.applications.ResNet50(
        include_top=False, weights=weights, input_shape=(SIDE, SIDE, 3), pooling="avg"
    )
    network.trainable = False
    images = keras.Input((8, 8, 3))
    enlarged = keras.applications.resnet50.preprocess_input(layers.Resizing(SIDE, SIDE)(images))
    return keras.Model(images, layers.Dense(10)(layers.Dropout(0.2)(network(enlarged))))


def main() -> None:
    text = 'a file of ResNet50 weights with no top, "imagenet" (the default), or "random"'
    arguments = start(__doc__, "transfer_learning", epochs=3, weights=("imagenet", text))
    keras.utils.set_random_seed(0)
    digits = load_digits()
    x, y = np.repeat(digits.images[..., None] * 255 / 16, 3, -1), digits.target
    training, held_out = (
        (x[:TRAINING_ROWS], y[:TRAINING_ROWS]),
        (x[TRAINING_ROWS:], y[TRAINING_ROWS:]),
    )

    weights = None if arguments.weights == "random" else arguments.weights
    model = replicate.to_multi_gpu(lambda: build(weights), arguments.gpus, weights_device="auto")

    def train(learning_rate: float) -> None:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"])
        model.fit(*training, BATCH_SIZE, arguments.epochs, validation_data=held_out)

    train(1e-3)
    # Batch norm stays frozen, so that it keeps ImageNet's statistics.
    for layer in model.get_layer("resnet50").layers:
        layer.trainable = layer.name.startswith("conv5") and isinstance(layer, layers.Conv2D)
    train(1e-5)

    print(replicate.profile(model, *training, batch_size=BATCH_SIZE))
    model.save(arguments.output / "model.keras")


if __name__ == "__main__":
    main()
