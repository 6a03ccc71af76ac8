"""Stages, micro-batches and recomputation. `test_conformance` has their results, model by model."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from benchmarks.busy import Busy
from benchmarks.profile import profile
from replicate.estimates import paper
from replicate.ir.graph import Subgraph
from tests import parts
from tests.models import Case
from tests.parts import X, Y, around, mlp, stack, summary_of
from tests.rig import (
    DEVICES,
    HOST,
    ON_GPUS,
    assert_close,
    needs_emulation,
    on,
    ops_by_device,
    pair,
    parallelize,
)


def deep(*widths):
    return stack((8,), *(layers.Dense(n, "tanh", name=f"d{i}") for i, n in enumerate(widths)))


def crossing():
    """A skip, a mask, an RNN's state and a shared layer all cross the cuts, inside a backbone."""
    tokens, shared = keras.Input((6,), dtype="int32"), layers.Dense(4, "tanh")
    first = shared(layers.Embedding(9, 4, mask_zero=True)(tokens))
    steps, state = layers.SimpleRNN(4, return_sequences=True, return_state=True, name="a")(first)
    last = layers.SimpleRNN(4, name="c")(layers.Dense(4, name="b")(steps) + first, [state])
    backbone = keras.Model(tokens, shared(last), name="backbone")
    return stack((6,), backbone, layers.Dense(3), dtype="int32")


def test_everything_crosses_cuts():
    case = Case(crossing, parts.padded(9, 6))
    plain, parallel = map(case.compile, pair(crossing, 3, stages=["a", "backbone/b"]))
    assert_close(plain.train_on_batch(case.x, Y), parallel.train_on_batch(case.x, Y))
    assert_close(plain.get_weights(), parallel.get_weights())


def test_each_stage_runs_on_its_device_in_each_replica():
    parallel = parallelize(lambda: deep(8, 8, 8, 3), 4, stages=["d0"])
    parallel.compile("sgd", "mse", jit_compile=False)
    counts = ops_by_device(lambda: parallel.train_on_batch(X, Y), "MatMul")
    assert len(parallel.replicas) == 2
    assert [counts[device] for device in DEVICES[:4]] == [2, 9, 2, 9]


@pytest.mark.parametrize("recompute", [False, True])
def test_stages_overlap_and_a_device_runs_one_piece_at_a_time(recompute):
    def model_fn():
        return around(Busy(0.03, name="cut"), layers.Dense(4), Busy(0.03))

    parallel = parallelize(model_fn, 2, stages=["cut"], micro_batches=4, recompute=recompute)
    parallel.compile("sgd", "mse")
    Busy.peak.clear()
    for _ in range(2):
        parallel.train_on_batch(X[:20], Y[:20])
    assert Busy.peak == {"forward": 2, "backward": 2}
    assert int(parallel.optimizer.iterations) == 2


def test_a_device_gets_its_own_weights_once_and_sends_one_gradient():
    options = {"stages": ["d1"], "micro_batches": 4}
    parallel = parallelize(lambda: deep(200, 200, 100, 3), 2, **options)
    parallel.compile("sgd", "mse")
    parallel.train_on_batch(X[:4], Y[:4])
    found = profile(parallel, (X[:4], Y[:4]))
    own = [4 * sum(layer.count_params() for layer in parallel.layers[i : i + 2]) for i in (0, 2)]
    assert [found.received[device] for device in DEVICES[:2]] == pytest.approx(own, rel=0.06)
    assert found.moved == pytest.approx(2 * sum(own), rel=0.03)


def planned(parallel, device):
    found = paper.estimate(parallel._engine, parallel._steps.workload("train_step", (X, Y)))
    own = [action for action in found.plan.on(device) if isinstance(action.work, Subgraph)]
    return found.program, own


@pytest.mark.parametrize("xla", [False, True])
def test_a_stage_sends_its_gradient_back_before_it_computes_its_weights(xla):
    def model_fn():
        body = deep(64, 64, 64, 64).layers
        return stack((8,), *body, layers.LayerNormalization(), layers.Dense(64), layers.Dense(3))

    plain, parallel = pair(model_fn, 2, stages=["d1"], micro_batches=2)
    for model in plain, parallel:
        model.compile("sgd", "mse", jit_compile=xla)
        model.train_on_batch(X, Y)
    assert_close(plain.get_weights(), parallel.get_weights())
    program, own = planned(parallel, DEVICES[1])
    assert re.fullmatch("(F*B+W+){2}", "".join(re.sub("[^FBW]", "", a.label()) for a in own))
    products = [
        action.work.group.for_weights
        for action in own
        for op in program.operations(action.work)
        if op.type == "MatMul" and action.part == 0
    ]
    assert (products.count(False), products.count(True)) == (8, 4), "A product is repeated."


def test_recomputing_repeats_the_dropout_masks_and_advances_state_once():
    def model_fn():
        return around(layers.Dropout(0.5), layers.BatchNormalization(), layers.Dense(6, "tanh"))

    def trained(recompute):
        options = {"micro_batches": 2, "recompute": recompute, "sync_batch_norm": False}
        parallel = pair(model_fn, 2, stages=2, **options)[1]
        parallel.compile("sgd", "mse", jit_compile=False)
        losses = [parallel.train_on_batch(X, Y) for _ in range(2)]
        return losses, [variable.numpy() for variable in parallel.variables]

    assert_close(trained(False), trained(True))


def test_batch_norm_treats_a_micro_batch_as_a_replica():
    def trained(count, **options):
        parallel = pair(parts.normalized, count, sync_batch_norm=False, **options)[1]
        parallel.compile("sgd", "mse")
        return parallel.train_on_batch(X, Y), parallel.get_weights()

    assert_close(trained(3), trained(1, micro_batches=3))


def test_recomputing_repeats_what_tensorflows_own_random_ops_drew():
    def trained(recompute):
        noise = layers.Lambda(lambda x: x * tf.random.normal(tf.shape(x)))
        parallel = pair(lambda: around(noise, layers.Dense(4)), 2, stages=2, recompute=recompute)[1]
        parallel.compile("sgd", "mse", jit_compile=False)
        return parallel.train_on_batch(X, Y), parallel.get_weights()

    assert_close(trained(False), trained(True))


@needs_emulation
def test_a_stage_holds_no_more_at_64_micro_batches_than_at_8():
    def peak(micro_batches):
        parallel = parallelize(lambda: deep(*[64] * 7, 3), 2, stages=2, micro_batches=micro_batches)
        parallel.compile("sgd", "mse", jit_compile=False)
        x, y = (np.ones((256 * micro_batches, width), "float32") for width in (8, 3))
        before = tf.config.experimental.get_memory_info(DEVICES[0])["current"]
        tf.config.experimental.reset_memory_stats(DEVICES[0])
        parallel.train_on_batch(x, y)
        assert f"held at once: 2 on {DEVICES[0]}, 1 on {DEVICES[1]}" in summary_of(parallel)
        return tf.config.experimental.get_memory_info(DEVICES[0])["peak"] - before

    assert peak(64) < 1.5 * peak(8)


def test_a_replica_runs_on_its_own_stages():
    plain, parallel = pair(lambda: deep(8, 8, 8, 3), 4, stages=["d0"])
    replica = tf.function(lambda: parallel.replicas[1](X))
    assert ops_by_device(replica, "MatMul") == {DEVICES[2]: 1, DEVICES[3]: 3}
    assert_close(plain(X), replica())


def test_the_summary_shows_what_runs_once_and_where_slices_wait():
    body = layers.Dense(4, name="a"), parts.Center(name="centre"), layers.Softmax(0, name="rows")
    parallel = parallelize(stack((8,), *body, layers.Dense(3)), 2, stages=["a"], micro_batches=4)
    footer = summary_of(parallel)
    assert "Barrier: every slice waits for a sum in centre" in footer
    assert f"Once, on {DEVICES[1]}: layer 'rows' (its Softmax op needs the whole batch)" in footer
    assert f"held at once: 4 on {DEVICES[0]}" in footer


def test_checkpoints_and_verify(tmp_path):
    parallel = parallelize(mlp, 2, stages=2, micro_batches=2, recompute=True)
    parallel.compile("adam", "mse")
    parallel.train_on_batch(X, Y)
    parallel.save(tmp_path / "model.keras")
    resumed = replicate.load_model(tmp_path / "model.keras", **on(3), stages=3)
    assert replicate.verify(parallel, X, Y).ok
    assert_close(parallel.train_on_batch(X, Y), resumed.train_on_batch(X, Y))
    assert_close(parallel.get_weights(), resumed.get_weights())


def test_the_automatic_cut_balances_work():
    footer = summary_of(parallelize(deep(256, 256, 256, 16, 16, 16, 3), 2, stages=2))
    assert f"Stage 0, spread over {DEVICES[0]}: 2 layers, d0 to d1" in footer
    assert f"Stage 1, spread over {DEVICES[1]}: 5 layers, d2 to d6" in footer
    assert "64.00 KB between the others" in footer  # an activation of 256, and its gradient


def test_the_summary_ends_with_devices_rows_and_bytes():
    footer = summary_of(parallelize(deep(256), 3, batch_size=32))
    assert f"Replica 2 on {DEVICES[2]}: 10 of 32 rows" in footer
    assert "Estimates for a batch of 32 rows:" in footer and " ms" not in footer
    assert all(f"Peak memory on {device}: " in footer for device in (HOST, *DEVICES[:3]))
    assert "/kernel, 8.00 KB" in footer
    size = 10 if ON_GPUS else 28  # GPUs take a third each, and pass it on
    assert f"Copied in a step: {size}." in footer


def test_the_summary_says_when_a_size_is_a_guess():
    footer = summary_of(parallelize(stack((None, 6), layers.Dense(3))))
    assert "32 rows (a guess) of length 32 (a guess):" in footer


def test_cutting_a_model_before_its_first_batch_leaves_no_mark():
    class Counting(keras.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            return x * 2

    model = stack((8,), layers.Dense(4), counting := Counting(), layers.Dense(3))
    before = counting.calls
    parallelize(model, 2, stages=2)
    assert counting.calls == before


def test_a_name_that_two_nested_layers_share_is_refused():
    blocks = [keras.Sequential([layers.Dense(8, name="d")], name=name) for name in "ab"]
    model = stack((8,), *blocks, layers.Dense(3))
    with pytest.raises(ValueError, match=r"Cut after one of \['a/d', 'b/d'\]"):
        parallelize(model, 2, stages=["d"])
    assert f"{DEVICES[0]}: 2 layers, a/d to b/d" in summary_of(
        parallelize(model, 2, stages=["b/d"])
    )


def test_each_new_plan_is_logged_as_a_grid(caplog):
    parallel = parallelize(lambda: deep(4, 3), 2, stages=2, micro_batches=2)
    parallel.compile("sgd", "mse", jit_compile=False)
    with caplog.at_level("DEBUG", "replicate"):
        parallel.train_on_batch(X, Y)
    grid = next(message for message in reversed(caplog.messages) if "Schedule" in message)
    rows = {line.split()[0]: line.split()[1:] for line in grid.splitlines()}
    assert rows["Schedule:"][0] == "1F1B,"
    assert [cell[:3] for cell in rows[DEVICES[0]] if cell != "."] == ["0F0", "0F1", "0B0", "0B1"]


@pytest.mark.parametrize(
    ("build", "count", "options", "message"),
    [
        (mlp, 3, {"stages": 2}, "3 devices for 2 stages"),
        (crossing, 2, {"stages": ["backbon"]}, "nearest is 'backbone'"),
        (lambda: deep(4, 3), 2, {"stages": ["d1"]}, "after 'd1' leaves a stage empty"),
        (lambda: deep(4, 4, 3), 3, {"stages": ["d0", "d0"]}, "leaves a stage empty"),
        (mlp, 4, {"stages": 4}, "has 3 layers"),
        (mlp, 2, {"stages": "d0"}, "list of layer names"),
        (mlp, 2, {"micro_batches": 0}, "positive integer"),
    ],
)
def test_bad_arguments(build, count, options, message):
    with pytest.raises(ValueError, match=message):
        parallelize(build, count, **options)
