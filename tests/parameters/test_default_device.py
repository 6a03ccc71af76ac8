"""What happens only where the default device is not the host: on a machine with GPUs."""

import concurrent.futures
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from tests import fakegpu, parts
from tests.parts import SEQUENCES, X, Y, around, floats, mlp, stack
from tests.rig import (
    DEVICES,
    HOST,
    assert_close,
    devices_of,
    needs_emulation,
    needs_gpus,
    ops_by_device,
    parallelize,
    seeded,
)


def trained(model=mlp, **options):
    parallel = parallelize(model, 2, **options)
    parallel.compile(keras.optimizers.SGD(0.1), "mse")
    parallel.train_on_batch(X, Y)
    return parallel


def test_models_that_ran_before_the_move_see_the_trained_weights():
    encoder = mlp()
    model = stack((8,), encoder, layers.Dense(3))
    features = keras.Model(encoder.inputs, encoder.layers[0].output)
    larger = stack((8,), model, layers.Dense(2))
    for each in encoder, model, features, larger:
        each.predict_on_batch(X)
    trained(model)
    for each in encoder, model:
        assert_close(each(X), each.predict_on_batch(X))
    for each in features, larger:  # XLA has compiled these for the default device.
        if each.jit_compile:
            with pytest.raises(tf.errors.OpError, match="compile it again with jit_compile=False"):
                each.predict_on_batch(X)
            each.compile(jit_compile=False)
        assert_close(each(X), each.predict_on_batch(X))


@needs_gpus
def test_a_reference_to_a_variable_follows_it_even_if_the_collector_cannot_see_it():
    model = mlp()
    raw = [weight.value for weight in model.weights]
    read = tf.function(lambda: [tf.identity(each) for each in raw]).get_concrete_function()
    gc.freeze()
    parallel = trained(model, weights_device="spread")
    assert_close(parallel.get_weights(), raw, 0)
    assert_close(parallel.get_weights(), read(), 0)


@needs_gpus
def test_a_dataset_that_reads_a_weight_from_before_the_move_says_so():
    with tf.device(HOST):
        model = mlp()
    data = tf.data.Dataset.from_tensors((X, Y)).map(lambda x, y: (x, y + model.layers[-1].bias))
    parallel = trained(model, weights_device="spread")
    with pytest.raises(tf.errors.OpError, match=r"The dataset reads the weight .*build it again"):
        parallel.fit(data, shuffle=False, verbose=0)


def test_functions_traced_before_the_move_read_and_differentiate_the_trained_weights():
    def answers(function):
        with tf.GradientTape() as tape:
            outputs = function(tf.constant(X))
        return outputs, tape.gradient(outputs, model.trainable_weights)

    model = mlp()
    traced = tf.function(lambda x: model(x))
    concrete = traced.get_concrete_function(tf.TensorSpec([None, 8]))
    answers(traced), answers(concrete)
    trained(model)
    assert_close(answers(model), answers(traced))
    assert_close(answers(model), answers(concrete))


def test_the_template_and_models_built_from_it_need_no_settings():
    parallel = trained()
    template, want = parallel.template, parallel.test_on_batch(X, Y)
    template.compile("adam", "mse")
    assert_close(want, template.test_on_batch(X, Y))
    features = keras.Model(template.inputs, template.layers[1].output)
    assert_close(features(X), features.predict_on_batch(X))
    probe = stack((8,), template.layers[0], layers.Dense(3))
    probe.compile("adam", "mse")
    assert probe.train_on_batch(X, Y) > probe.test_on_batch(X, Y)


@needs_gpus
def test_layers_get_xla_back_when_their_weights_return_to_the_default_device():
    template = trained().template
    replicate.to_multi_gpu(template, devices=DEVICES[:2], weights_device="GPU:0")
    assert stack((8,), *template.layers).jit_compile


@needs_gpus
def test_compiling_before_wrapping_does_not_force_xla():
    def through_text(x):
        return x + 0 * tf.cast(tf.strings.length(tf.strings.as_string(x)), x.dtype)

    model = around(layers.Lambda(through_text, (6,)))
    model.compile("sgd", "mse")
    assert model.jit_compile
    assert np.isfinite(parallelize(model, 2).train_on_batch(X, Y))


def test_build_then_compile():
    parallel = parallelize(keras.Sequential([layers.Dense(3)]), 2)
    parallel.build((None, 8))
    parallel.compile("adam", "mse", jit_compile=False)
    assert devices_of(parallel.weights) == {HOST}
    assert set(ops_by_device(lambda: parallel.train_on_batch(X, Y), "MatMul")) == set(DEVICES[:2])


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_recomputing_goes_back_through_the_mask_that_it_went_forward_through(jit_compile):
    with tf.device(HOST):
        seen = tf.Variable(tf.zeros(128), trainable=False)

    def loss(_, outputs):
        seen.assign(outputs[0])
        return tf.reduce_sum(outputs[0])

    # XLA is trusted with softsign, but not with its gradient.
    model = stack((8,), layers.Dense(128, "softsign"), layers.Dropout(0.5))
    parallel = parallelize(model, 2, recompute=True)
    parallel.compile(keras.optimizers.SGD(1.0), loss, jit_compile=jit_compile)
    parallel.train_on_batch(X[:2], np.zeros((2, 128), "float32"))
    assert_close(seen.numpy() != 0, model.layers[0].bias.numpy() != 0, 0)


WIDE = floats(1000, rows=16)


def own_loop(parallel, wrap):
    optimizer = keras.optimizers.Adam()
    with tf.device(HOST):
        x = tf.constant(WIDE)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(parallel(x)[:, 0])
        optimizer.apply(tape.gradient(loss, parallel.weights), parallel.weights)

    return step


WAYS = {
    "fit": lambda m: lambda: m.fit(WIDE, WIDE, 8, validation_split=0.5, verbose=0),
    "evaluate": lambda m: lambda: m.evaluate(WIDE, WIDE, 8, verbose=0),
    "predict": lambda m: lambda: m.predict(WIDE, 8, verbose=0),
    "generator": lambda m: lambda: m.predict(((WIDE,) for _ in range(2)), verbose=0),
    "on_batch": lambda m: lambda: m.train_on_batch(WIDE, WIDE),
    "own_loop": lambda m: own_loop(m, tf.function),
    "own_eager_loop": lambda m: own_loop(m, lambda step: step),
}


@needs_emulation
@pytest.mark.parametrize("way", WAYS)
def test_nothing_travels_through_a_gpu_that_was_not_asked_for(way):
    own = way.startswith("own")  # its loss is the user's code, and is left where that runs
    model = stack((1000,), layers.Dense(8), layers.Dense(1 if own else 1000))
    parallel = replicate.to_multi_gpu(model, gpus=[1, 2])
    parallel.compile(keras.optimizers.SGD(use_ema=True), "mse", jit_compile=False)
    run = WAYS[way](parallel)
    run()
    copies, _ = fakegpu.watch(run)
    assert (
        sum(size for link, size in copies.items() if "GPU:0" in link) < 1000 < copies["host>GPU:1"]
    )


@needs_gpus
def test_callbacks_and_generators_keep_the_default_device():
    parallel, seen = trained(), []

    def look(*_):
        seen.append(tf.ones(100).device[-5:])
        return X, Y

    parallel.fit(X, Y, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=look)], verbose=0)
    parallel.fit((look() for _ in range(2)), verbose=0)
    assert seen == ["GPU:0"] * 3


def test_verify_counts_the_work_inside_xla():
    parallel = parallelize(mlp, 2)
    parallel.compile("adam", "mse", jit_compile=True)
    lines = [line.split() for line in str(replicate.verify(parallel, X, Y)).splitlines()]
    counts = [int(line[1]) for line in lines if line[0] in DEVICES[:2]]
    assert len(counts) == 2 and min(counts) > 20


@pytest.mark.parametrize(
    ("build", "x"),
    [(parts.normalized, X), (parts.stateful_lstm, SEQUENCES[:10])],
    ids=["batch_norm", "stateful"],
)
def test_another_thread_can_call_the_template_while_a_step_is_traced(build, x):
    results = []

    def visit(inputs):
        if results == ["armed"] and tf.inside_function():
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                results[0] = thread.submit(lambda: parallel.template(x, training=True)).result(60)
        return inputs

    def model_fn():
        return stack(x.shape[1:], layers.Lambda(visit), *build().layers, batch_size=len(x))

    want, parallel = seeded(model_fn)()(x, training=True), parallelize(seeded(model_fn), 2)
    parallel.compile("sgd", "mse")
    results.append("armed")
    parallel.train_on_batch(x, Y[: len(x)])
    assert_close(want, results[0])


@needs_gpus
def test_four_threads_predict_on_spread_weights():
    parallel = trained(weights_device="spread")
    want = parallel.template(X)

    def predict(_):
        return [parallel.predict(X, 8, verbose=0) for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert_close([[want] * 3] * 8, list(threads.map(predict, range(8))))
