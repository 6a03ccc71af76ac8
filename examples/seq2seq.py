"""Train an encoder and a decoder to spell the words of Python's help text backwards.

As two workers: python -m replicate.launch --workers 2 examples/seq2seq.py
"""

import re
from pydoc_data.topics import topics

import quiet  # noqa: F401

# isort: split
import keras
import numpy as np
from common import start
from keras import layers

import replicate

LONGEST, UNITS, BATCH_SIZE = 8, 128, 64
ALPHABET = " ^$abcdefghijklmnopqrstuvwxyz"  # padding, start and end come first


def model_fn() -> keras.Model:
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    letters = layers.Embedding(len(ALPHABET), 32, mask_zero=True, name="letters")
    _, *state = layers.LSTM(UNITS, return_state=True, name="encoder")(letters(source))
    decoder = layers.LSTM(UNITS, return_sequences=True, return_state=True, name="decoder")
    decoded, *_ = decoder(letters(target), initial_state=state)
    chances = layers.Dense(len(ALPHABET), activation="softmax", name="chances")(decoded)
    return keras.Model([source, target], chances, name="seq2seq")


def encode(words: list[str]) -> np.ndarray:
    return np.array([[ALPHABET.index(c) for c in word.ljust(LONGEST + 1)] for word in words])


def translate(template: keras.Model, words: list[str]) -> list[str]:
    """Decode a letter at a time, with the template's own trained layers."""
    letters, encoder, decoder, chances = map(
        template.get_layer, ["letters", "encoder", "decoder", "chances"]
    )
    _, *state = encoder(letters(encode(words)))
    written = [np.full((len(words), 1), ALPHABET.index("^"))]
    for _ in range(LONGEST + 1):
        decoded, *state = decoder(letters(written[-1]), initial_state=state)
        written.append(np.argmax(chances(decoded), -1))
    return ["".join(ALPHABET[i] for i in row).split("$")[0] for row in np.hstack(written[1:])]


def main() -> None:
    arguments = start(__doc__, "seq2seq", epochs=40)
    worker = replicate.join_cluster(slurm=True)  # does nothing without a cluster
    keras.utils.set_random_seed(0)
    words = sorted(set(re.findall(rf"\b[a-z]{{2,{LONGEST}}}\b", " ".join(topics.values()).lower())))
    held_out, words = words[::20], [word for i, word in enumerate(words) if i % 20]

    model = replicate.to_multi_gpu(model_fn, gpus=arguments.gpus)
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(
        [encode(words), encode([f"^{word[::-1]}" for word in words])],
        encode([f"{word[::-1]}$" for word in words]),
        batch_size=BATCH_SIZE,
        epochs=arguments.epochs,
        verbose=2,
        callbacks=[
            keras.callbacks.ModelCheckpoint(arguments.output / "seq2seq.keras"),
            keras.callbacks.BackupAndRestore(arguments.output / "backup"),  # for a restart
        ],
    )

    if worker.index:
        return
    pairs = list(zip(held_out, translate(model.template, held_out), strict=True))
    print(*(f"{word} -> {answer}" for word, answer in pairs[:5]), sep="\n")
    print(f"Held-out words right: {np.mean([a == word[::-1] for word, a in pairs]):.0%}")


if __name__ == "__main__":
    main()
