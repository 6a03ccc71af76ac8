"""Measure in a new process, with no warm caches and no other peer's garbage."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import tensorflow as tf

import replicate


def call(function: Callable[..., Any], devices: list[str], *arguments: Any) -> Any:
    """`function(devices, *arguments)`, in a process that has those devices."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _prepare, (devices,)) as pool:
        return pool.submit(function, devices, *arguments).result()


def _prepare(devices: list[str]) -> None:
    tf.get_logger().setLevel("ERROR")
    if devices[0].startswith("CPU"):
        tf.config.set_visible_devices([], "GPU")
        replicate.simulate_gpus(len(devices))
    for gpu in tf.config.get_visible_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
