"""Whatever a tape or an accumulator can do through a plain model, it can through a parallel one."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.parts import X, Y
from tests.rig import DEVICES, assert_acts_alike, parallelize, slow
from tests.sharding.test_rows import Own

ROWS = tf.constant(X[:7])
UNDER_PFOR = "The gradient of 'net' is taken under `pfor`"
ONCE = "'net' runs once, on " + DEVICES[0] + ", because layer 'own' "
PLACEMENTS = pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"weights_device": "spread"}),
        slow({"recompute": True}),
        slow({"stages": 2, "micro_batches": 2}),
    ],
    ids=str,
)
MODES = pytest.mark.parametrize(
    "run", [lambda f: f(), lambda f: tf.function(f)()], ids=["eager", "graph"]
)


def net(*middle):
    body = layers.Dense(6, "tanh"), *middle, layers.Dense(5, "silu"), layers.Dense(2, "tanh")
    return keras.Sequential([keras.Input(X.shape[1:]), *body], name="net")


def with_every_output(model):
    return keras.Model(model.inputs[0], [layer.output for layer in model.layers], name="net")


def penalty_on_jacobian(model, **how):
    with tf.GradientTape() as outer:
        with tf.GradientTape(persistent=True) as inner:
            inner.watch(ROWS)
            y = model(ROWS)
        loss = tf.reduce_sum(y**2) + tf.reduce_sum(inner.batch_jacobian(y, ROWS, **how) ** 2)
    return loss, outer.gradient(loss, model.trainable_weights)


@PLACEMENTS
@MODES
def test_the_gradient_of_a_jacobian(run, options):
    def program(wrap):
        model = wrap(net())
        return run(lambda: penalty_on_jacobian(model))

    assert_acts_alike(program, UNDER_PFOR, **options)


def test_a_jacobian_without_pfor_stays_spread():
    assert_acts_alike(lambda wrap: penalty_on_jacobian(wrap(net()), experimental_use_pfor=False))


def in_a_function(model):
    function = tf.function(lambda x: model(x))
    function.trainable_weights = model.trainable_weights
    return function


@pytest.mark.slow
def test_the_jacobian_of_a_model_inside_a_function():
    def program(wrap):
        function = in_a_function(wrap(net()))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(ROWS)
            y = function(ROWS)
        return tape.jacobian(y, ROWS), penalty_on_jacobian(function, experimental_use_pfor=False)

    assert_acts_alike(program)


@pytest.mark.slow
def test_a_second_order_that_pfor_would_lose_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="Take the Jacobian inside"):
        penalty_on_jacobian(in_a_function(parallelize(net())))


@pytest.mark.slow
def test_the_gradient_of_a_jacobian_through_a_loop_and_then_a_custom_gradient():
    """`pfor` makes anew whatever follows a loop."""
    tenth = tf.custom_gradient(lambda x: (x + 0, lambda dy: dy / 10))

    def scanned(x):
        return tenth(tf.transpose(tf.scan(lambda h, step: tf.tanh(h + step), tf.transpose(x))))

    notice = ONCE + "has a custom gradient after a loop"
    middle = functools.partial(layers.Lambda, scanned, output_shape=(6,), name="own")
    assert_acts_alike(lambda wrap: penalty_on_jacobian(wrap(net(middle()))), notice)


@pytest.mark.slow
def test_the_gradient_of_a_hessian_through_a_custom_gradient():
    halved = tf.custom_gradient(lambda x: (tf.sin(x), lambda dy: dy * tf.cos(x) / 2))

    def program(wrap):
        model = wrap(net(Own(lambda _, x: halved(x))))
        with tf.GradientTape() as third:
            with tf.GradientTape() as second:
                second.watch(ROWS)
                with tf.GradientTape() as first:
                    first.watch(ROWS)
                    y = model(ROWS)
                slopes = first.batch_jacobian(y, ROWS)
            loss = tf.reduce_sum(second.batch_jacobian(slopes, ROWS) ** 2)
        return loss, third.gradient(loss, [w.value for w in model.trainable_weights], None, "zero")

    assert_acts_alike(program, UNDER_PFOR)


@pytest.mark.slow
@pytest.mark.parametrize("around", ["conditional", "function"])
def test_a_second_order_through_a_conditional_or_a_function_of_any_batch(around):
    def program(wrap):
        model = wrap(net())
        function = tf.function(lambda x: model(x), [tf.TensorSpec([None, X.shape[1]])])

        def conditional(x):
            return tf.cond(x[0, 0] > -99, lambda: model(x), lambda: x[:, :2])

        @tf.function
        def gradients(x):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = (function if around == "function" else conditional)(x)
                penalty = inner.gradient(y, x) ** 2
            return outer.gradient(penalty, model.weights[0].value)

        return gradients(ROWS)

    assert_acts_alike(program)


def test_a_call_under_pfor_says_so():
    def program(wrap):
        model = wrap(net())
        with tf.GradientTape() as tape:
            y = tf.vectorized_map(lambda row: model(row[None]), ROWS)
        return y, tape.gradient(y, model.trainable_weights)

    assert_acts_alike(program, "'net' is called under `pfor`")


@PLACEMENTS
@MODES
def test_one_output_by_the_others_and_by_the_weights(run, options):
    def program(wrap):
        model = wrap(with_every_output(net()))

        def gradients():
            with tf.GradientTape(persistent=True) as tape:
                first, second, score = model(ROWS)
                loss = tf.reduce_sum(score**2) + tf.reduce_sum(tf.sin(second))
            together = tape.gradient(loss, [first, second, model.trainable_weights])
            return tape.gradient(score, first), together, tape.gradient(loss, model.weights)

        return run(gradients)

    assert_acts_alike(program, **options)


@pytest.mark.parametrize("keeps_it", [False, True])
def test_a_gradient_by_the_output_of_a_layer_of_fixed_size_counts_its_penalty(keeps_it):
    class Rolled(keras.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            y = tf.sin(x) * tf.roll(x, (x.shape[0] or 0) // 2, 0)
            self.add_loss(tf.reduce_sum(y**2))
            self.kept = y if keeps_it else tf.cos(y)
            return y

    def program(wrap):
        inputs = keras.Input(ROWS.shape[1:])
        rolled = Rolled(name="rolled")
        hidden = rolled(layers.Dense(4)(inputs))
        model = wrap(keras.Model(inputs, [hidden, layers.Dense(2)(hidden)]))

        @tf.function
        def gradients():
            with tf.GradientTape() as tape:
                hidden, score = model(ROWS)
                loss = tf.reduce_sum(score**2) + sum(model.losses) + tf.reduce_sum(rolled.kept**3)
            return tape.gradient(loss, [hidden, model.trainable_weights])

        return gradients()

    assert_acts_alike(program, "Layer 'rolled' needs the whole batch")


def test_one_output_by_another_in_a_graph():
    def program(wrap):
        model = wrap(with_every_output(net()))

        @tf.function
        def gradients():
            first, second, score = model(ROWS)
            return tf.gradients(score, first), tf.gradients(second, model.weights[0].value)

        return gradients()

    assert_acts_alike(program)


def test_a_mean_and_a_sigmoid_as_outputs_that_others_read():
    class Centred(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = net()

        def call(self, x):
            gate = tf.sigmoid(self.net(x))
            mean = tf.reduce_mean(gate, 0)
            return gate, mean, (gate - mean) ** 3

    def program(wrap):
        model = wrap(Centred())
        with tf.GradientTape() as tape:
            gate, mean, result = model(ROWS)
        return tape.gradient(result, [gate, mean, model.trainable_weights])

    assert_acts_alike(program)


def test_a_gradient_by_an_output_can_be_differentiated():
    def program(wrap):
        model = wrap(with_every_output(net()))
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                hidden, _, score = model(ROWS)
            penalty = tf.reduce_sum(inner.gradient(score, hidden) ** 2)
        return outer.gradient(penalty, [hidden, model.trainable_weights])

    assert_acts_alike(program)


def test_a_frozen_weight_has_a_gradient_when_it_is_asked_for():
    def program(wrap):
        model = wrap(net())
        model.layers[0].trainable = False
        kernel = model.layers[0].kernel
        with tf.GradientTape() as tape:
            tape.watch(kernel.value)
            y = model(ROWS)
        return tape.gradient(y, kernel)

    assert_acts_alike(program)


@PLACEMENTS
@MODES
def test_forward_mode_by_the_inputs_and_the_weights(run, options):
    def program(wrap):
        model = wrap(net())
        primals = [ROWS, model.weights[0].value]

        def tangent():
            with tf.autodiff.ForwardAccumulator(primals, list(map(tf.cos, primals))) as forward:
                y = model(ROWS)
            return forward.jvp(y)

        return run(tangent)

    assert_acts_alike(program, **options)


@MODES
def test_forward_mode_ignores_a_custom_gradient_as_tensorflow_does(run):
    halved = tf.custom_gradient(lambda x: (tf.sin(x), lambda dy: dy / 2))

    def program(wrap):
        model = wrap(net(Own(lambda _, x: halved(x))))

        def tangent():
            with tf.autodiff.ForwardAccumulator(ROWS, tf.cos(ROWS)) as forward:
                y = model(ROWS)
            return forward.jvp(y)

        return run(tangent)

    assert_acts_alike(program, ONCE + "has a custom gradient, which forward mode ignores")


def reverse_over_forward(model):
    with tf.GradientTape() as tape:
        with tf.autodiff.ForwardAccumulator(ROWS, tf.ones_like(ROWS)) as forward:
            y = model(ROWS)
        loss = tf.reduce_sum(forward.jvp(y) ** 2)
    return tape.gradient(loss, [w.value for w in model.trainable_weights], None, "zero")


def forward_over_reverse(model):
    weights = [weight.value for weight in model.trainable_weights]
    with tf.autodiff.ForwardAccumulator(weights, list(map(tf.cos, weights))) as forward:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(ROWS) ** 2)
        gradients = tape.gradient(loss, weights)
    return forward.jvp(gradients)


def forward_over_forward(model):
    with tf.autodiff.ForwardAccumulator(ROWS, tf.ones_like(ROWS)) as outer:
        with tf.autodiff.ForwardAccumulator(ROWS, tf.cos(ROWS)) as inner:
            y = model(ROWS)
        tangent = inner.jvp(y)
    return outer.jvp(tangent)


@pytest.mark.parametrize(
    "derive", [reverse_over_forward, slow(forward_over_reverse), slow(forward_over_forward)]
)
@MODES
def test_mixed_modes(run, derive):
    def program(wrap):
        model = wrap(net())
        return run(lambda: derive(model))

    assert_acts_alike(program)


@pytest.mark.slow
def test_mixed_modes_around_a_function():
    assert_acts_alike(lambda wrap: reverse_over_forward(in_a_function(wrap(net()))))


def trained(model, rows):
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    model.fit(X[:rows], Y[:rows, :2], batch_size=8, shuffle=False, verbose=0)
    return model.get_weights()


def test_a_custom_gradient_that_is_a_constant_counts_once():
    attach = tf.custom_gradient(lambda x, extra: (x + 0, lambda dy: (dy, tf.ones_like(extra))))
    own = lambda _, x: attach(x, ops.mean(x**2))  # noqa: E731
    assert_acts_alike(lambda wrap: trained(wrap(net(Own(own))), 16), "Layer 'own' needs the whole")


@PLACEMENTS
@pytest.mark.parametrize(
    "gradient",
    [lambda dy, x: dy / tf.norm(dy, axis=-1, keepdims=True), slow(lambda dy, x: dy + x / 10)],
)
def test_a_borrowed_row_reaches_no_weight(gradient, options):
    own = tf.custom_gradient(lambda x: (x + 0, lambda dy: gradient(dy, x)))
    assert_acts_alike(lambda wrap: trained(wrap(net(Own(lambda _, x: own(x)))), 10), **options)


def test_a_custom_gradient_that_assigns_a_variable_does_so():
    def own(layer, x):
        def backward(dy):
            layer.state.assign_add(tf.fill((4, 6), tf.reduce_sum(dy)))
            return dy

        return tf.custom_gradient(lambda x: (x + 0, backward))(x)

    notice = ONCE + "has a custom gradient with side effects"
    assert_acts_alike(lambda wrap: trained(wrap(net(Own(own))), 16), notice)


def test_python_in_a_custom_gradient_runs_once_for_each_gradient():
    def program(wrap):
        calls = []
        counting = tf.custom_gradient(lambda x: (x + 0, lambda dy: calls.append(1) or dy))
        model = wrap(net(Own(lambda _, x: counting(x))))
        with tf.GradientTape(persistent=True) as tape:
            y = model(ROWS)
        return [(tape.gradient(y, model.weights[0]), len(calls)) for _ in range(2)]

    assert_acts_alike(program, "The Python code of 'own' changes `calls`")


def test_a_gradient_that_the_graph_overrides():
    def own(_, x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Sin": "Identity"}):
            return tf.sin(x)

    notice = ONCE + "overrides the gradient of its Sin op"
    assert_acts_alike(lambda wrap: trained(wrap(net(Own(own))), 16), notice)


def test_a_jacobian_of_a_call_that_assigns_in_place_reads_the_old_value():
    def program(wrap):
        scale = tf.Variable(1.0, trainable=False)

        def own(_, x):
            y = tf.sin(x * scale)
            scale.assign_add(1.0)
            return y

        model = wrap(net(Own(own)))
        with tf.GradientTape() as tape:
            tape.watch(ROWS)
            y = model(ROWS)
        first = tape.batch_jacobian(y, ROWS)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(ROWS)
                y = model(ROWS)
            penalty = inner.batch_jacobian(y, ROWS) ** 2
        return first, outer.gradient(penalty, model.weights[0]), scale.numpy()

    assert_acts_alike(program, UNDER_PFOR)


def test_pfor_refuses_python_that_it_would_repeat():
    def own(_, x):
        return tf.ensure_shape(tf.py_function(tf.sin, [x], x.dtype), x.shape) * x

    model = parallelize(net(Own(own)))
    with (
        pytest.warns(UserWarning),
        pytest.raises(ValueError, match="experimental_use_pfor") as raised,
    ):
        penalty_on_jacobian(model)
    assert "because of its EagerPyFunc op" in str(raised.value.__context__)
    assert np.isfinite(model(ROWS)).all()
