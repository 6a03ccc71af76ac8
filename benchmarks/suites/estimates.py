"""`estimate_memory` against the peak of TensorFlow's own GPU allocator, on null CUDA.

Each run has a process of its own: python -m tests.nullcuda -m benchmarks.suites.estimates BERT
"""

import importlib.util
import itertools
import json
import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import replicate
from benchmarks.report import Bench
from benchmarks.suites import language_model
from benchmarks.workloads import FULL_SIZE, Workload, u_net
from tests import nullcuda

GPUS = ["GPU:0", "GPU:1"]
MODELS = {**FULL_SIZE, "U-Net": Workload(u_net, 8)}
FEW_LAYERS = {f"{name}, 4 layers": name for name in language_model.SIZES}
_MOVED = 2**16  # A longer copy moves no data.
_T4_MEGABYTES = 14_800  # TensorFlow then has 13.4 GiB.


def compiled_with_batch(
    name: str, policy: str, jit_compile: bool | str, options: dict[str, Any]
) -> tuple[keras.Model, Any]:
    if name in FEW_LAYERS:
        with tf.device("CPU:0"):
            backbone = language_model.seven_billion(FEW_LAYERS[name], policy, num_layers=4)
        parallel = replicate.to_multi_gpu(
            language_model.task_of(FEW_LAYERS[name], backbone), 2, **options
        )
        parallel.compile(jit_compile=jit_compile)
        return parallel, language_model.sequences(rows=4)
    keras.config.set_dtype_policy(policy)
    parallel = replicate.to_multi_gpu(MODELS[name].build, 2, **options)
    parallel.compile("adam", "sparse_categorical_crossentropy", jit_compile=jit_compile)
    batch = MODELS[name].batch(parallel.template)
    return parallel, keras.tree.map_structure(lambda rows: np.repeat(rows, 2, 0), batch)


def measure(
    name: str,
    policy: str = "float32",
    jit_compile: bool | str = "auto",
    options: dict[str, Any] | None = None,
) -> list[float]:
    """The fuller GPU's estimate, and its peak in a later step of `fit`, in MB."""
    nullcuda.configure(copy_limit=_MOVED)
    parallel, batch = compiled_with_batch(name, policy, jit_compile, options or {})
    estimate = replicate.estimate_memory(parallel, *batch)
    with tf.device("CPU:0"):
        data = tf.data.Dataset.from_tensors(batch).repeat()
    parallel.fit(data, steps_per_epoch=2, shuffle=False, verbose=0)
    for gpu in GPUS:  # Compiling has taken memory of its own.
        tf.config.experimental.reset_memory_stats(gpu)
    parallel.fit(data, steps_per_epoch=3, shuffle=False, verbose=0)
    peak = max(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in GPUS)
    return [max(map(estimate.__getitem__, GPUS)) / 2**20, peak / 2**20]


def in_own_process(name: str, *settings: Any) -> list[float]:
    printed = nullcuda.run(
        *("-m", __spec__.name, name, json.dumps(settings)),
        NULLCUDA_COUNT="2",
        NULLCUDA_MEMORY_MB=str(_T4_MEGABYTES),
    )
    return json.loads(printed.splitlines()[-1])


def row(name: str, *settings: Any) -> list[Any]:
    estimate, peak = in_own_process(name, *settings)
    return [name, *settings[:2], round(estimate), round(peak), f"{estimate / peak - 1:+.0%}"]


def run(bench: Bench) -> None:
    cases = [("float32", "auto"), ("mixed_float16", "auto"), ("float32", False)]
    rows = [row(name, *case) for name, case in itertools.product(bench.chosen(MODELS), cases)]
    if importlib.util.find_spec("keras_hub"):
        options = {"Llama": language_model.STAGED, "Gemma": language_model.STREAMED}
        rows += [
            row(n, "float16", "auto", options[of]) for n, of in bench.chosen(FEW_LAYERS).items()
        ]
    bench.say("The fuller of two GPUs, in MB.")
    bench.table(["", "Policy", "XLA", "Estimate", "Peak", "Error"], rows)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], *json.loads(sys.argv[2]) if sys.argv[2:] else ())))
