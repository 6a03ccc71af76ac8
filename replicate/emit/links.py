"""Test the links between GPUs. On some machines they corrupt data, and report no error."""

import functools
import itertools
import zlib
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from replicate._compat import tf_tapes
from replicate.ir.layout import Link, is_gpu

_NUMBERS = 1024


def broken(devices: Iterable[str]) -> frozenset[Link]:
    """Return the links among these devices that fail. Each is tested once in a process."""
    gpus = sorted(set(filter(is_gpu, devices)))
    return frozenset(link for link in itertools.permutations(gpus, 2) if not is_sound(*link))


@functools.cache
def is_sound(source: str, target: str) -> bool:
    """Tell whether numbers that are copied over this link arrive as they were sent."""
    # Each link has its own numbers, or memory that an earlier test left could pass for them.
    sent = np.random.default_rng(zlib.crc32(f"{source}{target}".encode())).random(_NUMBERS, "f")
    with tf.init_scope(), tf_tapes.stop_recording():
        with tf.device(source):
            held = tf.identity(sent)
        with tf.device(target):
            return bool(np.array_equal(tf.identity(held).numpy(), sent))


def notice(links: frozenset[Link]) -> str:
    names = [f"{source} to {target}" for source, target in sorted(links)]
    more = f", and on {len(names) - 4} more links" if names[4:] else ""
    return (
        f"Copies between GPUs corrupt data on this machine: from {', '.join(names[:4])}{more}. "
        "So those copies go through the CPU, and the weights stay there. The result is one "
        "device's, but steps may be slower. The usual cause is the IOMMU, or PCIe's ACS, in the "
        "BIOS. Run `python -m replicate check` to see every link."
    )
