"""Seeded random layers, compared with one device: python -m tests.random_programs 1000

A second number is the seed to start from.
"""

import collections
import itertools
import os
import random
import sys
import time
from typing import NamedTuple
from unittest import mock

if __name__ == "__main__":
    import tests.conftest  # noqa: F401  (it makes the devices)

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

from replicate.util import shortcuts
from tests.rig import assert_close, our_warnings, parallelize, reference, seeded

STEPS, WIDTH = 4, 6


def length(x, axis):
    return tf.shape(x)[axis]


def number(count):
    return tf.cast(count, tf.float32)


def along(x, axis, part):
    return x[(*[slice(None)] * axis, part)]


def loop(x, y, axis, body):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, body(h)), (0, x))[1]


def scan(x, y, axis):
    order = [axis, *(a for a in range(len(x.shape)) if a != axis)]
    done = tf.scan(lambda h, step: tf.tanh(h + step), tf.transpose(x, order))
    return tf.transpose(done, np.argsort(order))


def attend(x, y, axis):
    letters = "abcd"[: len(x.shape)]
    other = letters.replace(letters[axis], "z")
    scores = tf.nn.softmax(tf.einsum(f"{letters},{other}->{letters[axis]}z", x, y) / 20)
    return tf.einsum(f"{letters[axis]}z,{other}->{letters}", scores, y)


def twice_over(x, y, axis):
    first, second = tf.split(tf.tanh(tf.concat([x, y], axis)), 2, axis)
    return first * second


def halves(x, y, axis):
    both = tf.sin(tf.concat([x, y], axis))
    return along(both, axis, slice(length(x, axis), None)) - along(
        both, axis, slice(length(x, axis))
    )


def positions(x, y, axis):
    shape = [-1 if a == axis else 1 for a in range(len(x.shape))]
    return x + tf.reshape(number(tf.range(length(x, axis))), shape) / 10


def masked_mean(x, y, axis):
    kept = tf.boolean_mask(x, y > 0)
    return x - tf.reduce_sum(kept) / (number(tf.size(kept)) + 1)


def with_gradient(function):
    return lambda x, y, axis: tf.custom_gradient(
        lambda x: (x + 0, lambda dy: function(dy, x, axis))
    )(x)


def by(reduce):
    return lambda x, y, axis: x - reduce(y, axis, keepdims=True) / 2


# Each takes two tensors of one shape and an axis, which may be the batch's, and keeps the shape.
OPS = [
    lambda x, y, axis: tf.tanh(x) * y,
    lambda x, y, axis: tf.where(x > y, x, y / 2),
    lambda x, y, axis: tf.nn.silu(x) + y,
    *map(by, (tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_logsumexp)),
    by(lambda y, axis, keepdims: tf.reduce_prod(tf.cos(y), axis, keepdims)),
    by(
        lambda y, axis, keepdims: tf.reduce_max(tf.nn.relu(y) - tf.stop_gradient(y), axis, keepdims)
    ),
    by(lambda y, axis, keepdims: number(tf.reduce_any(y > 0.9, axis, keepdims))),
    by(lambda y, axis, keepdims: tf.math.reduce_variance(y, axis, keepdims)),
    by(lambda y, axis, keepdims: tf.expand_dims(number(tf.argmax(y, axis)), axis) / 9),
    lambda x, y, axis: x - tf.reduce_mean(y),
    lambda x, y, axis: x + tf.nn.softmax(y, axis),
    lambda x, y, axis: tf.cumsum(x, axis) / 3,
    lambda x, y, axis: x + tf.reverse(y, [axis]),
    lambda x, y, axis: x * tf.roll(y, 1, axis),
    lambda x, y, axis: x + tf.sort(y, axis),
    lambda x, y, axis: x + along(y, axis, slice(1)),
    lambda x, y, axis: tf.concat([along(x, axis, slice(1, None)), along(y, axis, slice(1))], axis),
    lambda x, y, axis: tf.gather(x, tf.range(length(x, axis)) // 2, axis=axis),
    lambda x, y, axis: x / number(length(y, axis)),
    lambda x, y, axis: x / number(tf.minimum(length(y, axis), 5)),
    lambda x, y, axis: x + tf.fill(tf.shape(y), 20 / number(tf.size(y))),
    lambda x, y, axis: tf.reshape(tf.transpose(x), tf.shape(y)),
    lambda x, y, axis: tf.reduce_mean(tf.stack([x, y, x * y], axis), axis),
    lambda x, y, axis: x + tf.broadcast_to(tf.reduce_mean(y, axis, True), tf.shape(x)),
    lambda x, y, axis: tf.cond(tf.reduce_mean(y) > 0, lambda: x * y, lambda: x - y),
    lambda x, y, axis: tf.cond(length(x, axis) > 4, lambda: tf.sin(x), lambda: x + y),
    lambda x, y, axis: loop(x, y, axis, lambda h: tf.tanh(h + y)),
    lambda x, y, axis: loop(x, y, axis, lambda h: h - tf.reduce_mean(h * y, axis, True)),
    lambda x, y, axis: tf.function(lambda t: tf.nn.l2_normalize(t + 3, axis))(x),
    with_gradient(lambda dy, x, axis: dy * tf.cos(x)),
    with_gradient(lambda dy, x, axis: dy - tf.reduce_mean(dy, axis, True)),
    *(scan, attend, twice_over, halves, positions, masked_mean),
]


def first_half(x, y, axis):
    both = tf.sin(tf.concat([x, y], axis))
    first, second = (
        along(both, axis, s) for s in (slice(x.shape[axis]), slice(x.shape[axis], None))
    )
    return x + tf.reduce_mean((first - second) ** 2)


def with_constant_gradient(x, y, axis):
    attach = tf.custom_gradient(lambda x, extra: (x + 0, lambda dy: (dy, tf.ones_like(extra))))
    return attach(x, tf.reduce_mean(y**2, axis))


def with_two_results(x, y, axis):
    swap = tf.custom_gradient(lambda x, y: ((x * y, x + y), lambda da, db: (db * y, da + db)))
    return tf.subtract(*swap(x, y))


# These read a static length in Python, which is None where the trace leaves it open.
STATIC_OPS = [
    first_half,
    lambda x, y, axis: x * tf.roll(y, (x.shape[axis] or 0) // 2, axis),
    lambda x, y, axis: x - tf.reduce_mean(y, (x.shape[axis] or 0) % len(x.shape), True),
    lambda x, y, axis: x + y if (x.shape[axis] or 0) % 2 else x * y,
    lambda x, y, axis: x + along(y, axis, slice(x.shape[axis] or 1))[..., -1:] / (y.shape[0] or 3),
    lambda x, y, axis: tf.nn.leaky_relu(x, 1 / (x.shape[axis] or 2)),
    with_gradient(lambda dy, x, axis: dy / (dy.shape[axis] or 1)),
]
CUSTOM_GRADIENTS = [
    with_constant_gradient,
    with_two_results,
    with_gradient(lambda dy, x, axis: dy / tf.sqrt(tf.reduce_sum(dy**2, axis, True) + 1e-2)),
    with_gradient(lambda dy, x, axis: dy + x / 10),
    with_gradient(lambda dy, x, axis: tf.clip_by_value(dy, 0.01, 0.05)),
    with_gradient(lambda dy, x, axis: tf.ones_like(dy) / 10),
]
# Shapes in which to apply an op. `rows` and `steps` are tensors.
VIEWS = [
    lambda rows, steps: (rows, steps, WIDTH),
    lambda rows, steps: (rows, steps, WIDTH),
    lambda rows, steps: (-1, WIDTH),
    lambda rows, steps: (rows, -1),
    lambda rows, steps: (rows * steps, 2, 3),
    lambda rows, steps: (-1, steps, 3, 2),
    lambda rows, steps: (2, -1, 3),
    lambda rows, steps: (steps, rows, WIDTH),
    lambda rows, steps: (-1,),
]
PENALTIES = [
    lambda x: tf.reduce_mean(x**2),
    lambda x: tf.reduce_sum(x**2) / 100,
    lambda x: tf.reduce_sum(tf.reduce_mean(x, 0) ** 2),
    lambda x: tf.reduce_max(x),
    lambda x: tf.reduce_mean(x[0] * x[-1]),
]
UPDATES = [
    lambda old, x: 0.5 * old + tf.reduce_mean(x, (0, 1)),
    lambda old, x: 0.5 * old + tf.reduce_sum(x, (0, 1)) / 50,
    lambda old, x: tf.maximum(old, tf.reduce_max(x, (0, 1))),
    lambda old, x: x[-1, 0],
    lambda old, x: old + number(length(x, 0)) / 50,
]


def reads_then_assigns(layer, x):
    y = tf.function(lambda x: x + layer.state, autograph=False)(x)
    layer.state.assign(layer.state + tf.reduce_mean(x, (0, 1)))
    return y * tf.cos(layer.state)


def assigns_twice(layer, x):
    layer.state.assign_add(tf.ones(WIDTH) / 4)
    x = x * tf.cos(layer.state)
    layer.state.assign_sub(tf.reduce_mean(x, (0, 1)))
    return x


def assigns_on_a_condition(layer, x):
    def assign():
        layer.state.assign(layer.state + 0.3)
        return tf.constant(0.0)

    return x + layer.state + tf.cond(tf.reduce_mean(x) > 0, assign, lambda: tf.constant(0.1))


def counts(layer, x):
    layer.calls += 1
    return x * (1 + layer.calls / 5)


def logs(layer, x):
    layer.log.append(len(layer.log))
    return x + sum(layer.log) / 5


def leaves_a_tensor(layer, x):
    layer.left = tf.reduce_mean(tf.sin(x), 1)
    return x


def drawing(draw, *arguments):
    return lambda layer, x: x + number(draw(tf.shape(x), *arguments, seed=layer.seeds)) / 4


def drops(layer, x):
    return keras.random.dropout(x, 0.3, seed=layer.seeds)


def normalizes(layer, x):
    return layer.norm(x, training=True) / 2


def draws_categories(layer, x):
    return x * number(keras.random.categorical(x[:, 0], 1, seed=layer.seeds))[:, None] / 3


def draws_by_step(layer, x):
    return x + tf.transpose(drawing(keras.random.normal)(layer, tf.transpose(x))) / 4


def drops_on_a_condition(layer, x):
    return tf.cond(layer.seeds.state[1] % 2 == 0, lambda: drops(layer, x), lambda: x / 2)


# Each is a function of the layer and a tensor. One device's result depends on the whole batch.
BATCH_WIDE = [
    *[normalizes] * 5,
    *(drops, draws_categories, draws_by_step, drops_on_a_condition),
    *map(drawing, (keras.random.normal, keras.random.truncated_normal, keras.random.uniform)),
    drawing(keras.random.randint, 0, 3),
    drawing(keras.random.gamma, 2.0),
    drawing(keras.random.beta, 2.0, 3.0),
    drawing(keras.random.binomial, 3.0, 0.5),
    lambda layer, x: x * keras.random.shuffle(x, seed=layer.seeds),
    lambda layer, x: loop(x, x, 0, lambda h: tf.tanh(drops(layer, h))),
]
EFFECTS = [reads_then_assigns, assigns_twice, assigns_on_a_condition, counts, logs, leaves_a_tensor]


class Move(NamedTuple):
    """One op of a layer. It is drawn beforehand, so that a call has only the effects it names."""

    other: int
    turn: tuple
    view: object
    order: tuple
    op: object
    axis: int
    is_static: bool
    penalty: object
    update: object
    effect: object
    multiplies: bool
    batch_wide: object = None

    @classmethod
    def drawn(cls, choose, made):
        other, turn = choose.randrange(made), choose.choice([(0, 1, 2), (0, 1, 2), (1, 0, 2)])
        rank = len((view := choose.choice(VIEWS))(1, 1))
        order = tuple(choose.sample(range(rank), rank))
        op = choose.choice(choose.choice([OPS, OPS, OPS, OPS, STATIC_OPS, CUSTOM_GRADIENTS]))
        axis = choose.choice([0, 0, 1]) if op in STATIC_OPS else choose.randrange(rank)
        extra = choose.randrange(6)
        penalty = choose.choice(PENALTIES) if extra == 0 else None
        update = choose.choice(UPDATES) if extra == 1 else None
        effect = choose.choice(EFFECTS) if choose.random() < 0.2 else None
        return cls(
            other, turn, view, order, op, axis, op in STATIC_OPS, penalty, update, effect, extra < 4
        )

    def in_a_view(self, x, y):
        if self.is_static:  # A view would hide the static lengths.
            return tf.ensure_shape(self.op(x, y, self.axis), x.shape)
        turn, order, view = list(self.turn), list(self.order), self.view(length(x, 0), length(x, 1))
        a, b = (tf.transpose(tf.reshape(tf.transpose(t, turn), view), order) for t in (x, y))
        result = tf.transpose(self.op(a, b, self.axis), np.argsort(order))
        back = tf.transpose(tf.reshape(result, tf.shape(tf.transpose(x, turn))), turn)
        return tf.ensure_shape(back, x.shape)


class RandomLayer(keras.Layer):
    def __init__(self, seed, **kwargs):
        super().__init__(**kwargs)
        choose, self.calls, self.log, self.left = random.Random(seed), 0, [], 0.0
        moves = [Move.drawn(choose, n + 1) for n in range(choose.randint(2, 4))]
        extras = (choose.choice([*BATCH_WIDE, *[None] * 2 * len(BATCH_WIDE)]) for _ in moves)
        vars(self)["moves"] = tuple(
            move._replace(batch_wide=extra) for move, extra in zip(moves, extras, strict=True)
        )
        self.seeds = keras.random.SeedGenerator(seed)
        self.norm = keras.layers.BatchNormalization(epsilon=0.1)

    def build(self, shape):
        self.kernel = self.add_weight((WIDTH, WIDTH), keras.initializers.GlorotUniform(0))
        self.state = self.add_weight((WIDTH,), "zeros", trainable=False)
        self.norm.build(shape)
        self.norm.trainable = any(move.batch_wide is normalizes for move in self.moves)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        made = [x]
        for move in self.moves:
            x = Move.in_a_view(move, x, made[move.other])
            if move.batch_wide:
                x = tf.ensure_shape(move.batch_wide(self, x), x.shape)
            if move.penalty:
                self.add_loss(move.penalty(x))
            if move.update:
                self.state.assign(move.update(self.state.value, x))
            if move.effect:
                x = move.effect(self, x)
            made.append(x := tf.tanh(x @ self.kernel + self.state) if move.multiplies else x)
        return x


class Unbuilt(keras.Model):
    """Its weights are made in its first step."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def call(self, x):
        for layer in self.body:
            x = layer(x)
        return x


def sources_of(model):
    return [weight.value for weight in model.trainable_weights]


def step(model, layer, x, y, rows=None):
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    specs = [tuple(tf.TensorSpec([rows, model.input_shape[1], n]) for n in (3, 2))]
    train = tf.function(lambda data: model.train_step(data), specs, autograph=False)
    return [train((x, y)) for _ in range(2)]


def step_of_known_size(model, layer, x, y):
    return step(model, layer, x, y, len(x))


def tape(model, layer, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        hidden, outputs = model(x)
        loss = tf.reduce_mean((outputs - y) ** 2) + sum(model.losses) + tf.reduce_sum(layer.left)
    return outputs, tape.gradient(loss, [x, hidden, *sources_of(model)], None, "zero")


def of_a_penalty(derive):
    def way(model, layer, x, y):
        with tf.GradientTape() as outer:
            loss = tf.reduce_mean(tf.sin(derive(lambda x: model(x)[1], x)))
        return loss, outer.gradient(loss, sources_of(model), None, "zero")

    return way


def gradient(call, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = call(x)
    return tape.gradient(outputs, x, None, "zero")


def jacobian(call, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = call(x)[:, 0, 0]
    return tape.jacobian(outputs, x, "zero")


def forward_mode(model, layer, x, y):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as forward:
        outputs = model(x)
    return forward.jvp(outputs, "zero")


OPTIMIZERS = [
    lambda: optimizers.SGD(0.05),
    lambda: optimizers.SGD(0.05, momentum=0.9, global_clipnorm=0.5),
    lambda: optimizers.Adam(0.02, epsilon=1e-2),
    lambda: optimizers.AdamW(0.02, epsilon=1e-2, use_ema=True),
    lambda: optimizers.Nadam(0.02, epsilon=1e-2),
    lambda: optimizers.RMSprop(0.02, epsilon=1e-2, gradient_accumulation_steps=2),
    lambda: optimizers.Adagrad(0.05),
]


class Loader(keras.utils.PyDataset):
    """It draws from NumPy's generator in threads, while the step is traced."""

    def __init__(self, x, y):
        super().__init__(workers=2)
        self.x, self.y, self.drawn = x, y, []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.02 * index)
        self.drawn.append(np.random.rand())
        return self.x + index / 4, self.y


def checked_mse(y, predicted):
    return tf.debugging.check_numerics(tf.reduce_mean(tf.square(y - predicted), -1), "the loss")


class Fit(NamedTuple):
    """A way to run `fit`."""

    is_built: bool
    steps_per_execution: int
    scales_loss: bool
    optimizer: object
    has_loader: bool
    fails: bool
    jit_compile: object

    @classmethod
    def drawn(cls, choose):
        def one_in(count):
            return not choose.randrange(count)

        steps, optimizer = choose.choice([1, 1, 2]), choose.choice(OPTIMIZERS)
        return cls(
            one_in(2), steps, one_in(3), optimizer, one_in(3), one_in(3), one_in(5) and "auto"
        )

    def __call__(self, model, layer, x, y):
        optimizer = self.optimizer()
        if self.scales_loss:
            optimizer = optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0)
        settings = {
            "steps_per_execution": self.steps_per_execution,
            "jit_compile": self.jit_compile,
        }
        model.compile(optimizer, checked_mse if self.fails else "mse", **settings)
        loader = Loader(x.numpy(), y.numpy())
        batches = (
            np.concatenate(part) for part in zip(*map(loader.__getitem__, range(4)), strict=True)
        )
        data = [loader] if self.has_loader else [*batches, len(x)]
        logs = model.fit(*data, shuffle=False, verbose=0).history
        assert len(set(loader.drawn)) == len(loader.drawn)
        results = logs, model.get_weights(), layer.calls
        if self.fails:
            self.assert_refuses(model, x, y * np.nan)
        return results

    def assert_refuses(self, model, x, y):
        state = [*model.trainable_weights, *(v for v in model.optimizer.variables if len(v.shape))]
        before = [variable.numpy() for variable in state]
        with pytest.raises(tf.errors.InvalidArgumentError, match="the loss"):
            model.train_on_batch(x, y)
        assert_close(before, state, 0)


STEP_WAYS = [step, step_of_known_size, step_of_known_size]
WAYS = [*STEP_WAYS, tape, tape, of_a_penalty(gradient), of_a_penalty(jacobian), forward_mode]
PLACEMENTS = [
    (3, {}),
    (3, {"weights_device": "spread"}),
    (2, {"micro_batches": 2}),
    (2, {"recompute": True}),
    (2, {"stages": ["first"], "micro_batches": 2}),
]


SWITCHES = ["all", *(shortcut.value for shortcut in shortcuts.Shortcut)]


class NotAProgram(Exception):
    """Keras itself cannot run it, or gets no finite result."""


def check(seed):
    """Returns the notices that the program gave."""
    choose = random.Random(seed)
    rows, steps = choose.choice([1, 2, 5, 7, 8]), choose.choice([STEPS, None])
    (count, options), way = choose.choice(PLACEMENTS), choose.choice(WAYS)
    if is_fit := choose.random() < 0.5:
        way = Fit.drawn(choose)
        count, options = choose.choice([(count, options)] * 3 + [(2, {"weights_device": "auto"})])
    switch = choose.choice([*SWITCHES, *[""] * len(SWITCHES)])
    numbers = np.random.default_rng(seed)
    x, y = (tf.constant(numbers.normal(size=(rows, STEPS, n)), tf.float32) for n in (3, 2))

    def build():
        first = keras.layers.Dense(WIDTH, name="first")
        own, last = RandomLayer(seed, name="random"), keras.layers.Dense(2, "tanh")
        # Keras's XLA refuses many of these programs, and it would draw other numbers.
        first.supports_jit = all(move.batch_wide in (None, normalizes) for move in own.moves)
        if is_fit and not way.is_built:
            return Unbuilt([first, own, last])
        hidden = own(first(inputs := keras.Input((steps, 3))))
        return keras.Model(
            inputs, last(hidden) if is_fit or way in STEP_WAYS else [hidden, last(hidden)]
        )

    def results(model):
        layer = model.get_layer("random")
        found = way(model, layer, x, y)
        return found if is_fit else (found, model.get_weights(), layer.calls, len(layer.log))

    try:
        want = results(reference(build))
        assert_close(want, want)
    except Exception as error:
        raise NotAProgram from error
    with our_warnings() as notices, mock.patch.dict(os.environ, {shortcuts.VARIABLE: switch}):
        got = results(parallelize(seeded(build), count, sync_batch_norm=True, **options))
    assert_close(want, got, 2e-4)
    return notices


def main(start, count):
    outcomes = collections.Counter(dict.fromkeys(["same", "same with a notice", "different"], 0))
    for seed in itertools.count(start):
        if outcomes.total() == count:
            break
        try:
            outcomes["same with a notice" if check(seed) else "same"] += 1
        except NotAProgram as error:
            print(f"Seed {seed} is left out: {type(error.__cause__).__name__} in Keras", flush=True)
        except Exception as error:
            outcomes["different" if isinstance(error, AssertionError) else "raised an error"] += 1
            print(f"Seed {seed}: {type(error).__name__} {str(error)[:300]}", flush=True)
    print(", ".join(f"{outcome}: {times}" for outcome, times in outcomes.items()))
    return outcomes["different"] + outcomes["raised an error"] > 0


if __name__ == "__main__":
    sys.exit(main(count=int(sys.argv[1]), start=int(sys.argv[2]) if sys.argv[2:] else 0))
