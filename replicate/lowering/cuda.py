"""Tell which of NVIDIA's cards this process has, and how XLA launches their kernels."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

import tensorflow as tf

from replicate._compat import xla_flags

_FEWEST_KERNELS = "--xla_gpu_graph_min_graph_size"  # that XLA puts in a CUDA graph
_XLAS_OWN, _NEVER = 5, 2**30

_lock = threading.Lock()
_users = 0


@functools.cache
def cards() -> frozenset[tuple[str, tuple[int, int]]]:
    """Return each kind's name and compute capability. This starts TensorFlow."""
    gpus = tf.config.get_visible_devices("GPU") if tf.config.list_logical_devices("GPU") else []
    details = map(
        tf.config.experimental.get_device_details, gpus if sys.platform == "linux" else []
    )
    return frozenset(
        (own.get("device_name", ""), own["compute_capability"])
        for own in details
        if own.get("compute_capability")
    )


@contextlib.contextmanager
def launching_directly() -> Iterator[None]:
    """Have the programs that XLA compiles meanwhile launch their kernels one by one.

    A CUDA graph holds its buffers' addresses. Ours differ from call to call, so XLA would build
    each graph again at each call.
    """
    is_users = xla_flags.is_set_by_user("XLA_FLAGS", _FEWEST_KERNELS, "command_buffer")
    if not cards() or is_users or not xla_flags.can_be_set():
        yield
        return
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(more: int) -> None:
    global _users
    with _lock:
        was_on, _users = bool(_users), _users + more
        if was_on != bool(_users):
            xla_flags.set_flags("XLA_FLAGS", f"{_FEWEST_KERNELS}={_NEVER if _users else _XLAS_OWN}")
