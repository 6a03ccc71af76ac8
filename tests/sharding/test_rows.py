"""Code that couples rows gives one device's result, and code that does not stays spread."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from tests import parts, random_programs
from tests.parts import X, Y, around, floats, ints, stack
from tests.rig import (
    DEVICES,
    assert_close,
    assert_notices,
    ops_by_device,
    our_warnings,
    pair,
    parallelize,
    slow,
)


class Own(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(name="own", **kwargs)
        self.function = function
        self.kernel = self.add_weight((6, 6), "glorot_uniform")
        self.state = self.add_weight((4, 6), "random_normal", trainable=False)
        self.seeds = keras.random.SeedGenerator(1)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        found = self.function(self, x)
        return x if found is None else found


def trained(model, x=X, y=Y, **settings):
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False, **settings)
    history = model.fit(x, y, batch_size=10, shuffle=False, verbose=0).history
    return history, model.get_weights()


def assert_trains_alike(build, *notices, count=3, options=None, **settings):
    with our_warnings() as warned:
        plain, parallel = pair(build, count, **options or {})
        assert_close(trained(plain, **settings), trained(parallel, **settings), 5e-5)
    assert_notices(warned, *notices)
    return parallel


def rows(x):
    return ops.cast(ops.shape(x)[0], "float32")


def codebook(layer, x):
    chosen = ops.one_hot(ops.argmax(x @ ops.transpose(layer.state), -1), 4)
    sums = ops.transpose(chosen) @ x / (ops.sum(chosen, 0)[:, None] + 1)
    layer.state.assign(0.9 * layer.state + 0.1 * sums)
    return x + ops.stop_gradient(chosen @ layer.state - x)


def assign(layer, value):
    layer.state.assign(value)


def assign_in_a_branch(layer, x):
    tf.cond(ops.mean(x) > 0, lambda: assign(layer, layer.state + ops.max(x)), lambda: None)
    return x + layer.state[0]


def custom(backward):
    return lambda _, x: tf.custom_gradient(lambda x: (x + 0, backward))(x)


def straight_through(layer, x):
    rounded = tf.custom_gradient(lambda w: (tf.round(4 * w) / 4, lambda dy: dy / 2))
    return x @ rounded(layer.kernel.value)


def clipped_for_a_weight(layer, x):
    clipped = tf.custom_gradient(lambda w: (w + 0, lambda dy: tf.clip_by_value(dy, -0.01, 0.01)))
    return x @ clipped(layer.kernel.value)


REDUCED = {
    "centre": lambda _, x: x - ops.mean(x, 0),
    "minimum_with_ties": lambda _, x: x - ops.min(x - ops.stop_gradient(x) + ops.round(x)),
    "rows_as_a_number": lambda _, x: x * 10 / ops.minimum(rows(x), 8),
    "masked_mean": lambda s, x: s.add_loss(
        ops.sum(ops.relu(x)) / ops.sum(ops.cast(x > 0, x.dtype))
    ),
    "balance": lambda s, x: s.add_loss(ops.sum(ops.mean(ops.softmax(x @ s.kernel), 0) ** 2)),
    "covariance": lambda s, x: s.add_loss(ops.mean((ops.transpose(x) @ x / rows(x)) ** 2)),
    "codebook": codebook,
    "one_draw_for_all": lambda s, x: x + keras.random.normal((6,), seed=s.seeds),
    "negatives": lambda _, x: ops.softmax(x @ ops.transpose(x)) @ x,
}
GATHERED = {
    "softmax": lambda _, x: tf.nn.softmax(x, 0) + ops.cumsum(x, 0),
    "queue": lambda s, x: assign(s, ops.concatenate([x, s.state], 0)[:4]),
    "groups": lambda _, x: x + ops.tile(ops.mean(ops.reshape(x, (2, -1, 6)), 0), (2, 1)),
    "shuffle": lambda s, x: x * keras.random.shuffle(x, seed=s.seeds),
    "loop_until_all_end": lambda _, x: tf.while_loop(
        lambda h: tf.reduce_max(tf.abs(h)) > 0.3, lambda h: [h / 2], [x]
    )[0],
    "gradient_alone": custom(lambda dy: tf.clip_by_norm(dy, 0.01)),
    "gradient_of_a_weight": clipped_for_a_weight,
    "recomputed": lambda _, x: tf.recompute_grad(lambda t: tf.cumsum(t * t, 0))(x),
}


@pytest.mark.parametrize("name", REDUCED)
def test_coupling_by_reductions_is_exact_and_needs_no_notice(name):
    assert_trains_alike(lambda: around(Own(REDUCED[name])), options={"strict": True})


@pytest.mark.parametrize("name", GATHERED)
def test_other_coupling_runs_once_on_a_device_and_the_rest_stays_spread(name):
    parallel = assert_trains_alike(lambda: around(Own(GATHERED[name])), "Layer 'own' needs")
    parallel.make_train_function(force=True)
    counts = ops_by_device(lambda: parallel.train_on_batch(X, Y), "MatMul")
    assert set(counts) == set(DEVICES[:3]) and len(set(counts.values())) == 1


def test_an_assignment_inside_a_conditional():
    assert_trains_alike(lambda: around(Own(assign_in_a_branch)))


def test_a_raw_variable_is_assigned_once_and_trained():
    def build():
        count, gain = tf.Variable(0.0, trainable=False), tf.Variable(2.0)

        def call(_, x):
            count.assign_add(tf.reduce_mean(x))
            return x * gain + count

        model = around(Own(call))
        vars(model)["gain"] = gain
        return model

    def slope(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X) ** 2)
        return loss, tape.gradient(loss, model.gain)

    assert_trains_alike(build)
    assert_close(*map(slope, pair(build, 3)), 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"run_eagerly": True},
        {"count": 4, "options": {"stages": 2, "micro_batches": 2, "recompute": True}},
    ],
    ids=["eagerly", "in_stages"],
)
def test_every_way_to_run(settings):
    def build():
        return around(
            Own(codebook), layers.Softmax(-2, name="rows"), layers.Dense(6), parts.Center()
        )

    assert_trains_alike(build, "Layer 'rows' needs", **settings)


def test_code_that_cannot_be_traced_runs_once():
    def build():
        return around(Own(lambda _, x: x - x.numpy().mean(0)))

    assert_trains_alike(build, "The `call` of", run_eagerly=True)


def test_an_eager_call_sees_what_python_has_changed():
    gain = [1.0]
    plain, parallel = pair(lambda: around(Own(lambda _, x: x * gain[0])), 2)
    for gain[0] in (1.0, 2.0, 1.0):
        assert_close(plain(X), parallel(X))


@pytest.mark.parametrize("per_example", [False, True])
def test_python_code_sees_the_whole_batch_unless_its_layer_is_per_example(per_example):
    seen = {"layer": set(), "loss": set()}

    def through(where, x):
        def square(t):
            seen[where].add(len(t))
            return t * t

        return tf.ensure_shape(tf.py_function(square, [x], x.dtype), x.shape)

    def train(model):
        model.compile("sgd", lambda y, outputs: through("loss", y - outputs))
        return model.train_on_batch(X[:12], Y[:12]), model.get_weights()

    plain, parallel = pair(lambda: around(Own(lambda _, x: through("layer", x))), 3)
    parallel.get_layer("own").per_example = per_example
    with our_warnings() as warned:
        got = train(parallel)
    assert seen == {"layer": {4 if per_example else 12}, "loss": {12}}, warned
    assert_notices(sorted(warned), *["Layer 'own' calls Python"] * (not per_example), "The loss")
    assert_close(train(plain), got)


def test_a_metric_inside_a_layer():
    def build():
        layer = Own(lambda s, x: s.precision.update_state(x[:, :1] > 0, ops.sigmoid(x[:, 1:2])))
        layer.precision = keras.metrics.Precision(name="precision")
        return around(layer)

    assert_trains_alike(build)


def test_a_summary_inside_a_layer_is_written_once_with_the_batchs_value(tmp_path):
    def record(_, x):
        with writer.as_default():
            tf.summary.scalar("mean", tf.reduce_mean(x), step=0)

    writer = tf.summary.create_file_writer(str(tmp_path))
    parallel = parallelize(lambda: stack((6,), Own(record), layers.Dense(3)), 3, strict=True)
    parallel.compile("sgd", "mse")
    parallel.train_on_batch(floats(6), Y)
    writer.flush()
    events = EventFileLoader(str(next(tmp_path.iterdir()))).Load()
    values = [tf.make_ndarray(value.tensor) for event in events for value in event.summary.value]
    assert_close([floats(6).mean()], values)


def test_an_output_that_is_declared_by_row_and_is_the_batchs_loss():
    def build():
        return stack((8,), layers.Dense(3), layers.Lambda(lambda x: ops.mean(x**2)[None], (1,)))

    assert_trains_alike(build, y=0 * Y[:, :1])


def test_outputs_and_inputs_of_a_subclassed_model_need_no_rows_first():
    class Heads(parts.Subclassed):
        def call(self, x, matrix):
            y = super().call(x) @ matrix
            return {
                "stacked": ops.stack([y, 2 * y]),
                "mean": ops.mean(y),
                "kernel": self.out.kernel,
            }

    assert_close(*(model(X, Y[:3]) for model in pair(Heads, 3, strict=True)))


def test_targets_of_any_length_reach_a_loss_of_the_users_own():
    def loss(boxes, outputs):
        return ops.mean((ops.take(outputs, ops.cast(boxes[:, 0], "int32"), 0) - boxes[:, 1:]) ** 2)

    boxes = np.concatenate([ints(22, 1, rows=7), Y[:7]], 1).astype("float32")
    specs, results = [(tf.TensorSpec([None, 8]), tf.TensorSpec([None, 4]))], []
    for model in pair(parts.mlp, 3):
        model.compile("sgd", loss)
        results.append((tf.function(model.train_step, specs)((X, boxes)), model.get_weights()))
    assert_close(*results)


def test_a_metric_that_reads_the_weights_sees_them_after_the_update():
    results = []
    for model in pair(parts.mlp, 2):
        results.append(trained(model, metrics=[lambda y, _, m=model: ops.sum(m.weights[0])]))
    assert_close(*results)


def heads(x, count=2):
    return ops.transpose(
        ops.reshape(x, (ops.shape(x)[0], ops.shape(x)[1], count, -1)), (0, 2, 1, 3)
    )


def attention(layer, x):
    steps, q = ops.shape(x)[1], heads(x @ layer.kernel)
    causal = ops.tril(ops.ones((steps, steps))) > 0
    scores = ops.where(causal, q @ ops.swapaxes(heads(x), -1, -2), -1e9)
    return ops.reshape(ops.transpose(ops.softmax(scores) @ heads(x), (0, 2, 1, 3)), ops.shape(x))


def rotary(_, x):
    angles = ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None] / ops.array([1.0, 9.0, 99.0])
    first, second = ops.split(x, 2, -1)
    turned = ops.reshape(ops.stack([-second, first], -2), ops.shape(x))
    return x * ops.tile(ops.cos(angles), (1, 2)) + turned * ops.repeat(ops.sin(angles), 2, -1)


def patches(layer, x):
    found = ops.image.extract_patches(x[..., None], (2, 3))
    tokens = ops.reshape(found, (ops.shape(x)[0], -1, 6))
    first = ops.tile(layer.kernel[None, :1], (ops.shape(x)[0], 1, 1))
    return ops.concatenate([first, tokens], 1)[:, :-1]


def time_major(layer, x):
    flat = ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 6)) @ layer.kernel
    return ops.transpose(ops.reshape(flat, (4, -1, 6)), (1, 0, 2))


def two_views(layer, x):
    both = ops.tanh(ops.concatenate([x, -2 * x], 0) @ layer.kernel)
    return both[: ops.shape(x)[0]] * both[ops.shape(x)[0] :] + ops.split(both, 2)[1]


def experts(layer, x):
    chances, chosen = ops.top_k(x @ layer.kernel, 2)
    picked = ops.take_along_axis(x, chosen, -1) * chances
    return ops.einsum("btk,btke->bte", picked, ops.one_hot(chosen, 6))


def input_slope(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ops.tanh(x @ layer.kernel + layer.state[0]) * x
    return tape.gradient(y, x)


ROW_WISE = {
    "attention": attention,
    "rotary": rotary,
    "patches": patches,
    "time_major": time_major,
    "two_views": two_views,
    "experts": experts,
    "input_slope": input_slope,
    "dilated": lambda s, x: ops.conv(x, ops.stack([s.kernel.value] * 2), 1, "same", None, 2),
    "repeated": lambda _, x: ops.mean(ops.reshape(ops.repeat(x, 3, 0), (-1, 3, *x.shape[1:])), 1),
    "mapped": lambda s, x: (
        tf.map_fn(lambda row: row @ s.kernel, ops.swapaxes(x, 0, 1))[0][:, None] + x
    ),
    "function": lambda s, x: tf.function(lambda t: ops.tanh(t @ s.kernel))(x),
    "checked": lambda _, x: tf.debugging.assert_less(x, 99.0) and None,
    "straight_through": straight_through,
    "reversed_gradient": custom(lambda dy: -dy),
    "remat": lambda s, x: keras.remat(lambda t: ops.tanh(t @ s.kernel))(x),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_code_stays_spread_with_no_barrier(name):
    def build():
        body = layers.Dense(6), Own(ROW_WISE[name]), layers.GlobalAveragePooling1D()
        return stack((4, 6), *body, layers.Dense(3))

    parallel = assert_trains_alike(build, x=floats(4, 6), options={"strict": True})
    assert "Barrier" not in parts.summary_of(parallel)


@pytest.mark.parametrize("name", ["attention", "rotary", "experts"])
def test_row_wise_code_stays_spread_at_any_length(name):
    lines = parts.summary_of(parallelize(stack((None, 6), layers.Dense(6), Own(ROW_WISE[name]))))
    assert "Spread over" in lines and "Barrier" not in lines and "Once" not in lines


def by_its_size(layer, x):
    size = x.shape[0]
    heads = ops.reshape(layer.norm(x) @ layer.kernel, (size * 2, 3))
    layer.add_loss(ops.sum(heads**2) / size)
    return ops.reshape(ops.softmax(heads), (size, 6)) + ops.zeros((size, 1))


@pytest.mark.parametrize(
    "function", [by_its_size, lambda _, x: x / (x.shape[0] or 1)], ids=["fails", "differs"]
)
def test_code_that_reads_the_batchs_size_in_python_is_exact_and_spread(function):
    def build():
        layer = Own(function)
        layer.norm = layers.LayerNormalization()
        layer.norm.build((None, 6))
        return stack((8,), layers.Dense(6), layer, layers.Dense(3), batch_size=10)

    parallel = assert_trains_alike(build, x=X[:20], y=Y[:20], options={"strict": True})
    assert "Barrier" not in parts.summary_of(parallel)


def test_a_subclassed_model_that_reads_the_batchs_size_in_python_stays_spread():
    class Sized(parts.Subclassed):
        def call(self, x):
            return ops.reshape(super().call(ops.reshape(x, (x.shape[0], 2, 4))), (x.shape[0], -1))

    plain, parallel = pair(Sized, 3, strict=True)
    for count in 7, 12:
        assert_close(plain(X[:count]), parallel(X[:count]))


FAMILIES = (
    "ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 "
    "MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception"
).split()


@pytest.mark.parametrize("name", ["MobileNet", *map(slow, FAMILIES)])
def test_applications_stay_spread(name):
    model = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3))
    lines = parts.summary_of(parallelize(model, 2))
    assert lines.count("Spread over") == 1 and "Barrier" not in lines and "Once" not in lines


def test_strict_makes_a_notice_an_error():
    parallel = parallelize(around(layers.Softmax(0, name="rows")), strict=True)
    with pytest.raises(ValueError, match=r"'rows' needs the whole batch.*strict=True"):
        trained(parallel)


@pytest.mark.parametrize("seed", [*range(12), *map(slow, [*range(12, 60), 80, 91, 129, 149, 158])])
def test_random_programs(seed):
    random_programs.check(seed)


@pytest.mark.slow
def test_small_values_are_packed_where_their_ops_show_no_shape():
    assert len(random_programs.check(588)) > 0
