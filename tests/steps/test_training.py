"""Optimizers, precision and the ways in which people drive a model."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

from tests import models, parts
from tests.parts import X, Y, around, ints, mlp, stack
from tests.rig import (
    DEVICES,
    HOST,
    assert_close,
    devices_of,
    ops_by_device,
    our_warnings,
    pair,
    parallelize,
    seeded,
)

COMPOSITE = {
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(optimizers.Adam()),
    "MultiOptimizer": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(), {".*bias": optimizers.Adam()})
    ),
}
OPTIMIZERS = {
    name: COMPOSITE.get(name, found)
    for name, found in inspect.getmembers(optimizers, inspect.isclass)
    if optimizers.Optimizer in found.__mro__[1:]
}
OPTIONS = [
    {"clipnorm": 0.1, "weight_decay": 0.1, "amsgrad": True},
    {"clipvalue": 0.01, "loss_scale_factor": 8.0},
    {"global_clipnorm": 0.1, "use_ema": True, "ema_overwrite_frequency": 2},
    {"gradient_accumulation_steps": 2},
    {"learning_rate": optimizers.schedules.CosineDecay(0.1, 5)},
]
TOKENS = ints(9, 2)


def embedded():
    constrained = layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5))
    return stack((2,), layers.Embedding(9, 4), layers.Flatten(), constrained, dtype="int32")


def trained(model, optimizer, x=X, **settings):
    model.compile(optimizer, "mse", **settings)
    history = model.fit(x[:20], Y[:20], batch_size=10, epochs=2, shuffle=False, verbose=0).history
    return history, model.get_weights(), model.optimizer.variables


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name):
    want, got = (trained(model, OPTIMIZERS[name](), TOKENS) for model in pair(embedded, 2))
    assert_close(want, got)
    assert devices_of(got[2]) == {HOST}


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_every_optimizer_option_with_a_compiled_update(options):
    plain, parallel = pair(mlp, 2)
    got = trained(parallel, optimizers.Adam(**options), jit_compile=True)
    assert_close(trained(plain, optimizers.Adam(**options)), got)
    assert devices_of(got[2]) == {HOST}


@pytest.mark.parametrize("settings", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_compile_settings(settings):
    assert_close(*(trained(model, "adam", **settings) for model in pair(mlp, 3)))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_mixed_float16(jit_compile):
    keras.config.set_dtype_policy("mixed_float16")
    want, got = (trained(model, "sgd", jit_compile=jit_compile) for model in pair(mlp, 2))
    assert_close(want[:2], got[:2], 5e-3)


def test_large_float_ids_survive_a_mixed_policy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    plain, parallel = pair(lambda: stack((1,), layers.Embedding(5000, 2)))
    ids = np.arange(4001.0, 4009.0, dtype="float32")[:, None]
    assert_close(plain(ids), parallel(ids), 0)


def test_compiled_model_carries_on_where_it_was():
    plain, model = seeded(mlp)(), seeded(mlp)()
    for each in (plain, model):
        trained(each, "rmsprop", metrics=["mae"])
    parallel = parallelize(model)
    assert parallel.template is model and parallel.optimizer is model.optimizer
    assert_close(plain.train_on_batch(X, Y), parallel.train_on_batch(X, Y))
    assert_close(plain.get_weights(), model.get_weights())
    assert devices_of(model.variables + model.optimizer.variables) == {HOST}


def test_freezing_and_recompiling():
    results = []
    for model in pair(lambda: parts.normalized(synchronized=True)):
        for frozen in (True, False):
            for layer in model.layers[:2]:
                layer.trainable = not frozen
            results.append(trained(model, "sgd")[:2])
    assert_close(results[:2], results[2:])


class NoConfig(layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, x):
        return x * self.table["gain"]()


def test_layer_without_get_config():
    plain, parallel = pair(lambda: around(NoConfig({"gain": lambda: 2.0})))
    assert_close(trained(plain, "sgd"), trained(parallel, "sgd"))
    assert_close(plain(X), parallel.replicas[1](X))


def test_gradient_penalty_needs_input_gradients_and_second_derivatives():
    def derivatives(model):
        x = tf.constant(X)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.reduce_sum(model(x, training=True) ** 2)
            slope = inner.gradient(score, x)
            penalty = tf.reduce_mean(slope**2)
        return slope, outer.gradient(penalty, model.trainable_weights)

    plain, parallel = pair(mlp, 3)
    assert_close(derivatives(plain), derivatives(parallel))
    assert_close(derivatives(plain), tf.function(lambda: derivatives(parallel))())


@pytest.mark.parametrize("way", ["around_a_function", "jacobian", "in_a_branch"])
def test_other_ways_to_differentiate(way):
    def derivatives(model):
        x = tf.constant(X[:5])
        call = {
            "around_a_function": tf.function(model),
            "in_a_branch": tf.function(
                lambda x: tf.cond(x[0, 0] < 9, lambda: model(x), lambda: x[:, :3])
            ),
        }.get(way, model)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = call(x) ** 2
        sources = [x, *(weight.value for weight in model.trainable_weights)]
        return (tape.jacobian if way == "jacobian" else tape.gradient)(outputs, sources)

    assert_close(*map(derivatives, pair(lambda: around(parts.Center()), 2)))


class Adversaries(keras.Model):
    def __init__(self, wrap):
        super().__init__()
        self.generator = wrap(stack((3,), layers.Dense(8, "tanh")))
        self.critic = wrap(stack((8,), layers.Dense(4, "tanh"), layers.Dense(1)))
        self.built = True

    def train_step(self, data):
        real, noise, _ = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            gap = ops.mean(self.critic(real)) - ops.mean(self.critic(self.generator(noise)))
        self.optimizer.apply(tape.gradient(gap, self.trainable_weights), self.trainable_weights)
        return {"gap": gap}


def test_parallel_models_inside_a_gan():
    plain = seeded(lambda: Adversaries(lambda model: model))()
    spread = seeded(lambda: Adversaries(parallelize))()
    assert_close(trained(plain, "sgd"), trained(spread, "sgd"))
    spread.compile("sgd", jit_compile=False)
    assert set(ops_by_device(lambda: spread.train_on_batch(X, Y), "MatMul")) == set(DEVICES[:4])


def test_parallel_model_as_a_layer_of_a_functional_one(tmp_path):
    def build(wrap):
        return seeded(lambda: stack((8,), wrap(mlp()), layers.Dense(3)))()

    plain, outer = build(lambda model: model), build(parallelize)
    assert_close(trained(plain, "sgd"), trained(outer, "sgd"))
    outer.save(tmp_path / "outer.keras")
    assert_close(plain(X), keras.saving.load_model(tmp_path / "outer.keras")(X))
    assert_close(plain(X), parallelize(outer, 2)(X))


class Idle(keras.Model):
    def train_step(self, data):
        return {"mean": ops.mean(data[0])}


def test_a_step_that_calls_no_layer_warns_once():
    with our_warnings() as warned:
        trained(parallelize(Idle), "sgd")
    assert len(warned) == 1 and "calls none of its layers" in warned[0]


class Sampling(layers.Layer):
    def call(self, inputs):
        mean, log_variance = inputs
        self.add_loss(-0.5 * ops.mean(1 + log_variance - mean**2 - ops.exp(log_variance)))
        return mean + ops.exp(log_variance / 2) * ops.full(ops.shape(mean), 0.3)


def test_vae_with_fixed_noise():
    def build():
        x = keras.Input((8,))
        return keras.Model(x, Sampling()([layers.Dense(3)(x), layers.Dense(3)(x)]))

    assert_close(*(trained(model, "sgd") for model in pair(build, 3)))


def test_scalar_output_of_a_graph_is_taken_over_the_whole_batch():
    def build():
        x = keras.Input((8,))
        return keras.Model(x, layers.Lambda(lambda t: ops.mean(t**2))(mlp()(x)))

    assert_close(*(model(X) for model in pair(build, 3)))


def test_input_without_a_batch_axis_goes_whole_to_every_replica():
    def build():
        x, matrix = keras.Input((8,)), keras.Input(batch_shape=(3, 2))
        return keras.Model([x, matrix], ops.matmul(mlp()(x), matrix))

    assert_close(*(model([X, Y[:3, :2]]) for model in pair(build)))


def test_heavy_custom_loss_can_run_on_the_replicas():
    def train(wrap):
        keras.utils.set_random_seed(0)
        judge = wrap(stack((3,), layers.Dense(5, "tanh", trainable=False)))
        model = wrap(mlp())
        model.compile("sgd", lambda y, y_pred: ops.mean((judge(y) - judge(y_pred)) ** 2, -1))
        return ops_by_device(lambda: model.train_on_batch(X, Y), "MatMul"), model.get_weights()

    (_, want), (counts, got) = train(lambda model: model), train(parallelize)
    assert_close(want, got)
    assert HOST not in counts


def test_plain_sgd_updates_an_embedding_sparsely_on_the_host():
    parallel = parallelize(models.tagger)
    parallel.compile("sgd", "sparse_categorical_crossentropy")
    counts = ops_by_device(lambda: parallel.train_on_batch(ints(9, 6), ints(7, 6)), "ResourceScat")
    assert set(counts) == {HOST}


def test_the_summary_knows_the_batch_size_after_a_short_last_batch():
    parallel = parallelize(parts.mlp, 2)
    parallel.compile("sgd", "mse", jit_compile=False)
    parallel.fit(parts.X, parts.Y, 10, verbose=0)
    assert "5 of 10 rows" in parts.summary_of(parallel)


def test_micro_batches_that_would_be_empty_are_not_planned():
    parallel = parallelize(parts.mlp, 2, micro_batches=4096)
    parallel.compile("sgd", "mse", jit_compile=False)
    matmuls = ops_by_device(lambda: parallel.train_on_batch(parts.X[:8], parts.Y[:8]), "MatMul")
    assert 0 < max(matmuls.values()) <= 4 * 8


def test_a_float16_sum_whose_slices_overflow_and_whose_whole_does_not():
    x = np.float16([[4e4], [4e4], [-4e4], [-4e4]])
    total = keras.layers.Lambda(lambda x: 0 * x + tf.reduce_sum(x), dtype="float16")
    parallel = parallelize(parts.stack((1,), total, dtype="float16"), 2)
    assert_close(np.zeros((4, 1)), parallel(x), 0)


def test_a_model_from_a_strategys_scope_is_refused():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = parts.mlp()
    with pytest.raises(ValueError, match=r"made in the scope of a `tf.distribute`"):
        parallelize(model)
