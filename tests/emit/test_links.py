"""Links that corrupt copies are found, named and avoided."""

import keras
import pytest
import tensorflow as tf

from replicate.emit import links
from tests import fakegpu
from tests.parts import floats
from tests.rig import assert_close, needs_emulation, our_warnings, pair

pytestmark = needs_emulation


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.setenv("FAKEGPU_BROKEN_PEERS", "1")
    links.is_sound.cache_clear()
    yield
    links.is_sound.cache_clear()


def build():
    dense = [keras.layers.Dense(64, "tanh", trainable=i != 1) for i in range(4)]
    return keras.Sequential([keras.Input((6,)), *dense, keras.layers.Dense(1)])


def test_sound_links_pass():
    assert links.broken(["CPU:0", "GPU:0", "GPU:1", "GPU:2"]) == frozenset()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights_device": "spread", "stages": 2, "micro_batches": 2},
        {"weights_device": "GPU:1", "recompute": True},
    ],
    ids=["plain", "stages", "recompute"],
)
def test_nothing_crosses_a_broken_link(broken, options):
    x, y = floats(6), floats(1)

    def results(model):
        model.compile("sgd", "mse")
        history = model.fit(x, y, batch_size=10, shuffle=False, verbose=0).history
        with tf.GradientTape() as tape:
            outputs = model(x)
        gradients = tape.gradient(outputs, model.trainable_weights)
        return history, model.get_weights(), model.predict(x, verbose=0), outputs, gradients

    with our_warnings() as warned:
        plain, parallel = pair(build, **options)
        assert_close(results(plain), results(parallel), 1e-4)
    assert len(warned) == 1 and "from GPU:0 to GPU:1" in warned[0]
    copies = fakegpu.watch(lambda: parallel.train_on_batch(x, y))[0]
    assert not [link for link, size in copies.items() if link.count("GPU") == 2 and size]
