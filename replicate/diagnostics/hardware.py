"""Describe and time this machine's GPUs, links and host.

Each function prints Markdown, and tells whether it found the machine sound.
"""

import functools
import importlib.metadata
import itertools
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import tf_devices, tf_functions, tf_transfers
from replicate.emit import links, streams
from replicate.emit.process_group import ALONE
from replicate.tuning.trials import quickest
from replicate.update.apply import OptimizerApply
from replicate.util import devices, units

HOST = "CPU:0"
_COPY_BYTES = 2**26
_PAUSE = 5e-4  # seconds
_SIDE = 1024  # of the matrices that are multiplied and updated


def seconds_of(run: Callable[[], object]) -> float:
    run()
    return quickest(run, ALONE, seconds=0.05)


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print each row as soon as it is known, in case a later one hangs."""
    for row in itertools.chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def describe(gpus: list[str]) -> bool:
    print(f"- keras-replicate {importlib.metadata.version('keras-replicate')}")
    print(f"- Keras {keras.__version__}, with the {keras.config.backend()} backend")
    print(f"- TensorFlow {tf.__version__}, {_cuda_build()}")
    print(f"- Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores\n")
    devices.check_backend()
    if not gpus:
        print("TensorFlow sees no GPU. Install the `cuda` extra, and check the driver.")
        return False
    details = (
        tf.config.experimental.get_device_details(card)
        for card in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(card) or [card]
    )
    rows = (
        [gpu, own.get("device_name", "no name"), units.size(tf_devices.memory_limits()[gpu])]
        for gpu, own in zip(gpus, details, strict=True)
    )
    print_table(["Device", "Model", "Memory that TensorFlow may use"], rows)
    return True


def _cuda_build() -> str:
    """Read the versions from TensorFlow's headers, as `get_build_info` may leave them out."""
    header = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h")
    if not tf.test.is_built_with_cuda() or not header.exists():
        return f"built {'with' if tf.test.is_built_with_cuda() else 'without'} CUDA"
    found = dict(re.findall(r'#define TF_(\w+) "?([^"\n]*)', header.read_text()))
    return (
        f"built for CUDA {found.get('CUDA_VERSION')} and cuDNN {found.get('CUDNN_VERSION')}, "
        f"and for compute capabilities {found.get('CUDA_COMPUTE_CAPABILITIES')}"
    )


def _numbers(gpus: Iterable[str]) -> np.ndarray:
    size = min(_COPY_BYTES, *(tf_devices.memory_limits()[gpu] // 8 for gpu in gpus))
    return np.random.default_rng(0).random(size // 4, "f")


def _copied(tensor: tf.Tensor, device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.identity(tensor)


def time_links(gpus: list[str]) -> bool:
    ends, numbers, broken = [HOST, *gpus], _numbers(gpus), []

    def cell(source: str, target: str) -> str:
        if source == target:
            return ""
        sent = numbers + ends.index(source) * len(ends) + ends.index(target)
        held = _copied(sent, source)

        def copy() -> tf.Tensor:  # A tensor remembers its copies, so each starts from a new one.
            return _copied(_copied(held, source), target)

        if links.is_sound(source, target) and np.array_equal(copy().numpy(), sent):
            return f"{sent.nbytes / seconds_of(copy) / 1e9:.1f}"
        broken.append((source, target))
        return "**corrupts**"

    print(
        f"GB/s from each row's device to each column's, in copies of {units.size(numbers.nbytes)}."
    )
    print("The host's side of these copies is not pinned, so a step's may be quicker.\n")
    print_table(["", *ends], ([source, *(cell(source, to) for to in ends)] for source in ends))
    if broken:
        print(f"\n{len(broken)} links corrupt data. Check the IOMMU, and PCIe's ACS, in the BIOS.")
    return not broken


def time_update(gpus: list[str]) -> bool:
    count = max(1, _numbers(gpus).size // (2 * _SIDE**2))

    def seconds(device: str) -> float:
        with tf.device(device):
            weights = [keras.Variable("ones", (_SIDE, _SIDE), name=f"w{i}") for i in range(count)]
            gradients = [tf.ones((_SIDE, _SIDE)) for _ in weights]
            apply = OptimizerApply(keras.optimizers.Adam(), device, jit_compile=True)
            update = tf.function(lambda own: apply(own, weights), autograph=False)
            return seconds_of(lambda: update(gradients)) * 1e8 / (count * _SIDE**2)

    print(f"Adam with XLA, timed on {count * _SIDE**2:,} weights.\n")
    rows = ([device, units.duration(seconds(device))] for device in (HOST, gpus[0]))
    print_table(["Device", "For 100 million weights"], rows)
    return True


def product_seconds(gpu: str) -> float:
    """Return the time of one product of two matrices, of `_SIDE` rows and columns."""
    with tf.device(gpu):
        matrix = tf.eye(_SIDE)
        return seconds_of(functools.partial(_step(gpu, None, 16), matrix, matrix)) / 16


def _step(gpu: str, target: str | None, products: int) -> Callable[..., object]:
    """Return a graph that issues a copy and then queues kernels, as a training step does."""

    @tf.function(autograph=False)
    def step(matrix: tf.Tensor, load: tf.Tensor) -> list[tf.Tensor]:
        issued, results = [], []
        if target:
            key = f"check_{products}_{target}", devices.full_name(gpu), devices.full_name(target)
            with tf.device(target):
                received = tf_transfers.receive(load.dtype, *key, pins=target == HOST)
                results = [tf.size(received)]  # Its memory is pinned only if an op reads it.
            # Or TensorFlow would have the send wait for the receive, which is written first.
            tf_functions.run_unordered(received.op)
            # A send issues its copy only once the receive is posted. In a step that is long before.
            started = streams.token(gpu, [])
            with tf.device(HOST):
                pause = tf.numpy_function(_let_the_receive_be_posted, [started], tf.int32)
            with tf.device(gpu), tf.control_dependencies([streams.kept(pause)]):
                issued = [tf_transfers.send(load, *key, pins=False)]
            tf_functions.run_unordered(issued[0])
        with tf.device(gpu), tf.control_dependencies(issued):
            product = functools.reduce(tf.matmul, [matrix] * products, tf.identity(matrix))
            return [*results, product[0, 0]]

    return step.get_concrete_function(tf.TensorSpec((_SIDE, _SIDE)), tf.TensorSpec(None))


def _let_the_receive_be_posted(token: np.ndarray) -> np.ndarray:
    time.sleep(_PAUSE)
    return token


def time_overlap(gpus: list[str]) -> bool:
    gpu, each = gpus[0], product_seconds(gpus[0])
    with tf.device(gpu):
        given = tf.eye(_SIDE), tf.identity(_numbers(gpus))

    def row(target: str) -> list[str]:
        def seconds(to: str | None, products: int) -> float:
            whole = seconds_of(functools.partial(_step(gpu, to, products), *given))
            return whole - _PAUSE if to else whole

        copy = seconds(target, 0)
        products = min(max(round(copy / each), 1), 200)
        kernels, both = seconds(None, products), seconds(target, products)
        hidden = min(max((copy + kernels - both) / min(copy, kernels), 0), 1)
        return [f"{gpu} to {target}", *map(units.duration, (copy, kernels, both)), f"{hidden:.0%}"]

    print("The schedule counts on a copy running beside the kernels that are queued after it.\n")
    print_table(
        ["Copy", "Alone", "The kernels alone", "Both", "Hidden"], map(row, [HOST, *gpus[1:2]])
    )
    return True
