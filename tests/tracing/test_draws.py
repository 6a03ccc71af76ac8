"""Random numbers are one device's, however the batch is divided."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, random

import replicate
from replicate._compat import keras_variables
from replicate.ir.placements import Shard, ShardingSpec
from replicate.ir.symbolic import ROWS
from replicate.lowering import draw_parts
from replicate.sharding.strategies import WHOLE, OpStrategy
from replicate.tracing import draws, tf_random
from replicate.tracing.draws import Draw, Numbers
from tests.parts import SEQUENCES, X, Y, around, stack
from tests.rig import (
    ON_GPUS,
    assert_close,
    needs_gpus,
    our_warnings,
    parallelize,
    seeded,
    slow,
)


class Own(layers.Layer):
    def __init__(self, function):
        super().__init__(name="own")
        self.function, self.seeds = function, random.SeedGenerator(1)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return tf.ensure_shape(self.function(x, self.seeds), x.shape)


def trained(model, jit_compile=False, x=X):
    """The last batch has fewer rows than there are slices."""
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=jit_compile)
    history = model.fit(x, Y[: len(x)], batch_size=(len(x) - 2) // 2, shuffle=False, verbose=0)
    return history.history, [variable.numpy() for variable in model.variables]


def assert_draws_alike(build, jit_compile=False, x=X, **options):
    want = trained(seeded(build)(), jit_compile, x)
    parallel = parallelize(seeded(build), **{"count": 3, "strict": True} | options)
    assert_close(want, trained(parallel, jit_compile, x))


def draw_of(kind, shape, dtype):
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=[3, 4])
    arguments = {"shape": tf.constant(shape), "key": key, "counter": counter, "alg": tf.constant(3)}
    if kind == draws.INTEGERS:
        bounds = {"minval": tf.constant(-5, dtype), "maxval": tf.constant(999, dtype)}
        return Draw(kind, arguments | bounds)
    return Draw(kind, arguments | {"dtype": dtype})


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16], ids=lambda d: d.name)
@pytest.mark.parametrize("numbers", [Numbers.PLAIN_UNDER_XLA, Numbers.XLA])
def test_bits_become_the_floats_that_tensorflow_and_xla_make_of_them(numbers, dtype):
    def made(numbers, jit_compile):
        draw = tf.function(lambda: draw_of(draws.UNIFORM, [999], dtype).made(numbers))
        return tf.function(draw, jit_compile=jit_compile)()

    want = made(Numbers.PLAIN, numbers is Numbers.XLA)
    assert_close([want, want], [made(numbers, False), made(numbers, True)], 0)


def parts_cases():
    kinds = draws.UNIFORM, draws.NORMAL, draws.TRUNCATED
    for kind, dtype in [
        *((kind, tf.float32) for kind in kinds),
        *((kind, dtype) for kind in kinds for dtype in (tf.float16, tf.bfloat16, tf.float64)),
        (draws.INTEGERS, tf.int32),
        (draws.INTEGERS, tf.int64),
    ]:
        marks = [] if dtype == tf.float32 else pytest.mark.slow
        yield pytest.param(kind, dtype, marks=marks, id=f"{kind}-{dtype.name}")


@pytest.mark.parametrize("numbers", [Numbers.PLAIN, Numbers.XLA])
@pytest.mark.parametrize(("kind", "dtype"), list(parts_cases()))
def test_each_part_is_those_rows_of_the_whole_draw(kind, dtype, numbers):
    def part(shape, axis, first):
        own = [2 if i == axis else length for i, length in enumerate(shape)]
        op = draw_of(kind, own, dtype).made().op
        lengths = tuple(ROWS if i == axis else length for i, length in enumerate(shape))
        strategy = OpStrategy(None, [WHOLE] * len(op.inputs), [ShardingSpec(Shard(axis), lengths)])
        rows = draw_parts.Window(first, tf.constant(2), tf.constant(shape[axis]))
        return draw_parts.made(op, list(op.inputs), strategy, rows, numbers)

    shapes = [([8, 4], 0), ([8, 3], 0), ([7, 3, 2], 0), ([7, 9], 0), ([7], 0), ([3, 7, 2], 1)]
    for shape, axis in shapes:
        whole = tf.function(lambda: draw_of(kind, shape, dtype).made(), autograph=False)  # noqa: B023
        want = tf.function(whole, jit_compile=numbers is Numbers.XLA)()
        traced = tf.function(part, autograph=False)
        for first in range(shape[axis] - 1):
            got = traced(shape, axis, tf.constant(first, tf.int64))
            assert_close(tf.gather(want, [first, first + 1], axis=axis), got, 1e-6)


def like(draw, *arguments):
    return lambda x, seed: x + ops.cast(draw(ops.shape(x), *arguments, seed=seed), x.dtype) / 4


def turns(count, body):
    return lambda x, seed: ops.while_loop(
        lambda _: True, lambda h: ops.tanh(body(h, seed)), x, count
    )


def dropout(x, seed):
    return random.dropout(x, 0.3, seed=seed)


def time_major(x, seed):
    return x + ops.mean(random.normal((2, *ops.shape(x)), seed=seed), 0)


def on_a_condition(x, seed):
    return dropout(tf.cond(seed.state[1] % 3 == 0, lambda: dropout(x, seed), lambda: x), seed)


def categories(x, seed):
    return x * ops.cast(random.categorical(x, 6, seed=seed), x.dtype) / 3


def two_views(x, seed):
    first, second = ops.split(categories(ops.concatenate([x, -x]), seed), 2)
    return first + second


DRAWS = {
    "dropout": dropout,
    "normal": like(random.normal),
    "truncated": like(random.truncated_normal),
    "integers": like(random.randint, 0, 4),
    "unseeded": lambda x, _: x + random.uniform(ops.shape(x)),
    "fixed_seed": lambda x, _: dropout(x, 7),
    "one_for_each_row": lambda x, seed: x * random.uniform((ops.shape(x)[0], 1), seed=seed),
    "one_for_all": lambda x, seed: x + random.normal((6,), seed=seed),
    "static_rows": lambda x, seed: x + random.normal((x.shape[0] or tf.shape(x)[0], 6), seed=seed),
    "time_major": time_major,
    "categories": categories,
    "two_views": two_views,
    "loop": turns(3, dropout),
    "nested_loops": turns(2, turns(2, like(random.normal))),
    "unseeded_in_a_loop": turns(2, lambda x, _: x + random.normal((6,))),
    "condition": on_a_condition,
}
WITHOUT_XLA = {
    "gamma": like(random.gamma, 2.0),
    "gamma_by_row": lambda x, seed: random.gamma(ops.shape(x), 1 + x * x, seed=seed) / 2,
    "beta": like(random.beta, 2.0, 3.0),
    "binomial": like(random.binomial, 4.0, 0.5),
}


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_stays_spread_and_is_one_devices(name, jit_compile):
    def build():
        keras_variables.global_seed().assign([5, 0])  # Older Keras keeps it from model to model.
        return around(Own(DRAWS[name]))

    assert_draws_alike(build, jit_compile)


@pytest.mark.parametrize("name", WITHOUT_XLA)
def test_a_draw_that_xla_lacks(name):
    assert_draws_alike(lambda: around(Own(WITHOUT_XLA[name])))


def noisy():
    return around(layers.Dropout(0.3), layers.Dense(6, name="cut"), layers.GaussianNoise(0.3))


@pytest.mark.parametrize(
    "options",
    [{"micro_batches": 2}, {"recompute": True}, {"count": 4, "stages": 2, "micro_batches": 2}],
    ids=str,
)
@pytest.mark.parametrize("jit_compile", [False, slow("auto")])
def test_no_setting_changes_a_draw(options, jit_compile):
    assert_draws_alike(noisy, jit_compile, **options)


@pytest.mark.parametrize("policy", ["mixed_float16", slow("mixed_bfloat16")])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_dropout_keeps_the_same_elements_in_16_bits(policy, jit_compile):
    class Training(keras.Sequential):
        def call(self, x, training=None):
            return super().call(x, training=True)

    def kept(wrap):
        dropping = layers.Dropout(0.3, seed=1, dtype=policy)
        model = wrap(Training([keras.Input((64,)), dropping]))
        model.compile(jit_compile=jit_compile)
        return model.predict_on_batch(np.ones((7, 64))) > 0

    assert_close(kept(lambda model: model), kept(parallelize), 0)


@needs_gpus
def test_a_model_that_keras_would_not_compile_is_compiled_and_draws_as_keras_does():
    def build():
        first = layers.Identity()
        first.supports_jit = False
        return stack((8,), first, *(make() for make in [wide, drop] * 3), layers.Dense(3))

    def wide():
        return layers.Dense(128, "tanh")

    def drop():
        return layers.Dropout(0.2)

    want, parallel = trained(seeded(build)(), "auto"), parallelize(seeded(build), 3)
    assert_close(want, trained(parallel, "auto"))
    parallel.train_on_batch(X[:10], Y[:10])
    calls = parallel._steps.runner.graphs["train_step"].get_operations()
    assert any("_XlaMustCompile" in op.node_def.attr and "replica" in op.name for op in calls)


class DroppingCell(layers.SimpleRNNCell):
    def __init__(self):
        super().__init__(3)
        self.dropping = layers.Dropout(0.3)

    def call(self, x, states, training=False):
        return super().call(self.dropping(x, training=training), states, training=training)


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_a_cell_that_draws_at_every_step(jit_compile):
    assert_draws_alike(lambda: stack((5, 4), layers.RNN(DroppingCell())), jit_compile, SEQUENCES)


def test_a_loop_that_cannot_be_rebuilt_runs_once():
    halved_slope = tf.custom_gradient(lambda x: (x + 0, lambda dy: dy / 2))
    function = turns(2, lambda x, seed: halved_slope(dropout(x, seed)))
    with our_warnings() as warned:
        assert_draws_alike(lambda: around(Own(function)), strict=False)
    assert len(warned) <= 1


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_a_layers_own_function_draws_as_in_keras(jit_compile):
    with our_warnings():
        assert_draws_alike(
            lambda: around(Own(tf.function(like(random.normal)))), jit_compile, strict=False
        )


class Denoiser(keras.Model):
    def __init__(self, draw):
        super().__init__()
        self.network, self.draw, self.seeds = around(), draw, random.SeedGenerator(1)
        self.built = True

    def call(self, x):
        return self.network(x)

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = ops.mean((self.network(self.draw(x, self.seeds)) - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"last": loss}


@pytest.mark.parametrize("name", ["dropout", "normal"])
def test_your_own_step_draws_as_it_would_under_xla(name):
    assert_draws_alike(lambda: Denoiser(DRAWS[name]), True)


def test_a_models_own_compile_may_turn_xla_off():
    class Uncompiled(Denoiser):
        def compile(self):
            super().compile("sgd", "mse", jit_compile=False)

    build, found = seeded(lambda: Uncompiled(DRAWS["normal"])), []
    for model in build(), parallelize(build, 2):
        model.compile()
        model.fit(X, Y, shuffle=False, verbose=0)
        found.append(model.get_weights())
    assert_close(*found)


def jitter(x, _):
    return x + tf.random.normal(tf.shape(x))


OF_TENSORFLOW = {
    "normal": jitter,
    "dropout": lambda x, _: tf.nn.dropout(x, 0.3),
    "truncated": lambda x, _: x + tf.random.truncated_normal(tf.shape(x)),
    "integers": lambda x, _: x * tf.cast(tf.random.uniform(tf.shape(x), 0, 3, tf.int32), x.dtype),
    "categories": lambda x, _: x * tf.cast(tf.random.categorical(x, 6), x.dtype) / 3,
    "gamma": lambda x, _: x * tf.random.gamma(tf.shape(x), 2.0) / 2,
    "poisson": lambda x, _: x * tf.random.poisson(tf.shape(x)[:1], [1.0] * 6),
    "shuffle": lambda x, _: x + tf.random.shuffle(tf.stop_gradient(x)),
    "loop": turns(2, jitter),
    "function": lambda x, _: tf.function(jitter)(x, None),
}


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
@pytest.mark.parametrize("name", OF_TENSORFLOW)
def test_tf_random_draws_alike_on_any_number_of_devices(name, jit_compile):
    def on(count):
        build = seeded(lambda: around(Own(OF_TENSORFLOW[name])))
        with our_warnings():
            return trained(parallelize(build, count, strict=name != "shuffle"), jit_compile)

    assert_close(on(1), on(3))


@pytest.mark.parametrize("name", ["normal", "loop"])
def test_tf_random_draws_anew_for_each_row_and_call_and_repeats_after_set_seed(name):
    parallel = parallelize(stack((6,), Own(OF_TENSORFLOW[name])))

    def two_calls(seed):
        tf.random.set_seed(seed)
        return np.concatenate([parallel(np.zeros((4, 6))) for _ in range(2)])

    first = two_calls(1)
    assert_close(first, two_calls(1), 0)
    assert np.unique([first, two_calls(2), two_calls(None), two_calls(None)]).size == 4 * 48


def test_tf_randoms_ops_with_one_seed_draw_alike_and_repeat():
    def twice(x, _):
        image, mask = (tf.random.uniform(tf.shape(x), seed=3) for _ in range(2))
        return tf.where(image == mask, image, np.nan)

    def drawn():
        tf.random.set_seed(None)
        return parallelize(stack((6,), Own(twice)))(np.zeros((4, 6)))

    assert_close(drawn(), drawn(), 0)


def test_tf_random_goes_on_under_a_stateless_scope():
    parallel = parallelize(stack((6,), Own(jitter)))
    with keras.StatelessScope():
        first = parallel(np.zeros((4, 6)))
    with keras.StatelessScope():
        assert not np.isin(parallel(np.zeros((4, 6))), first).any()


@pytest.mark.parametrize(
    "build", [lambda: Denoiser(jitter), lambda: around(Own(turns(2, jitter)), *noisy().layers[1:])]
)
def test_verify_compares_every_kind_of_draw(build):
    parallel = parallelize(seeded(build), 3)
    parallel.compile("sgd", "mse", jit_compile="auto" if ON_GPUS else True)
    before = tf_random.state().numpy()
    report = replicate.verify(parallel, X, Y)
    assert report.ok, report
    assert_close(before, tf_random.state().numpy(), 0)


def test_verify_notices_a_slice_that_draws_the_wrong_part(monkeypatch):
    monkeypatch.setattr(draw_parts, "_skipping", lambda draw, *_: draw)
    report = replicate.verify(parallelize(around(layers.Dropout(0.5, name="dropping"))), X)
    assert "First layer that differs: 'dropping'" in str(report)
