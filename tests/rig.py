"""The devices that tests run on, and ways to watch what ran where.

Eight GPUs, with the weights on `CPU:0`: emulated ones, or one or two real ones in parts.
Failing those the CPU is split, and the host is its last part: the default device is then a
replica, as on a GPU machine, so unplaced work shows.
"""

import collections
import contextlib
import os
import platform
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import replicate
from replicate._compat import tf_profiles
from replicate.util.devices import short_name
from tests import fakegpu

ROOT = Path(__file__).parent.parent
GPUS = tf.config.list_physical_devices("GPU")
KIND = os.environ.get(fakegpu.CHOICE, "real") if GPUS else "logical"
ON_GPUS = KIND != "logical"
ORDER = (0, 4, 1, 5, 2, 6, 3, 7) if KIND == "real" and len(GPUS) > 1 else range(8)
DEVICES = [f"{'GPU' if ON_GPUS else 'CPU'}:{i}" for i in ORDER]
HOST = "CPU:0" if ON_GPUS else "CPU:8"
VERSIONS = (
    f"Python {platform.python_version()}, TensorFlow {tf.__version__}, "
    f"Keras {keras.__version__} and NumPy {np.__version__}"
)
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))

needs_gpus = pytest.mark.skipif(not ON_GPUS, reason="needs real or emulated GPUs")
needs_emulation = pytest.mark.skipif(KIND != "emulated", reason="only emulated GPUs keep counts")


def make_devices():
    tf.config.threading.set_inter_op_parallelism_threads(16)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if KIND == "real":
        tf.config.set_visible_devices(GPUS[:2], "GPU")
        for gpu in GPUS[:2]:
            parts = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * (8 // len(GPUS[:2]))
            tf.config.set_logical_device_configuration(gpu, parts)
    elif KIND == "logical":
        tf.config.set_visible_devices([], "GPU")
        parts = [tf.config.LogicalDeviceConfiguration()] * 9
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)


def slow(*values):
    """A costly case, which the runs on other versions leave out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def on(count=4):
    return {"devices": DEVICES[:count], "weights_device": HOST}


def parallelize(model, count=4, **options):
    return replicate.to_multi_gpu(model, **(on(count) | options))


def seeded(build):
    def model_fn():
        keras.utils.set_random_seed(0)
        return build()

    return model_fn


def reference(build):
    """The model on one device. XLA would refuse some, draw other numbers, and take longer."""
    model = seeded(build)()
    model.supports_jit = False
    return model


def pair(build, count=4, **options):
    """A plain model and a parallel one, with the same weights."""
    return reference(build), parallelize(seeded(build), count, **options)


def assert_close(want, got, tolerance=2e-5):
    keras.tree.assert_same_structure(want, got)
    for a, b in zip(keras.tree.flatten(want), keras.tree.flatten(got), strict=True):
        a, b = _numbers(a), _numbers(b)
        assert a.shape == b.shape
        np.testing.assert_allclose(b, a, rtol=tolerance, atol=tolerance, equal_nan=False)


def _numbers(value):
    if isinstance(value, tf.RaggedTensor):
        value = value.to_tensor()
    elif isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(value)
    elif isinstance(value, tf.IndexedSlices):
        value = tf.convert_to_tensor(value)
    return np.asarray(value).astype("float64")


def count_by_device(nodes, *fragments):
    found = [node for node in nodes if any(fragment in node.op for fragment in fragments)]
    return collections.Counter(short_name(node.device) for node in found)


def ops_by_device(step, *fragments):
    """TensorFlow reports a function's nodes only the first time that it runs."""
    return count_by_device(tf_profiles.executed_nodes(step), *fragments)


def devices_of(variables):
    return {short_name(variable.value.device) for variable in variables}


@contextlib.contextmanager
def our_warnings():
    """Collects the messages of the warnings that the library gives."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is replicate.ReplicateWarning]


def assert_notices(messages, *beginnings):
    assert len(messages) == len(beginnings), messages
    assert all(map(str.startswith, messages, beginnings)), messages


def assert_acts_alike(program, *expected, notices=True, **options):
    """`program(wrap)` gives the same whether `wrap` does nothing, or spreads the model.

    It gives just the `expected` notices, unless `notices` is None.
    """
    results = []
    with our_warnings() as warned:
        for wrap in (lambda model: model), lambda model: parallelize(model, **options):
            keras.utils.set_random_seed(0)
            results.append(program(wrap))
    assert_close(*results, 1e-4)
    if notices:
        assert_notices(warned, *expected)


def run_python(code, *arguments, check=True, cwd=ROOT, **environment):
    """Run code in a new process that sees no GPU."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done
