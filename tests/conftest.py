import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import pytest

from tests import rig

rig.make_devices()
# Tracing makes many objects, and each full collection would walk all of TensorFlow's too.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def default_policy():
    yield
    keras.config.set_dtype_policy("float32")
