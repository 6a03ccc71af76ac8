"""Where the work runs."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from benchmarks.busy import Busy
from replicate._compat.tf_profiles import executed_nodes
from tests import models, parts
from tests.parts import X, Y, around, floats, ints, mlp, stack
from tests.rig import (
    DEVICES,
    HOST,
    assert_close,
    count_by_device,
    devices_of,
    ops_by_device,
    pair,
    parallelize,
)


def assert_even(counts):
    assert set(counts) == set(DEVICES[:4]) and len(set(counts.values())) == 1, counts


@pytest.mark.parametrize("loss", ["mse", parts.summed_over_ten])
def test_forward_and_backward_run_on_the_replicas_and_the_update_on_the_host(loss):
    parallel = parallelize(models.cnn)
    parallel.compile("adam", loss, jit_compile=False)
    nodes = executed_nodes(lambda: parallel.train_on_batch(floats(8, 8, 1), Y))
    assert_even(count_by_device(nodes, "Conv2DBackpropFilter"))
    assert_even(count_by_device(nodes, "MatMul"))
    assert set(count_by_device(nodes, "AssignSub", "Sqrt")) == {HOST}


def test_an_overridden_step_is_spread_too():
    parallel = parallelize(parts.OwnSteps)
    parallel.compile("sgd", "mse", jit_compile=False)
    assert_even(ops_by_device(lambda: parallel.train_on_batch(X, Y), "MatMul"))


def test_users_own_tape_keeps_the_placement():
    parallel = parallelize(mlp)

    @tf.function
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(parallel(X, training=True) ** 2)
        return tape.gradient(loss, parallel.trainable_weights)

    assert_even(ops_by_device(gradients, "MatMul"))


def test_replicas_run_at_the_same_time():
    stateful = layers.BatchNormalization(), layers.Dropout(0.1), parts.Bookkeeper()
    parallel = parallelize(lambda: around(*stateful, Busy(0.05), layers.BatchNormalization()))
    parallel.compile("sgd", "mse")
    parallel.train_on_batch(X[:20], Y[:20])
    Busy.peak.clear()
    for _ in range(3):
        parallel.train_on_batch(X[:20], Y[:20])
    assert Busy.peak == {"forward": 4, "backward": 4}


def test_optimizer_and_metric_objects_move_to_the_host():
    optimizer, metric = keras.optimizers.Adam(), keras.metrics.MeanAbsoluteError()
    parallelize(mlp).compile(optimizer, "mse", metrics=[metric])
    assert devices_of(optimizer.variables + metric.variables) == {HOST}


def test_embeddings_are_gathered_on_the_host_with_sparse_gradients():
    parallel = parallelize(
        lambda: stack((5,), layers.Embedding(1000, 4), layers.Dense(3), dtype="int32")
    )
    tokens = ints(1000, 5)
    assert set(ops_by_device(lambda: parallel.predict_on_batch(tokens), "Gather")) >= {HOST}
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(parallel(tokens))
    gradient = tape.gradient(loss, parallel.trainable_weights[0])
    assert gradient.values.shape == (tokens.size, 4) and gradient.values.device.endswith(HOST)


def test_replica_graphs_share_weighted_layers_and_copy_the_others():
    plain, parallel = pair(models.stateless_layers)
    dense, repeat = parallel.template.layers[:2]
    for i, replica in enumerate(parallel.replicas):
        assert replica.get_layer(dense.name) is dense
        assert replica.get_layer(f"repeat_replica_{i}") is not repeat
        assert replica(X).device.endswith(DEVICES[i])
        assert_close(plain(X), replica(X))


@pytest.mark.parametrize("change", ["enable_lora", "quantize"])
def test_variables_made_after_a_first_call_move_to_the_host(change):
    parallel = parallelize(lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(8)]))
    parallel(tf.ones((4, 3)))
    getattr(parallel.layers[0], change)(2 if change == "enable_lora" else "int8")
    parallel(tf.ones((4, 3)))
    assert devices_of(parallel.variables) == {HOST}
