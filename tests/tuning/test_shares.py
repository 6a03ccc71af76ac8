"""GPUs that differ: `shares`, and how "auto" sets them."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import replicate
from replicate._compat import tf_devices
from replicate.parameters import owners
from replicate.tuning import speeds, trials
from tests import fakegpu
from tests.parts import X, Y, around, floats, stack
from tests.rig import (
    DEVICES,
    assert_acts_alike,
    needs_emulation,
    needs_gpus,
    parallelize,
    run_python,
    slow,
)
from tests.tuning.test_fitting import pins


def noisy():
    return around(layers.BatchNormalization(), layers.Dropout(0.3), layers.GaussianNoise(0.1))


def program(wrap):
    model = wrap(noisy())
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=False)
    history = model.fit(X, Y, batch_size=10, epochs=2, shuffle=False, verbose=0).history
    return history, model.get_weights(), model.predict(X, 7, verbose=0), model(X[:1])


@pytest.mark.parametrize(
    "options",
    [
        {"count": 3, "shares": [1, 20, 3.5]},
        slow({"count": 2, "shares": (3, 1), "micro_batches": 2, "sync_batch_norm": True}),
        slow({"count": 4, "shares": np.array([1, 2]), "stages": 2, "weights_device": "spread"}),
    ],
    ids=["uneven", "micro_batches", "stages"],
)
def test_shares_change_no_result(options):
    assert_acts_alike(program, **options)


@needs_emulation
def test_each_gpu_gets_its_share_of_every_batch_and_of_the_estimate():
    parallel = parallelize(lambda: stack((256,), layers.Dense(1)), 2, shares=[1, 3])
    parallel.compile("sgd", "mse", jit_compile=False)
    x = np.ones((1200, 256), "float32")
    copies, _ = fakegpu.watch(lambda: parallel.fit(x, x[:, :1], 400, verbose=0))
    assert copies["host>GPU:1"] == pytest.approx(3 * copies["host>GPU:0"], rel=0.05)
    sizes = replicate.estimate_memory(parallel, x, x[:, :1])
    assert sizes["GPU:1"] == pytest.approx(3 * sizes["GPU:0"], rel=0.05)
    assert pickle.loads(pickle.dumps(parallel))._engine.target.shares == (1, 3)


@pytest.mark.parametrize(
    "shares",
    [[1], [1, 1, 1], [1, 0], [1, -1], [1, np.nan], [1, np.inf], [True, 1], [], "12", 2, {1, 2}],
)
def test_bad_shares_are_refused_before_the_model_is_built(shares):
    with pytest.raises(ValueError, match=r"`shares` must.*Received: shares="):
        parallelize(pytest.fail, 2, shares=shares)


@pytest.mark.parametrize("scale", [0.01, 0.3, 10])
@pytest.mark.parametrize("count", [2, 8])
def test_equal_devices_get_equal_speeds_whatever_the_noise(count, scale):
    random = np.random.default_rng(count)

    def seconds(turn):
        return (1 + scale * random.exponential(size=count) ** 2).tolist()

    assert all(speeds.of_times(seconds) == [1] * count for _ in range(300))


def test_a_slower_device_shows_through_noise():
    random = np.random.default_rng(0)
    first, second, third = speeds.of_times(
        lambda _: random.exponential(0.1, 3) + np.array([1, 2, 1])
    )
    assert first == third == pytest.approx(2, rel=0.05) and second == 1


def pretend(monkeypatch, speed, megabytes=None):
    monkeypatch.setattr(speeds, "measure", lambda *_: speed)
    monkeypatch.setattr(trials, "quickest", lambda *_: 1e9)  # so that "spread" is kept
    if megabytes:
        limits = {gpu: int(size * 2**20) for gpu, size in zip(DEVICES, megabytes, strict=False)}
        monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)


def deep():
    return stack((64,), *(layers.Dense(64, name=f"dense{i}") for i in range(12)))


def owned(build, *batch, **options):
    """The bytes of weights on each of two GPUs, after a step."""
    parallel = parallelize(build, 2, **options)
    parallel.compile("sgd", "mse", jit_compile=False)
    parallel.train_on_batch(*batch or [floats(64)] * 2)
    return [
        sum(owners.bytes_of(w) for w in parallel.weights if owners.of(w) == d) for d in DEVICES[:2]
    ]


@needs_gpus
@pytest.mark.parametrize(
    ("options", "pinned"), [({}, {"shares": [1, 3]}), ({"stages": 2}, {"stages": ["dense2"]})]
)
def test_speeds_set_the_shares_the_owners_and_the_cuts(options, pinned, monkeypatch, capsys):
    pretend(monkeypatch, [1, 3])
    slower, quicker = owned(deep, weights_device="auto", **options)
    (pin,) = pins(capsys)
    assert pin == {"weights_device": "spread"} | pinned and quicker == 3 * slower
    assert owned(deep, **pin) == [slower, quicker]


@needs_gpus
def test_weights_go_by_memory_where_that_is_short(monkeypatch):
    pretend(monkeypatch, [1, 1], [1, 3])
    smaller, larger = owned(deep, weights_device="spread", shares=[2, 1])
    assert larger == 3 * smaller


@needs_gpus
def test_a_smaller_gpu_gets_only_the_rows_that_it_can_hold(monkeypatch, capsys):
    def build():
        return stack((6,), layers.Dense(512, "tanh"), layers.Dense(1))

    pretend(monkeypatch, [1, 1], [4, 1])
    batch = floats(6, rows=1024), floats(1, rows=1024)
    owned(build, *batch, shares="auto")
    (pin,) = pins(capsys)
    pinned = parallelize(build, 2, **pin)
    pinned.compile("sgd", "mse", jit_compile=False)
    sizes = replicate.estimate_memory(pinned, *batch)
    assert pin["shares"][0] > 2 and 0.7 < sizes[DEVICES[1]] / 2**20 <= 0.92


@needs_gpus
def test_batch_norm_by_slice_keeps_equal_shares(monkeypatch, capsys):
    pretend(monkeypatch, [1, 3])
    owned(noisy, X, Y, shares="auto", sync_batch_norm=False)
    assert pins(capsys) == [{"shares": [1, 1]}]


@needs_emulation
def test_an_emulated_gpu_of_half_the_speed_is_measured_as_slower():
    code = """
        import keras
        from replicate.emit.process_group import ALONE
        from replicate.tuning import speeds
        from tests import fakegpu
        fakegpu.set_speeds(row=1e-3)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        print(speeds.measure(model, ["GPU:0", "GPU:1", "GPU:2"], ALONE))
    """
    printed = run_python(code, CUDA_VISIBLE_DEVICES="0,1,2", FAKEGPU_SPEED="1,0.5,1").stdout
    first, second, third = eval(printed)
    assert first == third > second == 1
