"""Find out which devices there are, and choose those that the user asked for."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from replicate.util import limits

# The logical CPU devices that `simulate_gpus` made to stand in for GPUs.
_stand_ins: list[str] = []


def simulate_gpus(n: int, *, memory_limit: int = 1024) -> None:
    """Make `n` logical devices that stand in for GPUs.

    One real GPU is split if there is any; otherwise the CPU is, with the host kept
    apart. Call it before TensorFlow runs its first op.

    Args:
        n: The number of devices.
        memory_limit: Megabytes for each part of a real GPU.

    Examples:
        >>> replicate.simulate_gpus(4)
    """
    check_backend()
    limits.check_count("n", n)
    limits.check_most("memory_limit", memory_limit)
    gpus = tf.config.get_visible_devices("GPU")
    try:
        if gpus:
            tf.config.set_visible_devices(gpus[:1], "GPU")
            parts = [tf.config.LogicalDeviceConfiguration(memory_limit)] * n
            tf.config.set_logical_device_configuration(gpus[0], parts)
        else:
            parts = [tf.config.LogicalDeviceConfiguration()] * (n + 1)
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, parts)
            if not tf.config.threading.get_inter_op_parallelism_threads():
                # With fewer threads than devices, the devices would take turns.
                threads = max(os.cpu_count() or 1, 2 * len(parts))
                tf.config.threading.set_inter_op_parallelism_threads(threads)
            _stand_ins[:] = [f"CPU:{i}" for i in range(1, n + 1)]
    except RuntimeError as error:
        raise RuntimeError(
            "`simulate_gpus` must be called before TensorFlow starts, and it has started "
            "already. Move the call to just after your imports, ahead of any model or "
            "tensor; in a notebook, restart the kernel first."
        ) from error


def check_backend() -> None:
    backend = keras.config.backend()
    if backend != "tensorflow":
        raise RuntimeError(
            f"replicate needs Keras's TensorFlow backend. Received: backend={backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def keep_only(gpus: Sequence[tf.config.PhysicalDevice]) -> None:
    """Hide the other GPUs from TensorFlow, unless it has started."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")


def grow_into_memory() -> None:
    """Have TensorFlow take a GPU's memory only as it needs it.

    By default a process claims all of every GPU's memory. After its start it is too late.
    """
    with contextlib.suppress(RuntimeError):
        for gpu in tf.config.get_visible_devices("GPU"):
            if not tf.config.get_logical_device_configuration(gpu):
                tf.config.experimental.set_memory_growth(gpu, True)


def available(kind: str) -> list[str]:
    """List the logical devices without starting TensorFlow, so that `simulate_gpus` can follow."""
    count = sum(
        len(tf.config.get_logical_device_configuration(physical) or [physical])
        for physical in tf.config.get_visible_devices(kind)
    )
    return [f"{kind}:{i}" for i in range(count)]


def default() -> str:
    """Return the device on which TensorFlow runs whatever is left unplaced."""
    return (available("GPU") or ["CPU:0"])[0]


def short_name(device: str) -> str:
    """Return a name such as `GPU:0`, from any of TensorFlow's ways to write it."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{(spec.device_type or '').upper()}:{spec.device_index or 0}"


@functools.cache
def full_name(device: str) -> str:
    """Return the device's name with this process's job and task. This starts TensorFlow."""
    with tf.init_scope(), tf.device(device):
        return tf.identity(0.0).device


def find(device: Any, or_else: str = "") -> str:
    """Return the short name of a device that this process has."""
    name = getattr(device, "name", device)
    try:
        short = short_name(name.replace("physical_device:", "device:"))
    except (AttributeError, ValueError):
        expected = 'a device name such as "GPU:0"' + (f", or {or_else}" if or_else else "")
        raise ValueError(f"Expected {expected}. Received: {device!r}") from None
    if short not in available("CPU") + available("GPU"):
        raise _missing(f"the device {name!r}")
    return short


def choose(gpus: Any, devices: Sequence[Any] | None) -> list[str]:
    """Return the devices that `gpus=` or `devices=` asks for."""
    if devices is None:
        chosen = _choose_gpus(gpus)
    elif gpus is not None:
        raise ValueError(
            f"Pass `gpus` or `devices`, not both. Received: gpus={gpus!r}, devices={devices!r}"
        )
    elif isinstance(devices, str) or not isinstance(devices, Iterable) or not len(devices):
        raise ValueError(
            '`devices` must be a list of names, such as ["GPU:0", "GPU:1"]. '
            f"Received: devices={devices!r}"
        )
    else:
        chosen = [find(device) for device in limits.listed("devices", devices)]
    duplicates = sorted({device for device in chosen if chosen.count(device) > 1})
    if duplicates:
        raise ValueError(
            f"Each device may be listed once. Received duplicate devices: {duplicates} "
            f"in {devices or gpus!r}. To split one device, call `replicate.simulate_gpus(n)`."
        )
    return chosen


def into_replicas(devices: list[str], stages: int) -> tuple[tuple[str, ...], ...]:
    """Divide the devices into replicas of that many stages.

    Neighbours make up a replica, as they are the likeliest to share a fast link.
    """
    if len(devices) % stages:
        raise ValueError(
            f"Each stage of each replica takes a device, so the devices must divide by the stages. "
            f"Received: {len(devices)} devices for {stages} stages. Change one of the two."
        )
    return tuple(tuple(devices[i : i + stages]) for i in range(0, len(devices), stages))


def _choose_gpus(gpus: Any) -> list[str]:
    present = _stand_ins or available("GPU")
    if gpus is None:
        ids: list[Any] = list(range(len(present) or 1))
    elif limits.is_integer(gpus):
        limits.check_most("gpus", gpus)
        ids = list(range(gpus))
    else:
        ids = limits.listed("gpus", gpus) if isinstance(gpus, Iterable) else []
    if not ids or not all(limits.is_integer(i) and i >= 0 for i in ids):
        raise ValueError(
            "`gpus` must be a positive count, a list of ids such as [0, 2], or None for all. "
            f"Received: gpus={gpus!r}. Device names go in `devices=`."
        )
    if max(ids) >= len(present):
        raise _missing(f"gpus={gpus!r}")
    return [present[i] for i in ids]


def _missing(wanted: str) -> ValueError:
    found = f"Asked for {wanted}, but the devices found are {available('CPU') + available('GPU')}."
    if _stand_ins:
        found += f" {len(_stand_ins)} of them stand in for GPUs."
    elif not available("GPU"):
        found += (
            " TensorFlow sees no GPU. If a card is fitted, install keras-replicate with its "
            "`cuda` extra, and check the driver and CUDA_VISIBLE_DEVICES."
        )
    return ValueError(
        f"{found} To run on logical devices, call `replicate.simulate_gpus(n)` first."
    )


def check_no_strategy() -> None:
    if tf.distribute.has_strategy():
        raise RuntimeError(
            "replicate places the replicas itself, and cannot work inside a `tf.distribute` "
            f"scope. Received: {type(tf.distribute.get_strategy()).__name__}. Remove the "
            "`with strategy.scope():` block."
        )
