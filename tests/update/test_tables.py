"""Embedding tables: where they live, what travels, and the update of the rows not touched."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from replicate._compat import tf_devices
from replicate.ir.graph import Subgraph, Update
from tests import fakegpu
from tests.parts import floats, ints
from tests.rig import (
    DEVICES,
    HOST,
    assert_close,
    devices_of,
    needs_emulation,
    needs_gpus,
    pair,
    parallelize,
    slow,
)

pytestmark = needs_gpus
IDS, Y = ints(7, 3)[:12] * 100, floats(1)[:12]  # with many repeats


def recommender(rows=(2048, 1024, 1024)):
    ids = keras.Input((3,), dtype="int32")
    found = [layers.Embedding(n, 8, name=f"table{i}")(ids[:, i]) for i, n in enumerate(rows)]
    return keras.Model(ids, layers.Dense(1)(layers.Dense(8, "tanh")(layers.Concatenate()(found))))


def tables_of(model):
    return [layer.embeddings for layer in model.layers if isinstance(layer, layers.Embedding)]


def moved(action):
    return sum(size for link, size in fakegpu.watch(action)[0].items() if ">" in link)


OPTIMIZERS = {
    "adamw": lambda: optimizers.AdamW(0.05, 0.5, global_clipnorm=0.1, amsgrad=True),
    "adam": lambda: optimizers.Adam(0.05, clipvalue=0.01, use_ema=True),
    "accumulating": lambda: optimizers.Adam(0.05, gradient_accumulation_steps=2),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.05)),
    "momentum": lambda: optimizers.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
    "centered": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True, clipnorm=0.1),
    **{
        name: lambda name=name: getattr(optimizers, name)(0.05)
        for name in "SGD Adadelta Adagrad Adamax Nadam Lion Ftrl Lamb Adafactor".split()
    },
}


@pytest.mark.parametrize("place", [HOST, "spread"])
@pytest.mark.parametrize("name", [n if n == "adamw" else slow(n) for n in OPTIMIZERS])
def test_a_table_trains_as_on_one_device(name, place):
    def results(model):
        model.compile(OPTIMIZERS[name](), "mse", jit_compile=False)
        history = model.fit(IDS, Y, 4, shuffle=False, verbose=0).history
        return history, model.get_weights(), [v.numpy() for v in model.optimizer.variables]

    plain, parallel = pair(recommender, 2, weights_device=place)
    assert_close(results(plain), results(parallel), 1e-4)


@needs_emulation
def test_spread_tables_are_shared_out_and_only_ids_and_rows_travel():
    parallel = parallelize(recommender, 2, weights_device="spread")
    first, *others = tables_of(parallel)
    assert [devices_of([first]), devices_of(others)] == [{gpu} for gpu in DEVICES[:2]]
    parallel.compile("adam", "mse")
    parallel.train_on_batch(IDS, Y)
    assert moved(lambda: parallel.train_on_batch(IDS, Y)) < 1024 * 8 * 4 / 3


def test_a_table_that_would_not_fit_with_its_slots_stays_on_the_host(monkeypatch):
    limits = dict.fromkeys(tf_devices.memory_limits(), 400_000)
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)
    large, *small = tables_of(parallelize(recommender, 2, weights_device="spread"))
    assert devices_of([large]) == {HOST} and devices_of(small) == set(DEVICES[:2])


def test_a_gpu_that_is_sent_rows_waits_for_nothing_else_from_the_tables_owner(caplog):
    """The owner would send its signal only when it had queued all its own work."""
    parallel = parallelize(lambda: recommender([4096]), 3, weights_device="spread")
    parallel.compile(jit_compile=True)
    with caplog.at_level("DEBUG", "replicate"):
        parallel.predict(IDS, verbose=0)
    (owner,) = devices_of(tables_of(parallel))
    plan = [record.args[0] for record in caplog.records if record.msg.startswith("A new plan")][-1]
    others = [a for a in plan.actions if isinstance(a.work, Subgraph) and a.device != owner]
    assert len({action.device for action in others} - {HOST}) == 2
    assert not [each for action in others for each in action.after if each.issuer == owner]


def test_the_whole_table_is_updated_without_waiting_for_any_gpu(caplog):
    plain, parallel = pair(lambda: recommender([4096]), 2)
    for model in plain, parallel:
        model.compile("adam", "mse", jit_compile=model is parallel)
    with caplog.at_level("DEBUG", "replicate"):
        assert_close(
            *([m.train_on_batch(ids, Y) for ids in (IDS, IDS // 3)] for m in (plain, parallel))
        )
    assert_close(plain.get_weights(), parallel.get_weights())
    (plan,) = (record.args[0] for record in caplog.records if record.msg.startswith("A new plan"))
    late, early = set(), []
    for action in plan.actions:
        if late.intersection(action.reads) or (
            isinstance(action.work, Subgraph) and action.device != HOST
        ):
            late.update(action.writes)
        elif isinstance(action.work, Update):
            early.append(action.work.state_bytes)
    assert early.count(3 * 4096 * 8 * 4) == 2  # one sets rows aside, and the other rewrites it


@needs_emulation
def test_a_frozen_weight_travels_once_after_a_sparse_update():
    plain, parallel = pair(lambda: keras.Sequential([keras.Input((256,)), layers.Dense(64)]), 2)
    x = np.ones((2, 256), "f")
    parallel.predict_on_batch(x)
    for _ in range(2):
        for model in plain, parallel:
            model.weights[0].value.scatter_nd_add([[3]], np.ones((1, 64), "f"))
        assert_close(plain.predict_on_batch(x), parallel.predict_on_batch(x))
        assert moved(lambda: parallel.predict_on_batch(x)) < 256 * 64
