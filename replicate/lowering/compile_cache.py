"""Have XLA compile each program once for all the GPUs, and keep it for the next process.

TensorFlow's own cache does not tell cards, versions or flags apart, and fails the step over a
damaged file or a full disk. So it is given a folder in memory. That is filled with the sound
entries of this machine and model, and what is added to it is copied to the user's cache folder.
"""

import functools
import hashlib
import os
import re
import threading
from pathlib import Path

import keras
import tensorflow as tf

from replicate._compat import tf_devices, xla_flags
from replicate.lowering import cuda
from replicate.util import cache_folder

_IN_MEMORY = "ram://replicate_programs"
_LIBRARIES = re.compile(r"/\S*/lib(?:cuda|cudnn|cublas|cublasLt)\.so[.\d]*$", re.MULTILINE)
_SETTINGS = ("XLA_", "TF_XLA_", "TF_CUDNN_", "TF_DETERMINISTIC_", "NVIDIA_TF32_")

_lock = threading.Lock()
_shelf: str | None = None  # where the programs that are compiled now will be kept
_kept: set[str] = set()  # the entries in memory that are on that shelf already


def is_shared() -> bool:
    """Tell whether one GPU's programs serve the others, by this cache or by the user's own."""
    return _shelf is not None or (len(cuda.cards()) == 1 and _is_users())


def open_for(model: keras.Model) -> None:
    """Make ready the programs that were compiled for such a model, on such a machine."""
    global _shelf
    if len(cuda.cards()) != 1 or _is_users() or not xla_flags.can_be_set():
        return  # TensorFlow would give one card's program to another.
    weights = [(tuple(weight.shape), weight.dtype) for weight in model.weights]
    about = repr((_machine(), type(model).__qualname__, weights))
    shelf = hashlib.sha256(about.encode()).hexdigest()[:32]
    if shelf != _shelf:
        save()
        with _lock:
            _turn_on()
            _shelf = shelf
            # A compilation in another thread may be reading an entry, so none is taken away.
            for name, data in cache_folder.read(shelf):
                if name not in _kept:
                    with tf.io.gfile.GFile(f"{_IN_MEMORY}/{name}.draft", "wb") as file:
                        file.write(data)
                    tf.io.gfile.rename(file.name, f"{_IN_MEMORY}/{name}", overwrite=True)
                    _kept.add(name)


def save() -> None:
    """Copy to the user's cache folder whatever has been compiled since the last time."""
    with _lock:
        if _shelf is None:
            return
        new = {n for n in tf.io.gfile.listdir(_IN_MEMORY) if n.endswith(".pb")} - _kept
        if new:
            cache_folder.write(_shelf, {name: _read(name) for name in new})
            _kept.update(new)


def _read(name: str) -> bytes:
    with tf.io.gfile.GFile(f"{_IN_MEMORY}/{name}", "rb") as file:
        return file.read()


def _is_users() -> bool:
    return xla_flags.is_set_by_user("TF_XLA_FLAGS", "tf_xla_persistent_cache")


@functools.cache
def _turn_on() -> None:
    tf.io.gfile.makedirs(_IN_MEMORY)
    flags = f"directory={_IN_MEMORY}", "device_types=GPU"
    xla_flags.set_flags("TF_XLA_FLAGS", " ".join(f"--tf_xla_persistent_cache_{f}" for f in flags))


def _machine() -> object:
    """Return all that a compiled program depends on, besides what it computes."""
    # A library's real name has its version, and the size tells builds apart.
    paths = map(Path, set(_LIBRARIES.findall(Path("/proc/self/maps").read_text())))
    libraries = sorted((path.name, path.stat().st_size) for path in paths)
    settings = sorted(pair for pair in os.environ.items() if pair[0].startswith(_SETTINGS))
    modes = tf.config.experimental.tensor_float_32_execution_enabled(), tf_devices.is_determined()
    return sorted(cuda.cards()), tf.__version__, tf.version.GIT_VERSION, libraries, settings, modes
