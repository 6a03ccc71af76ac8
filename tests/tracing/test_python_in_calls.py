"""Python in a layer, a loss or a metric does what it does in Keras, and as often."""

import collections
import dataclasses
import itertools
import logging
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from replicate.lowering import program
from replicate.tracing import variables
from tests.driver.test_derivatives import MODES, ROWS, net
from tests.parts import X, Y
from tests.rig import assert_acts_alike, assert_close, our_warnings, parallelize, slow
from tests.sharding.test_rows import Own

AS_WRITTEN = "The Python code of"


def if_eager(run):
    return [AS_WRITTEN] * bool(run(tf.executing_eagerly))


def trained(model, loss="mse", **settings):
    model.compile(keras.optimizers.SGD(0.1), loss, **{"jit_compile": False} | settings)
    history = model.fit(X[:16], Y[:16, :2], batch_size=8, shuffle=False, verbose=0).history
    return history, model.get_weights()


# The batch's size


def doubled(x):
    return tf.concat([x, 2 * x], 0)


def in_a_gradient(x):
    return tf.custom_gradient(lambda x: (x + 0, lambda dy: dy / (dy.shape[0] or 1)))(x)


def in_a_loop(x):
    body = lambda i, h: (i + 1, doubled(h)[: x.shape[0]][-tf.shape(x)[0] :])  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, body, (0, x), (tf.TensorShape([]), x.shape))[1]


READS_THE_SIZE = {
    "index": lambda x: x + ops.mean((doubled(x)[: x.shape[0]] - doubled(x)[x.shape[0] :]) ** 2),
    "axis": lambda x: x - ops.mean(x, 0 if x.shape[0] == 8 else 1, keepdims=True),
    "shift": lambda x: x * tf.roll(x, (x.shape[0] or 0) // 2, 0),
    "choice": lambda x: [ops.sin(x), ops.cos(x)][x.shape[0] is None],
    "attribute": lambda x: tf.nn.leaky_relu(x, 1 / (x.shape[0] or 2)),
    "gradient": in_a_gradient,
    "loop": in_a_loop,
}


@pytest.mark.parametrize("way", READS_THE_SIZE)
def test_a_layer_reads_the_batch_size(way):
    own = lambda _, x: READS_THE_SIZE[way](x)  # noqa: E731
    assert_acts_alike(lambda wrap: trained(wrap(net(Own(own)))), notices=None)


@pytest.mark.parametrize("way", ["index", "axis", slow("choice"), slow("gradient")])
@pytest.mark.parametrize("where", ["loss", "metric", "regularizer"])
def test_a_loss_or_a_metric_reads_the_batch_size(where, way):
    def score(y, y_pred):
        return ops.mean(READS_THE_SIZE[way](y_pred - y) ** 2, -1)

    def program(wrap):
        if where == "regularizer":
            penalty = lambda x: ops.sum(score(0, x))  # noqa: E731
            return trained(wrap(net(layers.Dense(4, activity_regularizer=penalty))))
        return trained(wrap(net()), **{"loss": score} if where == "loss" else {"metrics": [score]})

    assert_acts_alike(program, notices=None)


def test_code_that_only_seems_to_read_the_size_is_traced_with_it_open(caplog):
    def own(layer, x):
        rows, width = ops.shape(x)
        x = ops.reshape(ops.tensordot(x, layer.kernel, 1), (rows, 2, width // 2))
        x += (
            ops.broadcast_to(ops.arange(3.0), (rows, 2, 3))
            + ops.zeros_like(x)
            + ops.ones((rows, 1, 1))
        )
        return ops.reshape(x / ops.cast(rows, "float32"), (-1, width))

    with caplog.at_level(logging.INFO, "replicate"):
        metrics = lambda: [keras.metrics.R2Score(), lambda y, p: ops.abs(y - p)]  # noqa: E731
        assert_acts_alike(lambda wrap: trained(wrap(net(Own(own))), metrics=metrics()))
    assert "real size" not in caplog.text and not any(r.exc_info for r in caplog.records)


def test_lengths_that_differ_by_one_are_told_apart():
    def own(_, x):
        start, stop = (tf.shape(x)[1] + offset for offset in (-2, -1))
        return x * tf.cast(stop - start, x.dtype)

    def program(wrap):
        model = wrap(keras.Sequential([keras.Input((None,)), Own(own)]))
        return tf.function(model, [tf.TensorSpec([None, None])])(ROWS)

    assert_acts_alike(program)


@pytest.mark.parametrize("shape", [(8, 2), (None, 2)])
def test_too_many_targets_are_counted_over_the_whole_batch(shape):
    model = parallelize(net())
    model.compile("sgd", "mse", jit_compile=False)
    specs = [(tf.TensorSpec((shape[0], X.shape[1])), tf.TensorSpec((shape[0] and 16, 2)))]
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"16\D+8"):
        tf.function(model.train_step, specs)((X[:8], Y[:16, :2]))


# Python's own state

TALLY = collections.Counter()


def counting():
    """Functions that count their calls, each in a way of its own."""
    count, log, numbers = 0, [], np.zeros(1)

    def on_the_layer(layer):
        layer.calls = getattr(layer, "calls", 0) + 1
        return layer.calls

    def in_a_closure(_):
        nonlocal count
        return (count := count + 1)

    def in_a_list(layer):
        vars(layer).setdefault("log", log).append(None)
        return len(log)

    def in_a_global(layer):
        TALLY[id(log)] += 1
        return TALLY[id(log)]

    def in_an_array(_):
        numbers[0] += 1
        return float(numbers[0])

    draws = lambda _: random.random() + np.random.rand()  # noqa: E731
    return [on_the_layer, in_a_closure, in_a_list, in_a_global, in_an_array, draws]


def scaled_by(count):
    return net(Own(lambda layer, x: x * count(layer) / 3))


@pytest.mark.parametrize("way", range(len(counting())))
def test_python_state_advances_once_for_each_call(way):
    def program(wrap):
        TALLY.clear()
        model = wrap(scaled_by(counting()[way]))
        return [model(ROWS) for _ in range(3)]

    assert_acts_alike(program, AS_WRITTEN)


def test_python_state_advances_once_for_each_of_keras_traces():
    def program(wrap):
        model = wrap(scaled_by(counting()[0]))
        model.summary(print_fn=lambda *_, **__: None)
        return trained(model), model.predict(X[:8], verbose=0), model.layers[1].calls

    assert_acts_alike(program)


def test_a_layer_that_is_built_by_its_first_call_counts_as_in_keras():
    class Counting(layers.Dense):
        def call(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return super().call(x) * self.calls

    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = Counting(2)

        def build(self, shape):
            self.built = True

        def call(self, x):
            return self.inner(x)

    assert_acts_alike(lambda wrap: wrap(Lazy())(ROWS), AS_WRITTEN)


@MODES
def test_what_cannot_be_undone_is_done_once(run, capsys):
    def program(wrap):
        turns = itertools.count(1)

        def own(_, x):
            print("called with", x.shape, tf.executing_eagerly())
            return x * next(turns)

        model = wrap(net(Own(own)))
        return run(lambda: model(ROWS)), list(capsys.readouterr().out.encode())

    assert_acts_alike(program, *if_eager(run))


@MODES
def test_a_layer_notes_the_real_size_of_each_batch(run):
    def program(wrap):
        sizes = []
        model = wrap(net(Own(lambda _, x: sizes.append(x.shape[0]) or x)))
        return [run(lambda n=n: model(ROWS[:n])) for n in (7, 5)], sizes

    assert_acts_alike(program, *if_eager(run))


@pytest.mark.parametrize(
    "is_eager", [lambda _: tf.executing_eagerly(), lambda x: hasattr(x, "numpy")]
)
def test_a_layer_that_asks_whether_it_runs_eagerly(is_eager):
    own = lambda _, x: 2 * x if is_eager(x) else x  # noqa: E731
    assert_acts_alike(lambda wrap: wrap(net(Own(own)))(ROWS), AS_WRITTEN)


def test_strict_refuses_a_product_that_runs_as_it_is_written():
    own = lambda layer, x: print(x.shape) or x @ layer.kernel  # noqa: E731
    with pytest.raises(ValueError, match=r"calls `print`.*strict=True"):
        parallelize(net(Own(own)), strict=True)(ROWS)


def test_a_tensor_that_is_made_once_stays_alive():
    def own(layer, x):
        if not hasattr(layer, "table"):
            layer.table = ops.arange(6.0) / 6
        return x + layer.table

    def program(wrap):
        template = net(Own(own))
        model = wrap(template)
        return model(ROWS), model(ROWS), template(ROWS), template.layers[1].table

    assert_acts_alike(program, AS_WRITTEN)


@pytest.mark.parametrize(
    "options", [{}, slow({"recompute": True}), slow({"stages": 2, "micro_batches": 2})], ids=str
)
@MODES
def test_tensors_left_on_a_layer_are_differentiable(run, options):
    def own(layer, x):
        layer.seen = {"rows": (x, 2), "balance": [ops.mean(x**2)]}
        return ops.sin(x)

    def program(wrap):
        model = wrap(net(Own(own)))

        def gradients():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(ROWS)) + model.layers[1].seen["balance"][0]
            rows = model.layers[1].seen["rows"][0]
            sources = [rows, *(weight.value for weight in model.trainable_weights)]
            return loss, rows, tape.gradient(loss, sources, None, "zero")

        return run(gradients)

    assert_acts_alike(program, *if_eager(run), **options)


class Interval(tf.experimental.ExtensionType):
    low: tf.Tensor
    high: tf.Tensor


@MODES
def test_a_call_returns_objects(run):
    @dataclasses.dataclass(frozen=True)
    class Normal:
        __slots__ = "loc", "scale"
        loc: tf.Tensor
        scale: object

    class Policy(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = net()

        def call(self, x):
            y = self.net(x)
            spread = ops.exp(y)
            return Normal(y, lambda: spread), Interval(y - 1, y + 1)

    def program(wrap):
        model = wrap(Policy())
        model(ROWS)

        def gradients():
            with tf.GradientTape() as tape:
                normal, interval = model(ROWS)
                loss = normal.loc * normal.scale() + interval.high
            return loss, tape.gradient(loss, model.trainable_weights)

        return run(gradients)

    assert_acts_alike(program)


def test_a_failed_call_leaves_the_template_whole():
    def own(layer, x):
        layer.table = getattr(layer, "table", None) if hasattr(layer, "table") else ops.ones(6)
        return x[: 1 // (x.shape[0] - 7)] + layer.table

    template = net(Own(own))
    with pytest.raises(ZeroDivisionError):
        parallelize(template)(ROWS)
    assert np.isfinite(template(X[:8])).all()


# Variables


def test_a_read_inside_a_function_comes_before_a_later_assignment():
    def own(layer, x):
        y = tf.function(lambda x: x @ layer.kernel * layer.state[0])(x)
        layer.state.assign(layer.state + 1)
        return y

    def program(wrap):
        model = wrap(net(Own(own)))
        model.compile(jit_compile=False)
        return [model.predict_on_batch(X) for _ in range(3)]

    assert_acts_alike(program, notices=None)


@pytest.mark.parametrize("by", ["metrics", "optimizer", "constraint", "python"])
def test_a_frozen_weight_that_the_step_assigns_is_never_stale(by):
    def follow(model):
        student, teacher = model.layers[1:3]
        teacher.kernel.assign(0.5 * teacher.kernel + 0.5 * student.kernel)

    class Late(keras.Sequential):
        def compute_metrics(self, *args, **kwargs):
            follow(self)
            return super().compute_metrics(*args, **kwargs)

    class InPython(keras.Sequential):
        def train_step(self, data):
            with tf.control_dependencies([tf.py_function(lambda: follow(self), [], [])]):
                return super().train_step(data)

    def program(wrap):
        class Following(keras.optimizers.SGD):
            def apply(self, *args, **kwargs):
                super().apply(*args, **kwargs)
                follow(template)

        class Copying(keras.constraints.Constraint):
            def __call__(self, weight):
                follow(template)
                return weight

        kind = {"metrics": Late, "python": InPython}.get(by, keras.Sequential)
        dense = [layers.Dense(6), layers.Dense(6), layers.Dense(6, trainable=False)]
        model = wrap(template := kind([keras.Input(X.shape[1:]), *dense, layers.Dense(3)]))
        dense[0].kernel.constraint = Copying() if by == "constraint" else None
        optimizer = (Following if by == "optimizer" else keras.optimizers.SGD)(0.1)
        steps = 1 if by == "python" else 4
        model.compile(optimizer, "mse", jit_compile=False, steps_per_execution=steps)
        model.fit(X[:16], Y[:16], batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()

    assert_acts_alike(program)


@pytest.mark.parametrize("options", [{}, slow({"recompute": True})], ids=str)
def test_a_gradient_uses_the_weights_that_its_call_read(options):
    def program(wrap):
        model = wrap(net())
        model.layers[1].trainable = False
        with tf.GradientTape() as tape:
            y = model(ROWS)
        for weight in model.weights:
            weight.assign(2 * weight)
        return model(ROWS), tape.gradient(y, model.trainable_weights)

    assert_acts_alike(program, **options)


# Failures


def test_a_loss_that_cannot_be_spread_says_why(caplog):
    def loss(y, y_pred):
        if keras.src.backend.common.stateless_scope.in_stateless_scope():
            raise NotImplementedError("It needs the real variables.")
        return ops.square(y - y_pred)

    with caplog.at_level(logging.INFO, "replicate"):
        assert_acts_alike(lambda wrap: trained(wrap(net()), loss), "The loss and metrics of 'net'")
    assert "It needs the real variables." in caplog.text
    with pytest.raises(ValueError, match="NotImplementedError: It needs the real variables"):
        trained(parallelize(net(), strict=True), loss)


def test_an_untraceable_call_names_its_layer_and_its_cause(caplog):
    model = parallelize(net(Own(lambda _, x: x * x.numpy().max())))
    with caplog.at_level(logging.INFO, "replicate"), our_warnings() as warned:
        assert_close(model.template(ROWS), model(ROWS))
    assert "in layer 'own', AttributeError" in warned[0] and "Traceback" in caplog.text


@pytest.mark.parametrize("use", [lambda model: model(ROWS), trained], ids=["call", "fit"])
@pytest.mark.parametrize("where", ["planning", "tracing"])
def test_a_fault_of_the_librarys_own_is_raised_as_it_is(where, use, monkeypatch):
    if where == "planning":
        monkeypatch.setattr(program, "_turns", None)
    else:
        monkeypatch.setattr(variables.Variables, "declare", None)
    with pytest.raises(TypeError, match="'NoneType' object is not callable"):
        use(parallelize(net()))


def test_a_step_that_asks_for_xla_gets_it_on_each_device():
    class Compiled(keras.Sequential):
        @tf.function(jit_compile=True)
        def train_step(self, data):
            return super().train_step(data)

    assert_acts_alike(lambda wrap: trained(wrap(Compiled([keras.Input(X.shape[1:]), net()]))))


def test_a_loop_that_asks_for_xla_is_refused():
    model = parallelize(net())
    with pytest.raises(ValueError, match="Remove `jit_compile=True` from that function"):
        tf.function(lambda x: model(x), jit_compile=True)(ROWS)


def test_rows_picked_by_their_numbers_give_a_notice():
    def own(_, x):
        places = tf.stack([tf.range(tf.shape(x)[0]), tf.argmax(x, 1, tf.int32)], 1)
        return x * tf.gather_nd(x, places)[:, None]

    assert_acts_alike(lambda wrap: trained(wrap(net(Own(own)))), "Layer 'own' picks rows")


@pytest.mark.parametrize("use", ["call", "fit"])
def test_what_follows_a_ragged_mean_is_spread(use):
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.dense = layers.Embedding(8, 4), layers.Dense(2)

        def call(self, ids):
            return self.dense(tf.reduce_mean(self.embed(ids), axis=1))

    def program(wrap):
        ids, model = tf.ragged.constant([range(1 + i % 5) for i in range(8)]), wrap(Bag())
        if use == "call":
            return model(ids)
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(tf.data.Dataset.from_tensors((ids, Y[:8, :2])), shuffle=False, verbose=0)
        return model.get_weights()

    assert_acts_alike(program)


def test_a_product_between_layers_gives_a_notice_in_eager_code():
    class Scoring(keras.Sequential):
        def predict_step(self, x):
            return tf.matmul(self(x), self(x), transpose_b=True)

    def program(wrap):
        model = wrap(Scoring([keras.Input(X.shape[1:]), net()], name="scoring"))
        model.compile(run_eagerly=True)
        return model.predict_on_batch(ROWS)

    assert_acts_alike(program, "The `predict_step` of 'scoring' has a MatMul op")


def test_a_failure_in_keras_own_frames_is_the_models_and_not_the_librarys():
    """Keras takes its frames out of a traceback, and NumPy's function has none."""

    def program(wrap):
        sine = layers.Lambda(np.sin, output_shape=(8,))
        return wrap(keras.Sequential([keras.Input((8,)), sine, layers.Dense(2)]))(X)

    assert_acts_alike(program, "The `call` of")
