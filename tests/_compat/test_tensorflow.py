"""What `_compat` counts on in TensorFlow. After an upgrade, a failure here says what moved."""

import contextlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from replicate._compat import (
    call_stack,
    keras_saving,
    keras_variables,
    tf_datasets,
    tf_devices,
    tf_functions,
    tf_gradients,
    tf_graphs,
    tf_isolation,
    tf_profiles,
    tf_seeds,
    tf_tapes,
    tf_transfers,
    tf_variables,
    tf_xla,
    xla_flags,
)
from replicate.util.devices import full_name
from tests.rig import DEVICES, devices_of, needs_gpus, run_python


def ops_of(function, *specs):
    return tf.function(function).get_concrete_function(*specs).graph.get_operations()


def test_a_moved_variable_is_followed_by_a_function_and_an_optimizer():
    variable, optimizer = keras.Variable([1.0]), keras.optimizers.SGD(1.0, momentum=0.5)
    optimizer.build([variable])
    function = tf.function(lambda: variable * 10).get_concrete_function()
    with tf.device(DEVICES[2]):
        tf_variables.move(keras_variables.storage(variable), "moved", empties=True)
    optimizer.apply([tf.fill([1], 3.0)], [variable])
    assert devices_of([variable]) == {DEVICES[2]} and function() == -20


def test_a_graph_tells_which_variables_it_writes():
    read, written, inner, scratch = (tf.Variable(1.0) for _ in range(4))
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    tf_variables.mark_as_scratch(scratch)

    def step():
        tf.cond(read > 0, lambda: inner.assign(2.0), lambda: read + 0)
        return scratch.assign(written.assign_add(read))

    state = tf_variables.state_in(tf.function(step).get_concrete_function().graph)
    assert [id(handle) for handle, _ in state] == [id(v.handle) for v in (read, written, inner)]
    assert [len(tf_variables.writers(own)) for _, own in state] == [0, 1, 1]
    assert tf_variables.written_by(tf_variables.writers(state[1][1])[0])[0] is state[1][1]
    assert tf_variables.variable_dtype(read.handle) == tf.float32
    assert tf_variables.variable_dtype(table.resource_handle) is None


def test_an_op_can_be_made_again_in_another_type():
    with tf_graphs.new_graph("sum").as_default():
        x = tf.compat.v1.placeholder(tf.float16, [3])
        op = tf.reduce_sum(x).op
        wide = tf_graphs.retyped(op, [tf.cast(x, tf.float32), op.inputs[1]], tf.float16, tf.float32)
    assert (wide.op.type, wide.dtype) == ("Sum", tf.float32)


def test_an_op_can_be_made_again_on_other_shapes_in_a_call_of_its_own():
    with tf_graphs.new_graph("outer").as_default():
        softmax = tf.nn.softmax(tf.compat.v1.placeholder(tf.float32, [2, 3])).op
        call, _function = tf_functions.call_apart(
            lambda given: tf_graphs.remade(softmax, list(given)).outputs, [tf.ones((5, 3))]
        )
    (body,) = tf_graphs.called_graphs(call)
    assert call.outputs[0].shape == (5, 3) and "Softmax" in {
        op.type for op in body.get_operations()
    }


def test_what_the_callers_hold_can_be_found():
    held = {"optimizer": keras.optimizers.SGD()}
    assert call_stack.held_by_callers(keras.optimizers.SGD) == [held["optimizer"]]


def test_an_operation_can_be_put_on_a_tape():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with tf_tapes.stop_recording():
            y = x * 2
        assert tf_tapes.is_recorded([x]) and not tf_tapes.is_recorded([y])
        tf_tapes.record_for_tapes([y], [x], lambda dy: [dy * 5])
    assert tape.gradient(y, x) == 5


def test_part_of_a_graph_becomes_a_function_with_its_gradient():
    with tf_graphs.new_graph("whole").as_default() as graph:
        x, other = (tf.compat.v1.placeholder(tf.float32, []) for _ in range(2))
        middle = tf.exp(x)
        y = tf.square(middle)
        tf_graphs.set_input(y.op, 0, other)
        first = graph.num_operations()
        (slope,) = tf_gradients.gradient_of(y.op, [tf.constant(1.0)])
    operations = [y.op, *graph.get_operations()[first:]]
    for compiled in False, True:
        function = tf_functions.function_of(
            graph, operations, [other], [y, slope], [], compiled, False
        )
        assert function(tf.constant(3.0)) == [9, 6]


def test_effects_inside_a_new_graphs_conditionals_are_kept():
    variable = tf.Variable(0.0)
    with tf_graphs.new_graph("whole").as_default() as graph:
        tf.cond(tf.constant(True), lambda: [variable.assign(1.0)].clear(), lambda: None)
    (branch,) = (op for op in graph.get_operations() if op.type == "If")
    assert tf_graphs.called_graphs(branch)[0].control_outputs
    with tf.GradientTape() as tape:
        tf_tapes.note_variables_of(graph)
    assert tape.watched_variables()[0] is variable


def test_custom_gradients_and_python_code_can_be_told():
    def traced(function):
        ops = ops_of(function, tf.TensorSpec([]))
        return next(op for op in ops if op.type in ("IdentityN", "EagerPyFunc"))

    own = traced(lambda x: tf.custom_gradient(lambda x: ([x, x], lambda *dy: dy[0]))(x))
    again = traced(lambda x: tf.recompute_grad(tf.sin)(x))
    assert tf_gradients.has_users_gradient(own) and tf_gradients.custom_gradient_results(own) == 2
    assert tf_gradients.is_recomputation(again) and not tf_gradients.is_recomputation(own)
    assert tf_gradients.has_custom_gradient(again) and not tf_gradients.has_users_gradient(again)
    callback = traced(lambda x: tf.py_function(lambda x: "seen", [x], tf.string))
    assert tf_graphs.python_function(callback)(0) == "seen"


def test_loops_and_their_state_can_be_seen():
    graphs = []

    def body(x):
        graphs.append(tf.compat.v1.get_default_graph())
        return [x + tf.random.uniform(())]

    ops = ops_of(lambda: tf.while_loop(lambda x: x < 3, body, [0.0]))
    (loop,) = (op for op in ops if op.type == "While")
    inner = [op for graph in tf_graphs.called_graphs(loop) for op in graph.get_operations()]
    assert [op.type for op in inner if tf_graphs.is_stateful(op)] == ["RandomUniform"]
    assert tf_graphs.is_control_flow(graphs[0]) and tf_graphs.function_of(graphs[0]) is loop.graph
    assert not tf_graphs.is_within_own(graphs[0])


def test_each_seeding_can_be_told_from_the_last():
    tf.random.set_seed(3)
    first, seed = tf_seeds.latest_seeding()
    assert seed == 3 and tf_seeds.latest_seeding()[0] is first
    tf.random.set_seed(None)
    assert tf_seeds.latest_seeding()[0] is not first
    *_, draw, _ = ops_of(lambda: tf.random.uniform((), seed=5))
    assert (draw.get_attr("seed"), draw.get_attr("seed2")) == (tf_seeds.OF_THE_OP_ALONE, 5)


@pytest.mark.parametrize("freed", [False, True])
def test_stateful_ops_can_leave_the_programs_order(freed):
    def twice():
        ops = [tf.raw_ops.Timestamp().op for _ in range(2)]
        for op in ops if freed else []:
            tf_functions.run_unordered(op)

    first, second = (op for op in ops_of(twice) if op.type == "Timestamp")
    assert (first in second.control_inputs) != freed


def test_new_outputs_can_be_replaced():
    def rewrite(kind, inputs, attrs, outputs, **_):
        return [inputs[0]] if kind in ("Neg", b"Neg") else None

    def negate(x):
        with tf_graphs.rewriting_ops(rewrite):
            return tf.negative(x)

    assert tf.function(negate)(tf.constant(1.0)) == 1


@pytest.mark.parametrize("error", [ValueError("a"), tf.errors.UnknownError(None, None, "a")])
def test_errors_take_more_text(error):
    tf_graphs.append_to_error(error, "b")
    assert "a\n\nb" in str(error)


def test_nodes_are_collected_during_the_step_alone():
    def executed(function):
        x = tf.ones(2)
        return {node.op for node in tf_profiles.executed_nodes(lambda: tf.function(function)(x))}

    assert "Sin" in executed(lambda x: tf.sin(x))
    tf.function(lambda x: tf.tan(x))(tf.ones(2))
    assert {"Sin", "Tan", "Cos"} & executed(lambda x: tf.cos(x)) == {"Cos"}


def test_a_handle_tells_of_its_variable_and_ops_can_be_placed():
    used = keras.Variable(1.0)
    ((_, handle),) = tf.function(lambda: used + 1).get_concrete_function().graph.captures
    assert tf_graphs.handle_data(handle)
    tf_graphs.set_device(handle.op, "CPU:0")
    assert handle.device == "/device:CPU:0"


def test_an_open_tape_shows():
    with tf.GradientTape():
        assert tf_tapes.is_recording()
    assert not tf_tapes.is_recording()


def test_graphs_for_datasets_and_for_files_can_be_told_from_others(tmp_path):
    seen = []

    def note(x):
        seen.append((tf_datasets.is_in_dataset(), keras_saving.is_exporting()))
        return x

    module = tf.Module()
    module.serve = tf.function(note, [tf.TensorSpec(())], jit_compile=True)
    module.serve(1.0)
    tf.data.Dataset.range(1).map(note)
    tf.saved_model.save(module, str(tmp_path))
    assert seen[:3] == [(False, False), (True, False), (False, True)]
    assert tf_functions.compiles(module.serve) and not tf_functions.compiles(tf.function(note))


def test_the_loops_in_ctc_can_be_looked_into():
    def loss():
        return keras.ops.ctc_loss(tf.ones((1, 1), tf.int32), tf.ones((1, 2, 3)), [1], [2])

    loops = [op for op in ops_of(loss) if op.type == "While"]
    assert loops and all(map(tf_graphs.is_old_style, loops))
    assert all(graph.get_operations() for graph in tf_graphs.called_graphs(loops[0]))


def test_a_callback_comes_when_a_function_is_traced_and_may_add_ops_that_must_run():
    counter, seen = tf.Variable(0.0), []

    def then(effects):
        graph = tf.compat.v1.get_default_graph()
        seen.extend([[op.type for op in effects], len(graph.outputs)])
        tf_functions.run_before_returning(graph, counter.assign_add(10.0, read_value=False))

    @tf.function(autograph=False)
    def function():
        tf_functions.after_tracing(tf.compat.v1.get_default_graph(), then)
        other.assign(1.0, read_value=False)
        return tf.constant(0.0)

    other = tf.Variable(0.0)
    function()
    assert seen == [["AssignVariableOp"], 1] and float(counter) == 10
    tf_functions.after_tracing(tf.Graph(), seen.append)
    assert seen[-1] is None


def test_grappler_keeps_an_op_that_it_is_told_to():
    def names(keep):
        def function(x):
            same = tf.identity(x, "same")
            if keep:
                tf_transfers.keep_from_grappler(same.op)
            return same + 1

        return {node.name for node in tf_profiles.executed_nodes(lambda: tf.function(function)(X))}

    X = tf.ones(2)
    assert "same" in names(True) - names(False)


def test_a_function_can_be_fed_anew_at_each_call():
    values = iter(range(10))
    function = tf.function(
        lambda: tf_functions.fed_at_each_call(
            lambda: tf.constant(next(values)), tf.TensorSpec((), "int32")
        )
    )
    first = int(function())
    assert int(function()) == first + 1


def test_a_datasets_transformations_can_be_read():
    source = tf.data.Dataset.range(2)
    mapped = source.map(tf.square)
    assert tf_datasets.is_prefetched(mapped.prefetch(1)) and not tf_datasets.is_prefetched(mapped)
    assert tf_datasets.inputs_of(mapped) == [source]
    assert "Square" in [op.type for op in tf_datasets.graphs_of(mapped)[0].get_operations()]


def test_tapes_and_accumulators_can_be_told_apart():
    x = tf.constant(1.0)
    assert not tf_tapes.is_followed([x])
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert tf_tapes.is_followed([x]) and not tf_tapes.has_tangent([x])
        assert not tf_tapes.may_take_higher_orders([x])
        with tf.GradientTape() as inner:
            inner.watch(x)
            assert tf_tapes.may_take_higher_orders([x])
    with tf.autodiff.ForwardAccumulator(x, x) as forward:
        with tf_tapes.stop_recording():
            y = x * 2
        tf_tapes.record_for_accumulators([y], [x], lambda dy: [dy * 5])
        assert tf_tapes.is_followed([x]) and tf_tapes.has_tangent([x])
    assert forward.jvp(y) == 5


def test_a_backward_function_learns_how_it_is_called():
    seen = []

    @tf.custom_gradient
    def noting(x):
        def backward(dy):
            seen.append((len(tf_tapes.sources_asked_for()), tf_tapes.is_vectorizing()))
            return dy

        return x + 0, backward

    x = tf.ones(2)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, z = noting(x), tf.function(noting)(x)
    assert seen[0] == (1, False) and z.shape == 2
    tape.gradient(y, [x, y]), tape.jacobian(y, x)
    assert seen[-2:] == [(2, False), (1, True)]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_trace_knows_whether_xla_will_compile_it(jit_compile):
    inner = tf.function(lambda: tf.constant(tf_graphs.is_compiling()))
    assert tf.function(lambda: inner(), jit_compile=jit_compile)() == jit_compile


def test_an_overridden_gradient_has_a_name():
    with tf.Graph().as_default() as graph, graph.gradient_override_map({"Sign": "Identity"}):
        found = [tf_gradients.gradient_override(f(1.0).op) for f in (tf.sign, tf.sin)]
    assert found == ["Identity", ""]


def test_an_op_can_be_copied_onto_other_inputs():
    with tf.Graph().as_default():
        op, other = tf.nn.leaky_relu(tf.ones(3), 0.5).op, tf.zeros(3)
        made = tf_graphs.copy_of(op, [other])
    assert (made.type, made.get_attr("alpha"), made.inputs[0].op) == ("LeakyRelu", 0.5, other.op)


def test_callers_are_listed_from_the_innermost():
    def inner():
        return [name for (_, name), _ in call_stack.callers() if name[0] != "<"]

    assert inner()[:2] == ["inner", "test_callers_are_listed_from_the_innermost"]


def test_one_op_can_be_given_a_gradient_and_an_op_to_wait_for():
    with tf.Graph().as_default() as graph:
        x, other = tf.ones(()), tf.no_op()
        y = tf.sin(x)
        tf_gradients.set_gradient(y.op, lambda op, dy: [tf.constant(5.0)])
        tf_graphs.add_control_input(y.op, other)
        assert tf.get_static_value(tf.gradients(y, x)[0]) == 5 and y.op.control_inputs == [other]
        assert tf_graphs.is_tracing(graph)
    assert not tf_graphs.is_tracing(graph)


def test_ops_can_be_made_as_if_for_xla():
    with tf_graphs.new_graph("whole").as_default() as graph:
        with tf_graphs.as_for_xla(graph):
            assert tf_graphs.is_compiling()
        assert not tf_graphs.is_compiling()


def test_a_backward_function_knows_when_it_is_made_for_forward_mode():
    seen = []

    @tf.custom_gradient
    def noting(x):
        return x + 0, lambda dy: seen.append(tf_tapes.is_transposing_a_function()) or dy

    x = tf.ones(())
    with tf.GradientTape() as tape:
        tape.watch(x)
        tf.function(noting)(x)
    assert seen == [False]
    with tf.autodiff.ForwardAccumulator(x, x):
        tf.function(noting)(x)
    assert seen[-1]


@needs_gpus
def test_a_send_finds_its_receive():
    ends = [full_name(device) for device in ("CPU:0", DEVICES[0])]

    @tf.function(autograph=False)
    def copy(x):
        with tf.device(ends[0]):
            tf_transfers.send(x + 1, "pinned", *ends, pins=True)
        with tf.device(ends[1]):
            return tf_transfers.receive(tf.float32, "pinned", *ends, pins=False) * 2

    assert copy(tf.constant(2.0)) == 6


def test_a_call_of_our_own_python_is_told_from_a_users():
    def ours(x):
        return tf_functions.call_own_python(np.negative, [x])[0]

    def types(function):
        traced = tf.function(function, autograph=False).get_concrete_function(tf.constant(1.0))
        assert traced(tf.constant(1.0)) == -1
        return tf_functions.op_types_in(traced.graph)

    assert "PyFuncStateless" not in types(ours) | types(lambda x: tf.function(ours)(x))
    assert "PyFuncStateless" in types(lambda x: tf.numpy_function(np.negative, [x], x.dtype, False))


@needs_gpus
def test_each_gpu_tells_its_memory():
    assert all(tf_devices.memory_limits()[gpu] >= 2**29 for gpu in DEVICES)


def test_a_call_can_go_without_grappler():
    def has_folded():
        function = tf.function(lambda x: tf.exp(x * 1.0))
        nodes = tf_profiles.executed_nodes(lambda: function(tf.constant(1.0)))
        return "Mul" not in {node.op for node in nodes}

    with tf_functions.without_grappler():
        assert not has_folded()
    assert has_folded()


def test_the_ops_of_called_functions_are_listed():
    inner = tf.function(
        lambda: tf.cond(tf.random.uniform(()) > 0.5, lambda: tf.exp(1.0), lambda: 0.0)
    )
    graph = tf.function(lambda: inner()).get_concrete_function().graph
    assert {"Exp", "RandomUniform"} <= tf_functions.op_types_in(graph)


def test_a_slice_can_take_its_start_at_run_time():
    @tf.function
    def sliced(start):
        with tf_graphs.rewriting_ops(lambda *_, **__: None), tf_xla.dynamic_slices():
            return tf.slice(tf.range(5.0), [start], [2])

    graph = sliced.get_concrete_function(tf.constant(0)).graph
    assert graph.outputs[0].op.inputs[0].op.type == "XlaDynamicSlice"
    assert sliced(tf.constant(3)).numpy().tolist() == [3, 4]


def test_a_compiled_call_is_replaced_in_a_conditional_too_and_its_capture_is_released():
    variable, graph, seen = tf.Variable([3.0]), tf_graphs.new_graph("outer"), []
    compiled = tf.function(lambda x: x * variable, jit_compile=True)

    def replace(body, arguments):
        seen.append(tf_graphs.spec_behind(arguments[1]))
        tf_graphs.release_capture(arguments[1])
        op, results = tf_functions.call_compiled(lambda given: [-given[0]], arguments[:1])
        assert op.get_attr("_XlaMustCompile")
        return results

    with graph.as_default(), tf_functions.replacing_compiled_calls(graph, replace):
        x = tf.compat.v1.placeholder(tf.float32, [1])
        assert "compiled_call" in compiled(x).op.get_attr("f").name and not graph.captures
        tf.cond(x[0] > 0, lambda: compiled(x), lambda: x)
    assert seen == [tf.TensorSpec([1], tf.float32, tf_graphs.VARIABLE)] * 2


def test_gradients_that_are_not_an_ops_own_are_told_apart():
    def traced(x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Sum": "Mean"}):
            tf.reduce_sum(x)
        return tf.nn.silu(x), tf.grad_pass_through(tf.round)(x), tf.reduce_mean(x)

    ops = ops_of(traced, tf.TensorSpec([2]))
    assert [tf_gradients.replaces_gradient(op) for op in ops if op.type == "IdentityN"] == [0, 1]
    assert [tf_gradients.is_overridden(op) for op in ops if op.type in ("Sum", "Mean")] == [1, 0]


def test_an_isolated_function_runs_through_a_remote_call():
    concrete = tf.function(lambda x, n: (x * 2, n + 1)).get_concrete_function(
        tf.ones(2), tf.constant(1)
    )
    stand_in = tf_isolation.isolated(concrete.inference_fn)
    with tf.device(DEVICES[1]):
        outer = tf.function(lambda x, n: list(map(tf.identity, stand_in().call_flat(x, n))))
        results = []
        nodes = tf_profiles.executed_nodes(
            lambda: results.extend(outer(tf.ones(2), tf.constant(4)))
        )
    assert [result.numpy().tolist() for result in results] == [[2, 2], 5]
    assert "RemoteCall" in {node.op for node in nodes}


def test_a_handle_keeps_its_variable_alive():
    handle = keras_variables.new_handle(tf.constant(5.0))
    assert tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="only NVIDIA's cards need these flags")
def test_xlas_flags_can_be_set_late(tmp_path, monkeypatch):
    code = """
        import os, sys, tensorflow as tf
        from replicate._compat import tf_devices, xla_flags
        tf.identity(1.0)
        before = dict(os.environ)
        assert xla_flags.can_be_set() and not tf_devices.is_determined()
        xla_flags.set_flags("XLA_FLAGS", f"--xla_dump_to={sys.argv[1]}/dumps")
        kept = f"--tf_xla_persistent_cache_directory={sys.argv[1]}/kept"
        xla_flags.set_flags("TF_XLA_FLAGS", kept)
        assert before == dict(os.environ)
        tf.function(tf.square, jit_compile=True)(tf.ones(2))
    """
    run_python(code, tmp_path)
    assert list(tmp_path.glob("dumps/*")) and list(tmp_path.glob("kept/*.pb"))
    for text, is_users in ("--other", False), ("--a_word=1", True), ("a/file", True):
        monkeypatch.setenv("XLA_FLAGS", text)
        assert xla_flags.is_set_by_user("XLA_FLAGS", "word") == is_users


def test_a_graph_of_our_own_can_be_edited():
    with tf_graphs.new_graph("own").as_default() as graph:
        old, new = tf.constant(1.0), tf.constant(2.0)
        result, handle = tf.square(old), tf_graphs.new_variable(old)
        tf_graphs.redirect_readers(old, new)
        tf.function(tf.sin, jit_compile=True)(old), tf.function(tf.cos)(old)
    assert tf_graphs.is_within_own(graph) and result.op.inputs[0] is new
    assert tf_graphs.spec_behind(handle).dtype == tf.float32
    calls = [op for op in graph.get_operations() if op.type == "PartitionedCall"]
    assert list(map(tf_functions.is_compiled_call, calls)) == [True, False]


@pytest.mark.parametrize("passes", [False, True])
def test_xlas_constants_reach_into_a_loop_only_if_it_says_so(passes):
    def drawn(length):
        def turn(total):
            return [total + tf.reduce_sum(tf.random.stateless_normal([length], [1, 2])) ** 2]

        (total,) = tf.while_loop(lambda _: True, turn, [0.0], maximum_iterations=2)
        for op in total.graph.get_operations() if passes else []:
            if op.type.endswith("While"):
                tf_graphs.pass_constants_in(op)
        return total

    plain = tf.function(drawn).get_concrete_function(tf.TensorSpec((), tf.int32))
    compiled = tf.function(lambda length: plain(length), jit_compile=True)
    refused = pytest.raises(tf.errors.InvalidArgumentError, match="compile-time constant")
    with contextlib.nullcontext() if passes else refused:
        assert compiled(tf.constant(3)) > 0
