"""DistilGPT2 on GPUs that are too small for it, and a model of 7 billion weights on paper.

It needs the `hub` extra, and downloads the model (350 MB) from Hugging Face.
"""

import gc
import importlib.util
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import replicate
from benchmarks import fresh, private_memory
from benchmarks.report import Bench
from replicate._compat import keras_graphs

PRESET = "hf://distilbert/distilgpt2"
LENGTH, ROWS, STEPS, TOKENS = 32, 4, 4, 64
TEXTS = [
    f"{n} is a number, and the number that follows it is {n + 1}." for n in range(ROWS * STEPS)
]
PROMPTS = ["A class is", "The import statement"]
LONG = 4096  # tokens
T4_MEGABYTES = "13722"  # that TensorFlow may use
SIZES = {  # of Llama 2 7B and Gemma 7B
    "Llama": {
        "vocabulary_size": 32000,
        "num_layers": 32,
        "hidden_dim": 4096,
        "intermediate_dim": 11008,
        "num_query_heads": 32,
        "num_key_value_heads": 32,
    },
    "Gemma": {
        "vocabulary_size": 256000,
        "num_layers": 28,
        "hidden_dim": 3072,
        "intermediate_dim": 49152,
        "num_query_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
    },
}
STAGED = {"stages": 2, "micro_batches": 8, "weights_device": "spread", "recompute": True}
STREAMED = {"micro_batches": 4, "recompute": True}
ON_PAPER = [
    ("Llama", "float16", STAGED),
    ("Llama", "int8", STAGED),
    ("Gemma", "float16", STREAMED),
]


def distilgpt2() -> keras.Model:
    import keras_hub

    keras.utils.set_random_seed(0)
    model = keras_hub.models.GPT2CausalLM.from_preset(PRESET)
    for layer in keras_graphs.layers_in(model):
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0  # Each GPU would draw its own masks.
    model.preprocessor.sequence_length = LENGTH
    return model


def adapted() -> keras.Model:
    model = distilgpt2()
    model.backbone.enable_lora(4)
    return model


def follow(devices: list[str], options: dict[str, Any] | None) -> list[Any]:
    """Each step's loss, the text, and the fullest GPU's peak. With no options, on the CPU alone."""
    with tf.device("CPU:0"):
        model = (
            replicate.to_multi_gpu(adapted, devices=devices, **options) if options else adapted()
        )
        jit_compile = "auto" if options else False
        model.compile(keras.optimizers.Adam(1e-3), sampler="greedy", jit_compile=jit_compile)
        losses = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
        )
        model.fit(TEXTS, batch_size=ROWS, shuffle=False, verbose=0, callbacks=[note])
        texts = model.generate(PROMPTS, max_length=LENGTH)
    peak = max(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in devices)
    return [losses, texts, peak / 2**20]


def token_rates(devices: list[str]) -> list[float]:
    """Tokens a second for plain Keras on one GPU, and for two stages. They take turns."""
    models = [distilgpt2(), replicate.to_multi_gpu(distilgpt2, devices=devices[:2], stages=2)]
    given = np.arange(TOKENS)[None] < 4
    prompt, times = {"token_ids": 262 * given, "padding_mask": given}, []
    for model in models:
        model.preprocessor = None
        model.compile(sampler="greedy")
    for model in models * 4:
        start = time.perf_counter()
        model.generate(prompt, stop_token_ids=None)
        times.append(time.perf_counter() - start)
    return list((TOKENS - 4) / np.median(np.reshape(times, (4, 2))[1:], 0))


def loading(devices: list[str], is_plain: bool) -> list[float]:
    """The host's peak while the preset loads, and what it holds afterwards, ÷ the weights."""
    importlib.import_module("keras_hub").models.GPT2Backbone(8, 1, 1, 8, 8)
    with private_memory.watched() as seen, tf.device("CPU:0"):
        model = distilgpt2() if is_plain else replicate.to_multi_gpu(distilgpt2, devices=devices)
        gc.collect()
    return [(own - seen.first) / (4 * model.count_params()) for own in (seen.peak, seen.last)]


def policy_of(dtype: str) -> Any:
    """Build int8 layers as a quantized preset does, since `quantize` would need values."""
    if dtype != "int8":
        return dtype
    policies = keras.dtype_policies.DTypePolicyMap("bfloat16")  # Keras refuses int8 with float16.
    quantized = keras.dtype_policies.get("int8_from_bfloat16")
    policies[".*(embedding|query|key|value|output|dense)"] = quantized
    return policies


def seven_billion(name: str, dtype: str, **sizes: int) -> keras.Model:
    """The backbone of a model in `SIZES`, with LoRA."""
    import keras_hub

    kind = getattr(keras_hub.models, f"{name}Backbone")
    backbone = kind(dtype=policy_of(dtype), **SIZES[name] | sizes)
    backbone.enable_lora(8)
    return backbone


def task_of(name: str, backbone: keras.Model) -> keras.Model:
    import keras_hub

    return getattr(keras_hub.models, f"{name}CausalLM")(backbone, preprocessor=None)


def sequences(rows: int) -> tuple[Any, ...]:
    ids = np.ones((rows, LONG), "int32")
    return {"token_ids": ids, "padding_mask": ids}, ids


def peak_on_paper(devices: list[str], name: str, dtype: str, options: dict[str, Any]) -> float:
    """The fuller GPU's peak in GiB, for a batch of eight long sequences."""
    with keras.StatelessScope(initialize_variables=False):
        backbone = seven_billion(name, dtype)
    keras.utils.clear_session()
    model = replicate.to_multi_gpu(task_of(name, backbone), devices=devices, **options)
    sizes = replicate.estimate_memory(model, *sequences(8))
    return max(map(sizes.__getitem__, devices)) / 2**30


def run(bench: Bench) -> None:
    if not importlib.util.find_spec("keras_hub"):
        return bench.say("This suite needs the `hub` extra.")
    staged = {"stages": 4, "micro_batches": ROWS, "weights_device": "spread"}
    with fresh.emulating(4, FAKEGPU_MEMORY_MB="128") as devices:
        want, text, _ = fresh.call(follow, devices, None)
        rows = []
        for options in staged, {"recompute": True}:
            losses, own, peak = fresh.call(follow, devices, options)
            rows.append(
                [options, f"{np.abs(np.subtract(want, losses)).max():.0e}", own == text, peak]
            )
    bench.say("DistilGPT2 with LoRA on four GPUs of 128 MB, against the CPU alone.")
    bench.table(["Options", "Largest difference in a loss", "The same text", "Peak, MB"], rows)
    with fresh.emulating(2) as devices:
        one, two = fresh.call(token_rates, devices)
        bench.say(
            f"Tokens a second: {one:.1f} on one GPU, {two:.1f} on two stages ({two / one:.0%})."
        )
        bench.say("The host's memory ÷ the weights, without the pages of mapped files.")
        loaders = {"Plain KerasHub": True, "replicate": False}
        rows = [[name, *fresh.call(loading, devices, own)] for name, own in loaders.items()]
        bench.table(["", "While loading", "Afterwards"], rows)
    with fresh.emulating(2, FAKEGPU_MEMORY_MB=T4_MEGABYTES) as devices:
        rows = [[*case, fresh.call(peak_on_paper, devices, *case)] for case in ON_PAPER]
    bench.say(f"An estimate for 7 billion weights with LoRA, on {LONG} tokens and two T4s.")
    bench.table(["", "Weights", "Options", "The fuller GPU's peak, GiB"], rows)
