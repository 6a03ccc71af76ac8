"""Fine-tune DistilGPT2 with LoRA on Python's help text, and let it write some more.

It needs the `hub` extra, and downloads the model (350 MB) from Hugging Face.
"""

from pydoc_data.topics import topics

import quiet  # noqa: F401

# isort: split
import keras
import keras_hub
from common import start

import replicate

PRESET = "hf://distilbert/distilgpt2"
LENGTH, BATCH_SIZE, STEPS = 32, 8, 20
PROMPTS = ["A class is", "The import statement", "An exception", "Sequences are"]


def paragraphs() -> list[str]:
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return [part for part in found if len(part) > 200][: BATCH_SIZE * STEPS]


def model_fn() -> keras.Model:
    model = keras_hub.models.GPT2CausalLM.from_preset(PRESET)
    model.preprocessor.sequence_length = LENGTH
    model.backbone.enable_lora(rank=4)
    # `enable_lora` leaves some biases trainable, and plain KerasHub loads only the adapters.
    for weight in model.trainable_weights:
        weight.trainable = "lora" in weight.name
    return model


def main() -> None:
    arguments = start(__doc__, "lora", epochs=1, stages=(1, "cut the model over this many GPUs"))
    keras.utils.set_random_seed(0)
    # With stages, each GPU holds only its own layers, and a batch goes through them in parts.
    staged = {
        "stages": arguments.stages,
        "micro_batches": BATCH_SIZE * arguments.stages // arguments.gpus,
    }
    options = {**staged, "weights_device": "spread"} if arguments.stages > 1 else {}
    model = replicate.to_multi_gpu(model_fn, arguments.gpus, **options)  # the one changed line
    model.compile(keras.optimizers.Adam(1e-3), sampler="top_k")
    model.fit(paragraphs(), batch_size=BATCH_SIZE, epochs=arguments.epochs)
    model.backbone.save_lora_weights(arguments.output / "adapters.lora.h5")
    for text in model.generate(PROMPTS, max_length=LENGTH):
        print(text.partition("\n\n")[0].strip(), end="\n\n")  # its first paragraph


if __name__ == "__main__":
    main()
