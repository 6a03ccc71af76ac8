"""The template's own methods and steps. `test_conformance` has the recipes' results."""

import re
import threading

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import replicate
from tests import fakegpu, recipes
from tests.parts import X, Y, mlp, stack, summary_of
from tests.recipes import net
from tests.rig import (
    DEVICES,
    HOST,
    assert_close,
    assert_notices,
    devices_of,
    needs_emulation,
    ops_by_device,
    our_warnings,
    pair,
    parallelize,
)

ALL = set(DEVICES[:4])


def compiled(model):
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=False)
    return model


def multiplying(step):
    return set(ops_by_device(step, "MatMul"))


@pytest.mark.parametrize("build", [recipes.Gan, recipes.Diffusion, recipes.Vae, recipes.Distilled])
def test_the_products_are_even_and_what_lies_between_is_not_on_the_host(build):
    parallel = compiled(parallelize(build, strict=True))
    counts = ops_by_device(lambda: parallel.train_on_batch(X, Y), "MatMul", "Exp", "Pow", "Square")
    assert set(counts) == ALL and len({counts[device] for device in DEVICES[1:4]}) == 1


@needs_emulation
def test_an_average_of_the_weights_is_taken_at_home():
    parallel = compiled(parallelize(lambda: recipes.Diffusion(2000)))
    parallel.train_on_batch(X[:4], Y[:4])
    copies = fakegpu.watch(lambda: parallel.train_on_batch(X[:4], Y[:4]))[0]
    moved = sum(size for link, size in copies.items() if "host" in link)
    assert moved < 2.1 * 4 * parallel.network.count_params()


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.built = net(8, 3), True

    def call(self, x):
        return self.body(x)

    def embed(self, x):
        self.last_self = [self].pop
        return ops.normalize(self.body(x))

    @tf.function(jit_compile=True)
    def embed_quickly(self, x):
        return ops.normalize(self.body(x))

    def learn(self, x, y, **options):
        data = tf.data.Dataset.from_tensors((x, y)).map(lambda x, y: (x, y - self.body(x)))
        return self.fit(data, verbose=0, shuffle=False, **options).history

    def get_weights(self):
        return super().get_weights()[::-1]


def test_own_methods_are_spread_and_see_the_parallel_model():
    plain, parallel = pair(Encoder)
    assert_close(plain.embed(X), parallel.embed(X))
    assert parallel.template.last_self() is parallel
    assert multiplying(tf.function(lambda: parallel.embed(X))) == ALL
    assert multiplying(lambda: parallel.embed_quickly(X)) == ALL
    assert_close(plain.embed(X), parallel.embed_quickly(X))
    assert_close(plain.get_weights(), parallel.get_weights())


def test_datasets_callbacks_and_other_threads_inside_a_method_are_not_routed():
    plain, parallel = map(compiled, pair(Encoder))
    seen = []

    def probe(*_):
        seen.append(len(multiplying(tf.function(lambda: parallel.template(X)))))

    def in_a_thread(*_):
        thread = threading.Thread(target=lambda: (probe(), parallel(X)))
        thread.start()
        thread.join(60)

    callback = keras.callbacks.LambdaCallback(probe, in_a_thread)
    assert_close(plain.learn(X, Y), parallel.learn(X, Y, callbacks=[callback]))
    assert seen == [1, 1]


class Contrasting(Encoder):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.matmul(self(data[0]), ops.transpose(data[1])) ** 2)
        recipes.descend(self.optimizer, tape, loss, self)
        return {"loss": loss}


def test_a_product_outside_the_layers_gives_a_notice_or_an_error():
    with our_warnings() as warned:
        assert_close(*(compiled(model).train_on_batch(X, Y) for model in pair(Contrasting)))
    assert_notices(warned, "The `train_step` of 'contrasting")
    assert f"op outside the layers that it owns, which runs once, on {DEVICES[0]}" in warned[0]
    with pytest.raises(ValueError, match="strict=True"):
        compiled(parallelize(Contrasting, strict=True)).train_on_batch(X, Y)


@pytest.mark.parametrize("where", ["layer", "loss"])
def test_a_parallel_model_inside_keeps_its_devices_and_homes(where):
    def trained(wrap_inner, wrap_outer):
        keras.utils.set_random_seed(0)
        inner = wrap_inner(net(3, 3))
        model = wrap_outer(stack((8,), mlp(), inner) if where == "layer" else mlp())
        perceptual = lambda y, guess: ops.mean((inner(y) - inner(guess)) ** 2, -1)  # noqa: E731
        model.compile("sgd", "mse" if where == "layer" else perceptual, jit_compile=False)
        return multiplying(lambda: model.train_on_batch(X, Y)), model.get_weights(), inner

    apart = {"devices": DEVICES[2:4], "weights_device": DEVICES[3]}
    used, weights, inner = trained(
        lambda model: replicate.to_multi_gpu(model, **apart), lambda model: parallelize(model, 2)
    )
    assert used == ALL and devices_of(inner.weights) == {DEVICES[3]}
    assert_close(trained(lambda model: model, lambda model: model)[1], weights)


class Tower(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Dense(8, "tanh", name=f"block{i}") for i in range(4)]
        self(X)

    def call(self, x):
        for block in self.blocks:
            x += block(x)
        return x[:, :3]


@pytest.mark.parametrize(
    "stages, first", [(2, "2 layers, block0 to block1"), (["block0"], "block0")]
)
def test_a_subclassed_model_in_stages(stages, first):
    plain, parallel = map(compiled, pair(Tower, 2, stages=stages, micro_batches=2))
    assert_close(plain.train_on_batch(X, Y), parallel.train_on_batch(X, Y))
    assert_close(plain.get_weights(), parallel.get_weights())
    assert f"Stage 0, spread over {DEVICES[0]}: {first}" in summary_of(parallel)


def test_stages_that_a_subclassed_model_cannot_fill_are_refused():
    with pytest.raises(ValueError, match="nearest is 'block1'"):
        parallelize(Tower, 2, stages=["blok1"])
    with pytest.raises(ValueError, match="can be cut in 4"):
        parallelize(Tower, 8, stages=8)(X)


def by_export(model, path):
    model.export(path, verbose=False)


def by_own_signature(model, path):
    serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 8])])
    serve(X)
    tf.saved_model.save(model, path, signatures=serve)


def inside_another_model(model, path):
    stack((8,), layers.Rescaling(1.0), model).export(path, verbose=False)


def by_an_archive(model, path):
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [tf.TensorSpec([None, 8])])
    archive.write_out(path, verbose=False)


@pytest.mark.parametrize("way", [by_export, by_own_signature, inside_another_model, by_an_archive])
def test_an_export_holds_one_plain_copy_and_names_no_device(way, tmp_path):
    plain, parallel = pair(mlp, weights_device="spread")
    parallel(X)
    way(parallel, str(tmp_path))
    assert set(re.findall(rb"device:(.PU:\d)", (tmp_path / "saved_model.pb").read_bytes())) <= {
        b"CPU:0"
    }
    serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert_close([plain(X)], list(serve(tf.constant(X)).values()))
    assert sum(op.type == "MatMul" for op in operations_in(serve.graph)) == len(plain.layers)


def operations_in(graph):
    return list(replicate.tracing.ops.within(graph.get_operations()))


def test_tflite():
    plain, parallel = pair(mlp)
    content = tf.lite.TFLiteConverter.from_keras_model(parallel).convert()
    assert len(content) < 1.1 * len(tf.lite.TFLiteConverter.from_keras_model(plain).convert())


def test_a_scikit_learn_wrapper_takes_a_function_that_makes_the_parallel_model():
    def make(X, y):
        return compiled(parallelize(lambda: net(8, 1)))

    regressor = keras.wrappers.SKLearnRegressor(make, fit_kwargs={"verbose": 0}).fit(X, Y[:, 0])
    assert devices_of(regressor.model_.weights) == {HOST}
    assert_close(regressor.model_.template(X)[:, 0], regressor.predict(X))


def test_a_fit_that_was_replaced_on_the_template_is_refused_and_on_the_parallel_model_is_run():
    parallel, calls = parallelize(mlp), []
    parallel.compile("sgd", "mse")
    parallel.template.fit = calls.append
    with pytest.raises(ValueError, match=r"set `parallel\.fit` instead"):
        parallel.fit(X, Y, verbose=0)
    del parallel.template.fit
    fit = parallel.fit
    parallel.fit = lambda *args, **kwargs: calls.append(1) or fit(*args, **kwargs)
    assert parallel.fit(X, Y, verbose=0).history and calls == [1]
