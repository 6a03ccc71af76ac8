"""Users' Python is read for side effects, and nothing that it or another thread did is undone."""

import functools
import logging
import random
import threading
import time
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from replicate.tracing.user_code import UserCode
from tests.driver.test_derivatives import ROWS, net
from tests.parts import X, Y
from tests.rig import assert_acts_alike, parallelize
from tests.sharding.test_rows import Own

LOG, TABLE, NUMBERS = [], {"scale": 2.0}, np.zeros(3)
SETTINGS = types.SimpleNamespace(scale=2.0, seen=[])


def builds_its_own(x):
    parts, named = [x], {}
    parts.append(x)
    named["sum"] = x
    named["sum"] += parts[1]
    return named["sum"]


def sets_a_global(x):
    global LAST
    LAST = x


def through_an_alias(x):
    own = NUMBERS
    own += 1


def through_a_helper(x):
    return sets_a_global(x)


def hands_over_a_function(x):
    def note(value):
        LOG.append(value)
        return value

    return tf.numpy_function(note, [x], x.dtype, stateful=False)


def also_calls_it(x):
    def note(value):
        LOG.append(value)

    return note(x), tf.py_function(note, [x], [])


PURE = [
    hands_over_a_function,
    lambda x: tf.py_function(lambda value: print(value, x), [x], []),
    lambda x: tf.py_function(LOG.append, [x], []),
    lambda x: x / np.sqrt(2.0) + keras.random.normal(ops.shape(x), seed=1),
    lambda x: x * TABLE["scale"] * SETTINGS.scale + NUMBERS.sum(),
    lambda x: tf.add(x, ops.add(x, x)),
    builds_its_own,
    functools.partial(builds_its_own),
]
IMPURE = [
    also_calls_it,
    lambda x: tf.py_function(through_a_helper(x), [x], []),
    lambda x: LOG.append(x),
    lambda x: SETTINGS.seen.extend([x]),
    lambda x: TABLE.update(last=x),
    lambda x: np.add(NUMBERS, 1, out=NUMBERS),
    lambda x: np.random.rand(),
    lambda x: random.random(),
    lambda x: time.time(),
    lambda x: print(x),
    lambda x: logging.info("called"),
    lambda x: setattr(SETTINGS, "scale", 3),
    sets_a_global,
    through_an_alias,
    through_a_helper,
]


@pytest.mark.parametrize("function", PURE)
def test_code_that_only_computes(function):
    assert UserCode(None, function).effect is None


@pytest.mark.parametrize("function", IMPURE)
def test_code_with_a_side_effect(function):
    assert UserCode(None, function).effect


NESTING = "case cond custom_gradient foldl function gradients map_fn scan switch_case while_loop"


@pytest.mark.parametrize(
    "function",
    [getattr(tf, name) for name in NESTING.split()]
    + [tf.GradientTape, tf.recompute_grad, tf.vectorized_map, ops.cond, ops.fori_loop, ops.map],
)
def test_code_that_one_trace_may_not_be_enough_for(function):
    assert UserCode(None, lambda x: function(x)).may_need_retracing
    assert not UserCode(None, lambda x: tf.tanh(x)).may_need_retracing


@pytest.mark.parametrize("where", ["constraint", "schedule", "loss"])
def test_auto_repeats_no_side_effect_of_the_update_or_the_loss(where):
    def program(wrap):
        seen = []

        def noted(value):
            seen.append(1)
            return value

        class Schedule(keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return noted(0.1)

        model = wrap(
            net(layers.Dense(6, kernel_constraint=noted if where == "constraint" else None))
        )
        loss = (lambda y, predicted: noted((y - predicted) ** 2)) if where == "loss" else "mse"
        model.compile(
            keras.optimizers.SGD(Schedule() if where == "schedule" else 0.1),
            loss,
            jit_compile=False,
        )
        model.fit(X[:16], Y[:16, :2], 8, shuffle=False, verbose=0)
        return len(seen), model.get_weights()

    assert_acts_alike(program, weights_device="auto")


def test_it_makes_no_difference_where_code_is_installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(
        "seen = []\ndef note(_, x):\n    seen.append(1)\n    return x"
    )
    monkeypatch.syspath_prepend(folder)
    import installed

    def program(wrap):
        model = wrap(net(Own(installed.note)))
        installed.seen.clear()
        return model(ROWS), len(installed.seen)

    assert_acts_alike(program, "The Python code of 'own'")


def test_a_hook_on_a_stock_layer_catches_real_values():
    def program(wrap):
        model, caught = wrap(net()), []
        call = model.layers[0].call
        model.layers[0].call = lambda x: caught.append(call(x)) or caught[-1]
        model(ROWS)
        return [np.asarray(each) for each in caught]

    assert_acts_alike(program, notices=None)


@pytest.mark.parametrize("options", [{}, {"weights_device": "auto"}], ids=str)
def test_what_another_thread_does_meanwhile_stays_done(options):
    shared, drawn, stop = {"scale": 2.0}, [], threading.Event()

    def load():
        while not stop.wait(0.002):
            drawn.append(np.random.rand())
            shared[len(drawn)] = tuple(time.sleep(0) for _ in range(12))

    def own(_, x):
        return x * shared["scale"] / np.sqrt(2.0) + 0 * keras.random.normal(ops.shape(x), seed=1)

    (thread := threading.Thread(target=load)).start()
    try:
        model = parallelize(net(Own(own)), 2, **options)
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(X, Y[:, :2], verbose=0)
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) == len(shared) - 1 > 0


@pytest.mark.parametrize("steps", [1, 2])
def test_auto_traces_code_with_side_effects_as_often_as_keras_does(steps):
    def own(layer, x):
        layer.calls = getattr(layer, "calls", 0) + 1
        return x * layer.calls

    def program(wrap):
        model = wrap(net(Own(own)))
        model.compile("sgd", "mse", jit_compile=False, steps_per_execution=steps)
        history = model.fit(X[:20], Y[:20, :2], 4, shuffle=False, verbose=0).history
        return history, model.layers[1].calls

    assert_acts_alike(program, weights_device="auto")


def test_a_layer_whose_class_is_private():
    class _Halved(layers.Layer):
        def call(self, x):
            return x / 2

    def program(wrap):
        x = keras.Input(X.shape[1:])
        return wrap(keras.Model(x, layers.Dense(2)(_Halved()(x)))).predict(X, verbose=0)

    assert_acts_alike(program)


def test_an_eager_call_keeps_a_reshape_that_grappler_would_drop():
    def own(_, x):
        turned = ops.transpose(
            ops.transpose(ops.reshape(ops.tanh(x), (-1, 2, 3)), (0, 2, 1)) * 1.0, (0, 2, 1)
        )
        return ops.reshape(turned, (-1, 3, 2)) * 2

    x = keras.Input((6,))
    assert_acts_alike(lambda wrap: wrap(keras.Model(x, Own(own)(x)))(X[:, :6]))
