"""Batch norm takes its statistics from the whole batch, in one exchange each way."""

import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from replicate.driver import planner
from replicate.estimates import paper
from replicate.ir.actions import Primitive
from replicate.ir.graph import Subgraph
from replicate.util import shortcuts
from tests import parts
from tests.parts import X, Y, around, floats, padded, stack
from tests.rig import (
    DEVICES,
    assert_close,
    assert_notices,
    needs_gpus,
    our_warnings,
    pair,
    parallelize,
    slow,
)

Norm = layers.BatchNormalization
IMAGES = floats(6, 6, 3)


def trained(model, x=X, jit_compile=False):
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=jit_compile)
    history = model.fit(x, Y, batch_size=10, shuffle=False, verbose=0).history
    return history, model.get_weights()


class Hidden(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def call(self, x):
        return self.norm(x)[:, :3]


class Doubled(Norm):
    def call(self, x, training=None):
        return 2 * super().call(x, training=training)


class ByKnownRows(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def build(self, shape):
        self.norm.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        return self.norm(x / (x.shape[0] or 2), training=training)


def residual(blocks=1, width=4):
    x = inputs = keras.Input((6, 6, 3))
    for _ in range(blocks):
        y = layers.ReLU()(Norm()(layers.Conv2D(width, 3, padding="same")(x)))
        y, x = layers.Conv2D(width, 3, padding="same")(y), layers.Conv2D(width, 1)(x)
        x = layers.ReLU()(Norm()(x) + Norm()(y))
    return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))


def shared():
    norm = Norm()
    return around(layers.Identity(), keras.Sequential([norm]), layers.Dense(6), norm)


def masked():
    body = layers.Embedding(9, 4, mask_zero=True), Norm(), layers.GlobalAveragePooling1D()
    return stack((6,), *body, layers.Dense(3))


MODELS = {
    "plain": (parts.normalized, X),
    "synchronized": (lambda: parts.normalized(synchronized=True), X),
    "bare": (lambda: parts.normalized(center=False, scale=False), X),
    "float64": (lambda: parts.normalized(dtype="float64"), X),
    "first": (Hidden, X),
    "subclass": (lambda: around(Doubled()), X),
    "known_rows": (lambda: around(ByKnownRows()), X),
    "shared": (shared, X),
    "masked": (masked, padded(9, 6)),
    "residual": (residual, IMAGES),
    "channels_first": (
        lambda: stack((6, 6, 3), Norm(1), layers.Flatten(), layers.Dense(3)),
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_on_one_device(name):
    build, x = MODELS[name]
    plain, parallel = pair(build, 3, strict=True)
    assert_close(trained(plain, x), trained(parallel, x), 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"weights_device": "spread"},
        {"recompute": True},
        {"stages": 2},
        {"stages": 2, "micro_batches": 2, "sync_batch_norm": True},
        {"micro_batches": 2, "sync_batch_norm": True, "recompute": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_under_every_setting(options, jit_compile):
    plain, parallel = pair(lambda: residual(2, 16), strict=True, **options)
    assert_close(trained(plain, IMAGES), trained(parallel, IMAGES, jit_compile), 1e-4)


@pytest.mark.parametrize("switch", ["peer_sums", "pooled_moments"])
def test_without_its_shortcuts(switch, monkeypatch):
    monkeypatch.setenv(shortcuts.VARIABLE, switch)
    plain, parallel = pair(residual, 3)
    assert_close(trained(plain, IMAGES), trained(parallel, IMAGES), 1e-4)


def test_a_mean_far_from_zero_costs_no_precision():
    x = (X + 1000).astype("float32")
    exact = (x - x.mean(0, "float64")) / np.sqrt(x.astype("float64").var(0) + 1e-3)
    assert_close(exact, parallelize(stack((8,), Norm()))(x, training=True), 3e-4)


def test_a_gradient_penalty_through_it():
    def penalized(model):
        x = tf.constant(X)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                outputs = tf.sin(model(x, training=True))
            penalty = tf.reduce_mean(inner.gradient(outputs, x) ** 2)
        return outer.gradient(penalty, [w.value for w in model.trainable_weights], None, "zero")

    assert_close(*map(penalized, pair(parts.normalized, 3)), 1e-4)


def deep(norms):
    blocks = ([layers.Dense(64, use_bias=False), Norm(), layers.ReLU()] for _ in range(norms))
    return stack((64,), *(layer for block in blocks for layer in block), layers.Dense(3))


def estimate_of(model, rows=4096, **options):
    parallel = parallelize(model, **options)
    parallel.compile("sgd", "mse", jit_compile=True)
    batch = tf.TensorSpec((rows, 64)), tf.TensorSpec((rows, 3))
    work = parallel._steps.workload("train_step", batch)
    return paper.estimate_if_possible(parallel._engine, work)


@needs_gpus
def test_each_layer_takes_one_hop_each_way_and_adds_no_copy_of_weights():
    whole, by_slice = (estimate_of(deep(24), sync_batch_norm=s).plan for s in (None, False))
    copies = [action for action in whole.actions if action.work is Primitive.COPY]
    urgent = [action for action in copies if action.is_urgent]
    assert len({action.hop for action in urgent}) == 2 * 24 and len(urgent) == 2 * 24 * 4 * 3
    assert all(set(action.ends) <= set(DEVICES) for action in urgent)
    others = [action for action in copies if action.hop and not action.is_urgent]
    assert len(others) <= sum(bool(action.hop) for action in by_slice.actions)
    on_first = [a.work for a in whole.on(DEVICES[0]) if isinstance(a.work, Subgraph)]
    ways = ["W" if s.group.for_weights else "B" if s.group.backward_of else "F" for s in on_first]
    # Each weight's gradient is computed while the next exchange is under way.
    assert "".join(ways) == "F" * 25 + "W" + "BW" * 23 + "B"


@needs_gpus
@pytest.mark.parametrize("sync", [None, False])
def test_no_gpu_waits_for_the_next_batch_between_two_exchanges(sync):
    parallel = parallelize(deep(3), sync_batch_norm=sync)
    parallel.compile("sgd", "mse", jit_compile=False)
    with mock.patch.object(planner, "Executable", wraps=planner.Executable) as made:
        parallel.fit(np.ones((512, 64), "float32"), np.ones((512, 3)), batch_size=256, verbose=0)
    (plan,) = [call.args[0] for call in made.call_args_list if call.args[0].ahead]
    ahead = {slot for slots in plan.ahead.values() for slot in slots}
    awaited = (e for a in plan.actions if isinstance(a.work, Subgraph) for e in a.after)
    assert any(ahead.intersection(earlier.writes) for earlier in awaited) == (sync is False)


@needs_gpus
def test_equal_blocks_share_their_programs():
    def programs(norms):
        kernels = estimate_of(deep(norms))._executable.kernels
        own = (kernel for work, kernel in kernels.items() if isinstance(work, Subgraph))
        return len({kernel.function() for kernel in own if kernel.compiled})

    assert 0 < programs(24) == programs(8) <= 8


@needs_gpus
def test_no_float32_activation_is_kept_over_an_exchange():
    keras.config.set_dtype_policy("mixed_bfloat16")
    estimate = estimate_of(deep(3))
    graph = estimate.program.trace.graph
    for step, kernel in estimate._executable.kernels.items():
        if isinstance(step, Subgraph) and kernel.compiled:
            tensors = [graph.get_tensor_by_name(value.name) for value in step.outputs]
            assert {t.dtype for t in tensors if t.shape.as_list() == [None, 64]} <= {tf.bfloat16}


def by_slice(model, count):
    return np.concatenate([model(part, training=True) for part in np.split(X[:20], count)])


def test_each_slice_is_normalised_alone_if_that_is_asked_for():
    with our_warnings() as warned:
        plain, parallel = pair(parts.normalized, sync_batch_norm=False)
        for model in parallel, pickle.loads(pickle.dumps(parallel)):
            assert_close(by_slice(plain, 4), model(X[:20], training=True))
    assert not warned
    assert "takes each slice by itself" in str(replicate.verify(parallel, X))


def test_micro_batches_are_normalised_alone_with_a_notice():
    with our_warnings() as warned:
        plain, parallel = pair(parts.normalized, 2, micro_batches=2)
        parallel(X[:20])
        assert_close(by_slice(plain, 4), parallel(X[:20], training=True))
    assert_notices(warned, "With `micro_batches`, layer 'batch_norm")
    with pytest.raises(ValueError, match="sync_batch_norm=True"):
        parallelize(parts.normalized, micro_batches=2, strict=True)(X, training=True)


@pytest.mark.parametrize("rows", [10, 3, 1])
def test_by_slice_the_moving_statistics_advance_once_and_are_pooled(rows):
    plain, parallel = pair(lambda: stack((8,), Norm(momentum=0.5)), sync_batch_norm=False)
    for model in (plain, parallel):
        assert np.isfinite(model(X[:rows], training=True)).all()
    assert_close(plain.get_weights(), parallel.get_weights())


def test_by_slice_the_moving_statistics_leave_out_masked_steps():
    plain, parallel = pair(masked, sync_batch_norm=False)
    for model in (plain, parallel):
        model(padded(9, 6), training=True)
    assert_close(plain.get_weights(), parallel.get_weights(), 1e-6)


def test_by_slice_a_short_batch_keeps_weights_finite_and_single_rows_warn_once():
    parallel = parallelize(parts.normalized, sync_batch_norm=False)
    parallel.compile("sgd", "mse")
    with our_warnings() as warned:
        parallel.fit(X[:5], Y[:5], batch_size=4, epochs=2, verbose=0)
    assert all(np.isfinite(weight).all() for weight in parallel.get_weights())
    assert len(warned) == 1 and "sync_batch_norm" in warned[0]


@pytest.mark.parametrize(("rows", "is_named"), [(32, True), (30, False)])
def test_profile_times_the_exchanges_and_offers_slices_only_if_they_are_large(rows, is_named):
    parallel = parallelize(parts.normalized, 2)
    parallel.compile("sgd", "mse", jit_compile=False)
    text = str(replicate.profile(parallel, floats(8, rows=rows), floats(3, rows=rows), rows))
    assert "Batch norm's exchanges of statistics take" in text
    assert ("sync_batch_norm=False" in text) == is_named


def test_the_summary_counts_the_exchanges_in_one_line():
    lines = parts.summary_of(parallelize(deep(6)))
    assert lines.count("Spread over") == 1 and "Barrier" not in lines
    assert "Waits for batch norm's statistics: 6 going forward" in lines
