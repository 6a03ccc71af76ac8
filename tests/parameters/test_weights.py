"""How weights travel, where they live, and what a GPU holds of them."""

import gc
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import replicate
from replicate._compat import tf_profiles
from tests import fakegpu, parts
from tests.parts import stack
from tests.rig import (
    DEVICES,
    HOST,
    assert_close,
    devices_of,
    needs_emulation,
    needs_gpus,
    on,
    pair,
    parallelize,
    reference,
    slow,
)
from tests.steps.test_training import OPTIMIZERS, OPTIONS

DEPTH, WIDTH = 8, 128
SIZE = 4 * DEPTH * WIDTH**2
X, Y = np.random.default_rng(0).normal(size=(2, 6, WIDTH)).astype("float32")
PLACES = [{}, {"weights_device": "spread"}, slow({"weights_device": DEVICES[1]})]


def deep(depth=DEPTH, **options):
    return stack((WIDTH,), *(layers.Dense(WIDTH, "tanh", **options) for _ in range(depth)))


def shallow():
    return deep(3)


def tangled():
    """Uneven layers, a skip, and a layer that is used first and last."""
    inputs, shared = keras.Input((WIDTH,)), layers.Dense(WIDTH, "tanh", kernel_regularizer="l2")
    x = first = shared(inputs)
    for width in 37, 200, WIDTH:
        x = layers.LayerNormalization()(layers.Dense(width, "tanh")(x))
    return keras.Model(inputs, shared(x + first))


def frozen():
    model = deep()
    for layer in model.layers[:-1]:
        layer.trainable = False
    return model


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data[:2], self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def trained(model, optimizer, steps=3, **settings):
    model.compile(optimizer, "mse", **settings)
    losses = [model.train_on_batch(X, Y) for _ in range(steps)]
    return losses, model.get_weights(), model.optimizer.variables


def traffic(step):
    """Of a second call, in sizes of the model, on the links whose names hold such as ">GPU:1"."""
    step()
    copies = fakegpu.watch(step)[0]

    def total(part):
        return sum(count for link, count in copies.items() if part in link) / SIZE

    return total


def training_traffic(build=deep, optimizer="adam", jit_compile=False, **options):
    parallel = parallelize(build, **options)
    parallel.compile(optimizer, "mse", jit_compile=jit_compile)
    return traffic(lambda: parallel.train_on_batch(X, Y))


# Results


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "options",
    [{}, {"micro_batches": 2, "recompute": True}, slow({"stages": 2, "micro_batches": 2})],
)
def test_sections_give_one_devices_result(place, options):
    plain, parallel = pair(tangled, 4 if "stages" in options else 3, **place, **options)
    want, got = (trained(m, optimizers.SGD(0.1, 0.9), jit_compile=False) for m in (plain, parallel))
    assert_close(want, got)
    assert_close(plain.predict_on_batch(X), parallel.predict_on_batch(X))


@pytest.mark.parametrize(
    "name", [n if n in ("Nadam", "LossScaleOptimizer") else slow(n) for n in OPTIMIZERS]
)
def test_every_optimizer_with_its_update_in_parts(name):
    plain, parallel = pair(shallow, 2, weights_device="spread")
    got = trained(parallel, OPTIMIZERS[name](), jit_compile=True)
    assert_close(trained(plain, OPTIMIZERS[name]()), got, 2e-3 if name == "Lion" else 2e-4)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_every_optimizer_option_with_spread_weights(options, jit_compile):
    plain, parallel = pair(shallow, 2, weights_device="spread")
    got = trained(parallel, optimizers.Adam(epsilon=1e-3, **options), jit_compile=jit_compile)
    assert_close(trained(plain, optimizers.Adam(epsilon=1e-3, **options)), got)


class Coupled(optimizers.SGD):
    """Each weight's step depends on the gradients of those before it."""

    def build(self, variables):
        super().build(variables)
        self.seen = self.add_variable((), name="seen")

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.seen, keras.ops.sum(gradient**2))
        self.assign_sub(variable, learning_rate * gradient / keras.ops.sqrt(self.seen))


def test_an_optimizer_whose_weights_share_state():
    plain, parallel = pair(shallow, 2, weights_device="spread")
    assert_close(trained(plain, Coupled(0.1)), trained(parallel, Coupled(0.1), jit_compile=True))


def test_a_step_in_a_function_with_autograph():
    def weights(model):
        model.compile("sgd", "mse")
        tf.function(model.train_step)((X, Y))
        return model.get_weights()

    assert_close(*map(weights, pair(shallow, 2)))


@pytest.mark.parametrize("eager", [False, True])
def test_own_loop_with_spread_weights(eager):
    def loop(model):
        optimizer = optimizers.Adam(epsilon=1e-3)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(X) - Y) ** 2)
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        step = step if eager else tf.function(step)
        for _ in range(3):
            step()
        return model.get_weights(), optimizer.variables

    assert_close(*map(loop, pair(shallow, 2, weights_device="spread")))


@pytest.mark.parametrize("place", PLACES[:2])
def test_a_step_is_skipped_when_only_the_whole_batchs_gradient_overflows(place):
    def build():
        only = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
        return stack((1,), only)

    def scales(model):
        model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(1e-3), 2.0**15), "mse")
        x, y = np.full((4, 1), 3, "float32"), np.ones((4, 1), "float32")
        found = []
        for _ in range(3):
            model.train_on_batch(x, y)
            found.append(float(model.optimizer.dynamic_scale))
        return found

    assert list(map(scales, pair(build, 4, **place))) == [[2.0**14, 2.0**13, 2.0**13]] * 2


@pytest.mark.parametrize("has_own_code", [False, True])
@pytest.mark.parametrize(
    "name", sorted({"LossScaleOptimizer", "ScheduleFreeAdamW"} & {*OPTIMIZERS})
)
def test_an_optimizer_that_acts_otherwise_while_unbuilt_when_all_else_is_built(name, has_own_code):
    def build():
        return stack((WIDTH,), layers.Dense(WIDTH, (lambda x: x) if has_own_code else None))

    def results(model):
        scaled = optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 4.0, dynamic_growth_steps=1)
        model.compile(scaled if name == "LossScaleOptimizer" else OPTIMIZERS[name](), "mse")
        model.test_on_batch(X, X)
        return [model.train_on_batch(X, X) for _ in range(3)], model.get_weights()

    assert_close(*map(results, pair(build, 2)), 2e-4)


def test_spread_weights_have_their_slots_beside_them_and_resume_anywhere(tmp_path):
    def build():
        body = layers.Embedding(9, WIDTH), *deep(4).layers
        return stack((), *body, dtype="int32")

    x, parallel = np.arange(6), parallelize(build, weights_device="spread")
    parallel.compile("adam", "mse", jit_compile=False)
    parallel.train_on_batch(x, Y)
    parallel.save(tmp_path / "model.keras")
    copies = [
        keras.saving.load_model(tmp_path / "model.keras"),
        replicate.load_model(tmp_path / "model.keras", **on(2)),
        pickle.loads(pickle.dumps(parallel)),
    ]
    for model in parallel, copies[-1]:
        assert devices_of(model.weights) == set(DEVICES[:4])
        for weight, slot in zip(model.weights, model.optimizer._momentums, strict=True):
            assert weight.value.device == slot.value.device
    assert replicate.verify(parallel, x, Y).ok
    for model in parallel, *copies:
        model.train_on_batch(x, Y)
        assert_close(parallel.get_weights(), model.get_weights(), 2e-4)


# What does not change


def by_keras(model, _):
    model.layers[1].kernel.assign(2 * model.layers[1].kernel)


def in_place(model, _):
    model.layers[1].kernel.value.assign_add(tf.eye(WIDTH))


def sparsely(model, _):
    model.layers[1].bias.value.scatter_nd_add([[3]], [1.0])


def from_a_file(model, folder):
    other = reference(shallow)
    other.layers[0].bias.assign(np.ones(WIDTH))
    other.save_weights(folder / "other.weights.h5")
    model.load_weights(folder / "other.weights.h5")


def by_another_model(model, _):
    other = stack((WIDTH,), *model.layers[:2])
    other.compile(optimizers.SGD(1.0), "mse", jit_compile=False)
    other.train_on_batch(X, Y)


@pytest.mark.parametrize("place", PLACES[:2])
def test_any_assignment_is_seen_in_the_middle_of_a_call(place, tmp_path):
    changes = by_keras, in_place, sparsely, sparsely, from_a_file, by_another_model

    def predictions(model):
        change = keras.callbacks.LambdaCallback(
            on_predict_batch_begin=lambda i, logs: i and changes[i - 1](model, tmp_path)
        )
        x = np.tile(X, (len(changes) + 1, 1))
        return model.predict(x, len(X), verbose=0, callbacks=[change]), model(X)

    want, got = map(predictions, pair(shallow, 2, **place))
    assert_close(want, got)
    assert len(np.unique(got[0][:: len(X)], axis=0)) == len(changes) + 1


@needs_emulation
def test_only_the_owners_of_cached_weights_are_synchronised_between_steps():
    def synchronised(steps):
        x = np.tile(X, (steps, 1))
        idle = keras.callbacks.LambdaCallback(on_test_batch_end=lambda i, logs: None)
        kernels = fakegpu.watch(lambda: parallel.evaluate(x, x, len(X), 0, callbacks=[idle]))[1]
        return sum(count for (_, op), count in kernels.items() if op == "synchronize")

    counts = {}
    for place in HOST, "spread":
        parallel = parallelize(shallow, 2, weights_device=place)
        parallel.compile("sgd", "mse", jit_compile=False)
        parallel.fit(X, Y, verbose=0, validation_data=(X, Y))
        synchronised(2)
        counts[place] = (synchronised(9) - synchronised(1)) / 8
    assert counts[HOST] == 0 < counts["spread"] <= len(parallel.weights)


@pytest.mark.parametrize("traced_first", [False, True])
def test_an_assignment_by_a_function_that_was_traced_earlier_is_seen(traced_first):
    def predictions(model):
        double = tf.function(lambda: by_keras(model, None))
        if traced_first:
            double()
        model.predict_on_batch(X)
        double()
        change = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda i, logs: double())
        return model.predict(np.tile(X, (4, 1)), len(X), verbose=0, callbacks=[change])

    assert_close(*map(predictions, pair(shallow, 2, weights_device="spread")))


class Decaying(OwnStep):
    """Its step assigns a frozen weight, and then calls the model."""

    def train_step(self, data):
        self.layers[0].kernel.assign(0.5 * self.layers[0].kernel)
        return super().train_step(data)


class DecayingAfter(OwnStep):
    def train_step(self, data):
        logs = super().train_step(data)
        self.layers[0].kernel.assign(0.5 * self.layers[0].kernel)
        return logs


@pytest.mark.parametrize("kind, steps", [(Decaying, 1), (DecayingAfter, 1), (DecayingAfter, 2)])
def test_a_step_that_assigns_a_frozen_weight(kind, steps):
    def weights(model):
        model.layers[0].trainable = False
        model.compile(optimizers.SGD(1.0), "mse", steps_per_execution=steps, jit_compile=False)
        model.fit(X, Y, 2, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(*map(weights, pair(lambda: kind([keras.Input((WIDTH,)), *deep(2).layers]), 2)))


@pytest.mark.parametrize(("place", "steps"), [(PLACES[0], 2), (PLACES[1], 1)])
def test_a_model_that_its_first_step_builds_never_trains_on_stale_weights(place, steps):
    def weights(model):
        model.compile(optimizers.SGD(0.1), "mse", steps_per_execution=steps, jit_compile=False)
        model.fit(X, Y[:, :3], 2, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(*map(weights, pair(parts.Subclassed, 2, **place)))


def test_a_stateless_call_uses_the_weights_that_it_is_given():
    def outputs(model):
        halved = [weight * 0.5 for weight in model.trainable_variables]
        return model(X), model.stateless_call(halved, [], X)[0], model(X)

    assert_close(*map(outputs, pair(shallow, 2)))


def test_a_step_function_inside_a_graph_that_assigns():
    def after_assigning(model):
        model.predict_on_batch(X)
        step = tf.function(lambda: (by_keras(model, None), model.predict_function([(X,)]))[1])
        return step()

    assert_close(*map(after_assigning, pair(shallow, 2)))


# Bytes


@needs_emulation
@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}])
def test_a_weight_leaves_the_host_once_from_pinned_memory(options):
    total = training_traffic(**options)
    assert [total("host>"), total(">host")] == pytest.approx([1, 1], abs=0.03)
    assert total("unpinned") < 0.01


@needs_emulation
def test_a_shared_weights_gradient_enters_the_host_once():
    share = 4 * tangled().count_params() / SIZE
    assert training_traffic(tangled)(">host") == pytest.approx(share, rel=0.03)


@needs_emulation
@pytest.mark.parametrize(
    "build, options, jit_compile",
    [
        (deep, {}, True),
        (lambda: deep(kernel_regularizer="l2"), {"weight_decay": 0.1, "use_ema": True}, False),
        (deep, {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}, False),
        slow(deep, {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}, True),
        (lambda: OwnStep([keras.Input((WIDTH,)), *deep().layers]), {}, False),
        (lambda: OwnStep([keras.Input((WIDTH,)), *deep().layers]), {}, True),
    ],
)
def test_spread_weights_never_visit_the_host(build, options, jit_compile):
    optimizer = optimizers.Adam(**options)
    total = training_traffic(build, optimizer, jit_compile, weights_device="spread")
    assert total("host") < 0.03
    assert max(total(f">{device}") for device in DEVICES[:4]) < 1.9


@needs_emulation
def test_spread_weights_live_in_their_own_stage():
    assert training_traffic(stages=4, weights_device="spread")(">") < 0.08


@needs_emulation
def test_weights_travel_in_sixteen_bits_if_that_is_all_that_layers_read():
    assert training_traffic(lambda: deep(dtype="mixed_bfloat16"))("host") < 1.05


@needs_emulation
@pytest.mark.parametrize("place", PLACES[:2])
def test_what_has_not_changed_does_not_travel(place):
    assert training_traffic(frozen, **place)(">GPU:1") < 2.5 / DEPTH
    parallel = parallelize(deep, **place)
    parallel.compile(loss="mse", jit_compile=False, steps_per_execution=2)
    for step in (
        lambda: parallel.predict(X, 3, verbose=0),
        lambda: parallel.evaluate(X, Y, 2, verbose=0),
        lambda: parallel(X),
    ):
        assert traffic(step)(">GPU:1") < 0.02


# Memory


def peak_of(action):
    gc.collect()
    before = tf.config.experimental.get_memory_info(DEVICES[1])["current"]
    tf.config.experimental.reset_memory_stats(DEVICES[1])
    action()
    found = tf.config.experimental.get_memory_info(DEVICES[1])
    return [(found[key] - before) / SIZE for key in ("peak", "current")]


@needs_emulation
@pytest.mark.parametrize("micro_batches", [1, slow(2)])
def test_recomputing_holds_only_the_sections_in_use(micro_batches):
    parallel = parallelize(lambda: deep(24), 2, recompute=True, micro_batches=micro_batches)
    parallel.compile("sgd", "mse", jit_compile=False)
    peak = peak_of(lambda: parallel.fit(X, Y, validation_data=(X, Y), verbose=0))[0]
    assert peak < 0.45 * 24 / DEPTH


@needs_emulation
def test_training_frees_the_copies_that_validation_kept():
    parallel = parallelize(deep, 2)
    parallel.compile("sgd", "mse", jit_compile=False)
    assert peak_of(lambda: parallel.test_on_batch(X, Y))[1] == pytest.approx(1, abs=0.05)
    assert peak_of(lambda: parallel.train_on_batch(X, Y))[1] == pytest.approx(-1, abs=0.05)


# The plan


@needs_gpus
def test_equal_sections_are_one_compiled_function():
    parallel = parallelize(lambda: deep(11), 2)
    parallel.compile("sgd", "mse", jit_compile=True)
    nodes = tf_profiles.executed_nodes(lambda: parallel.train_on_batch(X, Y))
    calls = [n for n in nodes if n.attr["_XlaMustCompile"].b and n.device.endswith(DEVICES[0])]
    assert len({node.attr["f"].func.name for node in calls}) <= 7 and len(calls) > 16
