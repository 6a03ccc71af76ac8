"""What `_compat` counts on in Keras. After an upgrade, a failure here says what moved."""

import contextlib
import inspect
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config

from replicate._compat import (
    keras_calls,
    keras_graphs,
    keras_loops,
    keras_saving,
    keras_training,
    keras_variables,
)
from tests.rig import KERAS, ON_GPUS, assert_close

layers = keras.layers


def chain():
    return keras.Sequential([keras.Input((2,)), layers.Dense(3, name="a"), layers.ReLU(name="b")])


def ops_of(function, *specs):
    return tf.function(function).get_concrete_function(*specs).graph.get_operations()


def test_graph_is_listed_in_the_order_that_it_runs():
    graph = keras_graphs.functional_of(chain())
    assert [node.operation.name for node in keras_graphs.nodes_in_order(graph)] == ["a", "b"]

    class Own(keras.Sequential):
        def call(self, x):
            return x

    assert keras_graphs.functional_of(Own()) is None


def test_inputs_are_converted_to_what_the_graph_declares():
    graph = keras_graphs.functional_of(chain())
    assert keras_graphs.standardize_inputs(graph, np.ones((1, 2)))[0].dtype == tf.float32
    assert keras_graphs.is_optional(keras.Input((1,), optional=True))
    assert not keras_graphs.is_optional(graph.inputs[0])


def test_layers_are_found_at_any_depth():
    inner = layers.Dense(1)
    assert inner in keras_graphs.layers_in(keras.Sequential([layers.TimeDistributed(inner)]))


def test_operations_are_found_beside_layers():
    x = keras.Input((2,))
    names = {
        op.name for op in keras_graphs.operations_in(keras.Model(x, chain()(keras.ops.exp(x))))
    }
    assert {"a", "b"} < names and any(name.startswith("exp") for name in names)


def test_temporary_nodes_make_a_graph_and_leave_no_trace():
    layer, x, y = layers.ReLU(), keras.Input((2,)), keras.KerasTensor((None, 2))
    with keras_graphs.temporary_nodes() as connect:
        connect(layer, (x,), {}, y)
        model = keras.Model(x, y)
    assert_close([[0.0, 1.0]], model(np.array([[-1.0, 1.0]])).numpy().tolist())
    with pytest.raises(AttributeError, match="never been called"):
        _ = layer.output


def test_masks_and_logits_ride_on_tensors():
    masked = layers.Masking()(tf.constant([[[0.0], [1.0]]]))
    assert keras_calls.get_mask(masked).numpy().tolist() == [[False, True]]
    saturated = tf.constant([[1.0, 0.0]])
    keras_calls.set_logits(saturated, tf.constant([[100.0, 0.0]]))
    assert keras.losses.sparse_categorical_crossentropy(np.array([1]), saturated) == 100
    assert keras_calls.get_logits(keras.activations.softmax(saturated)) is not None


def test_call_arguments_are_inherited():
    class Witness(keras.Layer):
        def call(self, x, training=None):
            self.seen = training, keras_calls.call_arguments()["training"]
            return x

    witness = Witness()
    with keras_calls.calling_with({"training": True}):
        witness(tf.ones(1))
    assert witness.seen == (True, True)
    with keras_calls.calling_with({"training": True}):
        with pytest.raises(KeyError), keras_calls.keeping_call_arguments():
            witness(tf.ones(1), training=False)
            raise KeyError
        assert keras_calls.call_arguments()["training"] is True


def test_scopes_can_be_read():
    with keras.StatelessScope() as scope, keras_calls.autocasting("float16"):
        assert keras_calls.stateless_scope() is scope
        assert keras_calls.autocast_dtype() == "float16"
    assert keras_calls.stateless_scope() is keras_calls.autocast_dtype() is None


def test_a_stateless_loss_is_traced_to_its_layer():
    first, second = layers.ReLU(), layers.ActivityRegularization(l1=1.0)
    with keras.StatelessScope(collect_losses=True) as scope:
        second(tf.ones((1, 1)))
    assert keras_calls.claim_loss([first, second], scope.losses[0]) is second


def test_a_stateful_rnn_can_be_called_with_its_batch_size_open():
    rnn = layers.SimpleRNN(2, stateful=True)
    rnn.build((3, 4, 1))
    with keras_calls.batch_size_unchecked(rnn):
        call = tf.function(rnn.call, autograph=False)
        assert call.get_concrete_function(tf.TensorSpec((None, 4, 1))).output_shapes[1] == 2


def test_batch_norm_takes_given_moments():
    layer, x = layers.BatchNormalization(epsilon=0.0), tf.constant([[1.0], [3.0]])
    with keras_calls.with_moments(layer, lambda *_: (tf.ones(1), tf.ones(1))):
        assert_close(np.array([[0], [2]]), layer(x, training=True))
    assert_close((np.array([2]), np.array([1])), tuple(keras_calls.own_moments(layer, x, None)))


def test_what_keras_chose_and_what_an_optimizer_trains():
    model = chain()
    model.compile("sgd", jit_compile=True)
    assert vars(model)[keras_training.JIT_COMPILE] is True
    assert keras_training.chooses_xla_by_itself(model) == ON_GPUS
    model.optimizer.build(model.weights)
    assert list(map(id, keras_training.variables_trained_by(model.optimizer))) == list(
        map(id, model.weights)
    )


def test_seeds_are_known():
    before = random.getstate()
    assert keras_variables.is_seed(keras_variables.global_seed()) and random.getstate() == before
    assert keras_variables.is_seed(layers.Dropout(0.5).variables[0])


def test_compiled_state():
    model, metric = chain(), keras.metrics.MeanAbsoluteError()
    model.compile("sgd", "mse", metrics=[metric])
    tracker, y = keras_training.loss_tracker(model), tf.ones((1, 3))
    assert set(keras_training.COMPILED_STATE) <= set(vars(model))
    assert keras_training.given_metrics(model) == [metric]
    assert keras_training.loss_as_keras_does(model, None, y, 3 * y, None, True) == 4
    assert (
        keras_training.has_stock_loss(model) and keras_training.compiled_metrics(model) is not None
    )
    model.compile("sgd", "mse")
    assert keras_training.loss_tracker(model) is not tracker


def test_each_outputs_loss_can_be_weighed():
    x = keras.Input((2,))
    model, y = keras.Model(x, [x + 1, x + 2]), [tf.ones((1, 2))] * 2
    model.compile("sgd", ["mse", lambda y, outputs: outputs])
    with keras_training.weighing_output_losses(model, tf.constant(7.0)):
        model.compute_loss(None, y, y)
    assert [metric.count for metric in model.metrics[1:]] == [7, 7]
    assert not keras_training.has_stock_loss(model)


def test_hooks_that_keras_calls():
    for method in keras.Model.fit, keras.Model.evaluate:
        assert "self._maybe_symbolic_build(iterator=" in inspect.getsource(method)
    assert keras_loops.RESUME_EPOCH in inspect.getsource(keras.Model.fit)
    assert chain()._obj_type() == "Sequential"


def test_the_steps_of_a_fit_can_be_seen_and_chosen():
    model, seen = keras.Sequential([keras.Input((1,)), layers.Dense(1)]), []
    model.compile("sgd", "mse", jit_compile=False)

    def see(epochs):
        seen.append((epochs.steps, epochs.is_stream, len(epochs.spec)))
        stack.enter_context(epochs.run_by(lambda: (s for s in epochs.as_keras_does() if s[0] > 9)))

    with (
        contextlib.ExitStack() as stack,
        keras_loops.seeing_epochs(model, see),
        keras_loops.with_last_logs(model, lambda: {"last": 7}),
    ):
        history = model.fit(tf.ones((6, 1)), tf.ones((6, 1)), batch_size=2, verbose=0).history
    assert (seen, history) == ([(3, False, 2)], {"last": [7]})


def test_a_backup_writes_where_it_says(tmp_path):
    backup, calls = keras.callbacks.BackupAndRestore(tmp_path), []
    backup.set_model(chain())
    with keras_loops.around_backups(backup, lambda save: calls.append(save())):
        with keras_loops.backing_up_as(backup, tmp_path / "other.json", 3):
            backup.on_epoch_end(2)
        keras_loops.back_up(backup)
    assert len(calls) == 2 and '"epoch": 3' in (tmp_path / "other.json").read_text()
    assert all(map(tf.io.gfile.exists, keras_loops.backup_paths(backup)))


def test_a_watcher_chooses_its_direction_once():
    stopper = keras.callbacks.EarlyStopping(mode="max")
    keras_loops.choose_direction(stopper)
    assert stopper.monitor_op(2, 1)


def test_which_weights_decay():
    optimizer, dense = keras.optimizers.AdamW(), layers.Dense(1)
    dense.build((1, 1))
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(dense.weights)
    assert [keras_training.decays(optimizer, weight) for weight in dense.weights] == [True, False]


def test_an_optimizer_can_leave_out_the_op_that_joins_all_gradients():
    weights, optimizer = [keras.Variable(1.0), keras.Variable(2.0)], keras.optimizers.SGD()

    def joins():
        ops = ops_of(lambda: optimizer.apply([tf.ones(())] * 2, weights))
        return any(op.type == "IdentityN" for op in ops)

    optimizer.build(weights)
    assert joins()
    with keras_training.without_all_reduce(optimizer):
        assert not joins()


def test_where_keras_takes_a_training_batch():
    shapes = []

    class Noting(keras.Sequential):
        def test_step(self, data):
            shapes.append(data[0].shape[0])
            return {"loss": 0.0}

    model = Noting([keras.Input((2,))])
    model.compile(jit_compile=False)
    model.evaluate(np.ones((3, 2)), np.ones((3, 1)), 2, verbose=0)
    assert (shapes[0] == 2) == keras_loops.TAKES_BATCHES_IN_PYTHON


def test_a_call_sets_no_attribute_but_those_that_are_known():
    layer = keras.layers.Dense(2, activity_regularizer="l2")
    layer.build((None, 2))
    before = dict(vars(layer))
    layer(tf.ones((1, 2)))
    changed = [name for name, value in vars(layer).items() if value is not before.get(name)]
    assert changed and all(map(keras_calls.is_set_by_a_call, changed))


def test_the_code_that_scores_a_model_can_be_reached():
    model, loss = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), lambda y, p: y - p
    model.compile("sgd", loss)
    assert loss in keras_training.given_losses(model) and loss in keras_training.scoring_code(model)


def test_the_earlier_backup_lies_where_it_is_looked_for(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    backup = keras.callbacks.BackupAndRestore(tmp_path, "epoch", True, delete_checkpoint=False)
    model.fit(tf.ones((2, 2)), tf.ones((2, 1)), epochs=2, callbacks=[backup], verbose=0)
    assert all(map(tf.io.gfile.exists, keras_loops.earlier_backup_paths(backup)))


def test_a_layer_can_be_mirrored_under_another_name():
    original, copy = layers.ReLU(max_value=1.0), object.__new__(layers.ReLU)
    original(keras.Input((1,)))
    keras_graphs.mirror(copy, original, "copy")
    assert copy.name == "copy" and copy(tf.constant([[3.0]])) == 1
    with pytest.raises(AttributeError, match="never been called"):
        _ = copy.output
    assert keras_graphs.is_stock(layers.ReLU) and not keras_graphs.is_stock(chain)


def test_a_quantized_layer_is_called_by_another_method():
    dense = layers.Dense(2)
    dense.build((None, 2))
    assert keras_calls.call_method_of(dense) == "call"
    dense.quantize("int8")
    vars(dense)[keras_calls.call_method_of(dense)] = lambda x: x * 7
    assert dense(tf.ones((1, 2)))[0, 0] == 7


def test_a_layer_can_take_any_arguments_as_they_are():
    class Noting(keras.Layer):
        def call(self, x, word):
            self.seen = type(x), word
            return tf.ones(1)

    layer = Noting()
    keras_calls.accept_any_arguments(layer)
    layer(np.ones(1), "word")
    assert layer.seen == (np.ndarray, "word")


def test_a_mask_that_is_set_reaches_the_next_layer():
    x = tf.constant([[[1.0], [3.0]]])
    keras_calls.set_mask(x, tf.constant([[True, False]]))
    assert layers.GlobalAveragePooling1D()(x) == 1


def test_training_is_passed_only_to_a_model_that_takes_it():
    class Plain(keras.Model):
        def call(self, x):
            return x

    x, dropping = tf.ones((1, 99)), keras.Sequential([layers.Dropout(0.5)])
    assert tf.reduce_min(keras_calls.call_as_keras_does(dropping, x, True)) == 0
    assert tf.reduce_min(keras_calls.call_as_keras_does(Plain(), x, True)) == 1


def test_a_model_can_set_the_length_of_its_epochs():
    class Shortened(keras_loops.SeesItsData, keras.Sequential):
        def _agree_on_length(self, own):
            return own - 1

        def _agree_on_seeds(self, own):
            return None

    model, seen = Shortened([keras.Input((1,)), layers.Dense(1)]), []
    model.compile("sgd", "mse", jit_compile=False)
    with keras_loops.seeing_epochs(model, seen.append):
        model.fit(tf.ones((6, 1)), tf.ones((6, 1)), batch_size=2, verbose=0)
    assert isinstance(seen[0], keras_loops.Epochs) and int(model.optimizer.iterations) == 2


def test_savers_can_be_led_to_a_template(tmp_path):
    class Proxy(keras_saving.SavedAsTemplate, keras.Model):
        pass

    proxy, restored = Proxy(), chain()
    vars(proxy)["template"] = chain()
    path = tf.train.Checkpoint(model=proxy).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(model=restored).read(path)
    assert_close(proxy.template.get_weights(), restored.get_weights())
    assert any(map(keras_saving.is_for_tracking, vars(restored)))


def test_op_determinism_rules_out_xla(monkeypatch):
    assert keras_training.allows_xla()
    monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: True)
    assert not keras_training.allows_xla()


def test_a_variable_keeps_its_own_type_while_it_is_cast():
    variable = keras.Variable(1.0)
    with keras_calls.autocasting("float16"):
        assert (variable.dtype, keras_variables.stored_dtype(variable)) == ("float16", "float32")


def test_a_store_takes_any_shape_and_can_be_made_in_any_trace():
    def make(size):
        with tf.init_scope():
            stores.append(keras_variables.new_store("float32"))
        stores[-1].assign(tf.ones(size))

    stores, function = [], tf.function(make)
    function(1), function(2)
    assert stores[-1].numpy().shape == (2,)


def test_a_custom_gradient_hears_of_a_variable_that_is_noted():
    variable, heard = keras.Variable(1.0), []

    @tf.custom_gradient
    def using(x):
        keras_variables.note_access(variable)
        return x, lambda dy, variables=None: (dy, heard.extend(variables) or [None])

    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones(()))
        y = using(x)
    tape.gradient(y, x)
    assert heard[0] is variable.value


def test_a_variable_can_be_made_in_a_trace_that_is_not_repeated():
    made = []

    @tf.function
    def function():
        with keras_variables.created_at_once():
            made.append(keras.Variable("ones", ()))
        return made[0] * 2

    assert function() == 2 and len(made) == 1


def test_a_variable_can_work_on_a_copy():
    variable = keras.Variable(1.0)
    with keras_variables.stored_in([(variable, keras_variables.copy_of(variable))]):
        assert variable.assign_add(1.0) == 2
    assert variable.numpy() == 1


def test_an_optimizers_config_can_leave_out_its_schedule():
    schedule = keras.optimizers.schedules.LearningRateSchedule()
    config = keras_training.config_with_constant_rate(keras.optimizers.Adam(schedule, amsgrad=True))
    assert config["amsgrad"] and config["learning_rate"] == 1


def test_data_is_batched_as_fit_does():
    assert [len(x) for x, _ in keras_loops.dataset_of(np.ones((5, 2)), np.ones(5), 2)] == [2, 2, 1]


def test_an_optimizer_can_update_some_rows_in_other_storage():
    table, optimizer = keras.Variable(np.ones((4, 2), "f")), keras.optimizers.SGD(1.0, 0.5)
    optimizer.build([table])
    pairs = [(own, keras_variables.for_some_rows(own)) for own in (table, *optimizer.momentums)]
    for _, few in pairs:
        few.assign([[1.0, 1.0]])
    with keras_variables.stored_in(pairs):
        optimizer.update_step(tf.ones((1, 2)), pairs[0][1], 1.0)
    assert pairs[0][1].numpy().tolist() == [[0.5, 0.5]] and table.numpy().min() == 1


def test_a_new_variables_initializer_can_be_found():
    found, ones = [], keras.initializers.Ones()

    def create(usual, **options):
        found.append(keras_variables.initialized_by(options["initial_value"]))
        return usual(**options)

    with tf.variable_creator_scope(create):
        variable, _ = keras.Variable(ones, (2,)), tf.Variable(lambda: 1.0)
    assert found[0][0] is variable and found[0][1] is ones and found[1] == (None, None)


def test_what_is_assigned_can_be_converted_our_way():
    variable = keras.Variable(1.0)
    with keras_variables.converting_by(variable, lambda usual, x, dtype: usual(2 * x, dtype)):
        variable.assign(3)
    assert variable.numpy() == 6


def test_a_variable_can_be_filled_at_its_first_use():
    read, assigned = tf.Variable(0.0), tf.Variable(0.0)
    keras_variables.fill_at_first_use(read, lambda: 2.0)
    keras_variables.fill_at_first_use(assigned, pytest.fail)
    assigned.assign(tf.constant(3.0))
    assert read * assigned == 6 and type(read) is type(assigned) is type(tf.Variable(0.0))


def test_a_model_tells_of_its_strategy():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = chain()
    assert keras_training.strategy_of(model) and not keras_training.strategy_of(chain())


def test_a_metric_of_the_users_own_is_found_and_a_step_can_be_made_to_trace():
    model, own = chain(), lambda y, predicted: predicted
    model.compile("sgd", "mse", metrics=["mae", own], run_eagerly=True)
    assert keras_training.metric_code(model) == [own]
    with keras_training.running_in_graphs(model):
        assert not model.run_eagerly
    assert model.run_eagerly


def test_a_rematerialized_layer_says_so():
    with keras.RematScope(mode="full"):
        layer = layers.Dense(1)
    assert keras_calls.is_rematerialized(layer) and not keras_calls.is_rematerialized(chain())


def test_an_optimizer_can_be_taken_back_to_before_its_build(tmp_path):
    optimizer, first, second = keras.optimizers.Adam(0.5), chain().weights, chain().weights[:1]
    unbuild = keras_training.unbuilder(optimizer)
    optimizer.build(first)
    assert len(optimizer.variables) == 6
    unbuild()
    assert not optimizer.built and len(optimizer.variables) == 2
    optimizer.apply([tf.ones((2, 3))], second)
    assert len(optimizer.variables) == 4
    tf.train.Checkpoint(optimizer=optimizer).write(str(tmp_path / "saved"))


@pytest.mark.skipif(KERAS >= (3, 16), reason="Keras's shuffle has a seed of its own")
def test_keras_shuffle_can_be_given_seeds():
    def order(seed):
        class Noting(keras.Sequential):
            def train_step(self, data):
                seen.extend(data.numpy()[:, 0])
                return {"loss": 0.0}

        model, seen = Noting([layers.Identity()]), []
        model.compile(run_eagerly=True)
        with keras_loops.seeing_epochs(model, lambda epochs: epochs.shuffle_by(iter([seed] * 9))):
            model.fit(np.arange(20.0)[:, None], verbose=0)
        return seen

    assert order(1) == order(1) != order(2)


def test_a_call_can_be_told_from_the_code_around_it():
    seen = []
    layers.Lambda(lambda x: seen.append(keras_calls.is_in_call()) or x)(tf.ones(1))
    assert seen == [True] and not keras_calls.is_in_call()


def test_a_variable_of_no_model_has_its_value_under_a_stateless_scope():
    with keras.StatelessScope():
        variable = keras_variables.of_no_model(np.array([1, 2]), "own")
        assert list(keras_variables.storage(variable).numpy()) == [1, 2]
