"""Make a function from part of a graph, and change what a traced function is fed or runs."""

import contextlib
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph

from replicate._compat import tf_graphs
from replicate._compat.tf_gradients import set_gradient
from replicate._compat.tf_isolation import isolated
from replicate._compat.tf_tapes import is_transposing_a_function

_OWN_PYTHON = "_replicate_own_python"


def compiles(function: tf.types.experimental.PolymorphicFunction) -> bool:
    return bool(function._jit_compile)


def is_compiled_call(op: tf.Operation) -> bool:
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


class _PartOfGraph:
    """This object shows some of a graph's ops as if they were a whole graph."""

    __class__ = func_graph.FuncGraph

    def __init__(self, graph: tf.Graph, operations: list[tf.Operation], **own: object) -> None:
        vars(self).update(own, _whole=graph, get_operations=operations.copy)

    def __getattr__(self, name: str) -> object:
        return getattr(self._whole, name)


_serials = itertools.count()
_OWN_COMPILED = "compiled_call"  # the name of each graph that `call_compiled` traces


def function_of(
    graph: tf.Graph,
    operations: list[tf.Operation],
    inputs: list[tf.Tensor],
    outputs: list[tf.Tensor],
    effects: list[tf.Operation],
    compiled: bool,
    inlined: bool,
    label: str = "",
    constants: Sequence[tuple[int, int]] = (),
) -> Callable[..., Sequence[tf.Tensor]]:
    """Make a function of those ops of the graph, with no second trace.

    Errors show the `label`. `constants` has the positions of int32 inputs that are known, with
    their values. Only a function that is neither compiled nor inlined takes those.
    """
    names = {op.name for op in operations}
    neighbours = {f"loc:@{name}".encode() for name in (*names, *(t.op.name for t in inputs))}
    for op in operations:
        # Tied to an op that is not here, it would share a device with its twins in other calls.
        if not neighbours.issuperset(op.colocation_groups()):
            op._clear_attr("_class")
        if any(earlier.name not in names for earlier in op.control_inputs):
            kept = [earlier for earlier in op.control_inputs if earlier.name in names]
            op._remove_all_control_inputs()
            op._add_control_inputs(kept)
    part = _PartOfGraph(graph, operations, inputs=inputs, outputs=outputs, control_outputs=effects)
    attributes = {} if inlined else {"_noinline": True}
    attributes |= {"_XlaMustCompile": True} if compiled else {}
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in outputs)
    kind = atomic_function.function_type_lib.FunctionType(
        [], return_annotation=trace_type.from_value(specs)
    )
    function = atomic_function.from_func_graph(f"subgraph_{next(_serials)}", part, attributes, kind)
    follows_a_call = any(tensor.op.type.endswith("PartitionedCall") for tensor in inputs)
    if label or follows_a_call or not (inlined or compiled):
        definition = function.definition
        for argument in definition.arg_attr.values():  # It has the attributes of its tensor's op.
            argument.attr.pop("_XlaMustCompile", None)
        if label or not (inlined or compiled):
            # Or Grappler would make a copy of the function for each call, and optimise each again.
            definition.attr["_nospecialize"].b = True
        if not (inlined or compiled):
            _tell_grappler(definition, inputs, constants)
        if label:
            for node in definition.node_def:
                node.experimental_debug_info.original_node_names[:] = [f"{label}/{node.name}"]
        context.context().remove_function(function.name)
        context.context().add_function_def(definition)

    stand_in = None if inlined or compiled else isolated(function)

    def call(*arguments: tf.Tensor) -> Sequence[tf.Tensor]:
        if tf.executing_eagerly():
            return function.call_flat(*arguments)
        called = stand_in() if stand_in and not tf_graphs.is_compiling() else function
        results = called.call_flat(*arguments)
        if results:
            set_gradient(results[0].op, _expect_no_gradient)
        return results

    return call


def _tell_grappler(
    definition: Any, inputs: list[tf.Tensor], constants: Sequence[tuple[int, int]]
) -> None:
    """Write the inputs' shapes and known values into a function, which Grappler sees alone."""
    for position, tensor in enumerate(inputs):
        if tensor.dtype not in (tf.resource, tf.variant):
            shapes = definition.arg_attr[position].attr["_output_shapes"].list.shape
            del shapes[:]
            shapes.append(tensor.shape.as_proto())
    for position, value in constants:
        name = definition.signature.input_arg[position].name
        for node in definition.node_def:
            node.input[:] = [f"{name}/known:output:0" if n == name else n for n in node.input]
        known = definition.node_def.add(name=f"{name}/known", op="Const")
        known.attr["dtype"].type = tf.int32.as_datatype_enum
        known.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int32))


def _expect_no_gradient(op: tf.Operation, *seeds: Any) -> list[None]:
    """Check that no gradient flows into one of our functions.

    For higher orders, a `tf.function` has a seed for each value that its backward pass reads.

    Ours are zeros, as the gradient of our backward pass goes straight to the sources, unless
    `pfor` has rewritten that pass. Forward mode passes ones, and ignores what comes of them.
    """
    if not is_transposing_a_function():
        problem = (
            "A Jacobian of a `tf.function` that calls a parallel model cannot be differentiated. "
            "Take the Jacobian inside that function, or pass `experimental_use_pfor=False`."
        )
        for seed in seeds:
            if isinstance(seed, tf.Tensor) and (seed.dtype.is_floating or seed.dtype.is_complex):
                check = tf.debugging.Assert(tf.reduce_all(tf.equal(seed, 0)), [problem])
                if not getattr(check.graph, "experimental_acd_manager", None):  # or that keeps it
                    check.graph.control_outputs.append(check)
    return [None] * len(op.inputs)


@contextlib.contextmanager
def replacing_compiled_calls(
    graph: tf.Graph, replace: Callable[[tf.Graph, list[tf.Tensor]], Sequence[tf.Tensor] | None]
) -> Iterator[None]:
    """Let `replace(body, arguments)` give the results of each call of a compiled function.

    That holds in the graph, and in the loops, conditionals and functions that are traced within
    it, unless they are compiled themselves. Where it returns None, the call is made.
    """
    watched: list[tf.Graph] = []

    def watch(own: tf.Graph) -> None:
        def create_op(kind: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            attributes = kwargs.get("attrs") or {}
            if getattr(attributes.get("_XlaMustCompile"), "b", False) and "f" in attributes:
                body = getattr(own._get_function(attributes["f"].func.name), "graph", None)
                is_new = body and body.name != _OWN_COMPILED
                if is_new and (results := replace(body, list(inputs))) is not None:
                    return types.SimpleNamespace(outputs=list(results), _set_attr=lambda *_: None)
            return type(own).create_op(own, kind, inputs, *args, **kwargs)

        own.create_op = create_op
        watched.append(own)

    # TensorFlow tells its callbacks of no function's call, but they see every new graph.
    def note(*_: Any, graph: tf.Graph | None, **__: Any) -> None:
        is_new = isinstance(graph, func_graph.FuncGraph) and graph not in watched
        if is_new and not tf_graphs.is_compiling():
            watch(graph)

    watch(graph)
    try:
        with tf_graphs.rewriting_ops(note):
            yield
    finally:
        for own in watched:
            del own.create_op


def call_compiled(
    computation: Callable[[Sequence[tf.Tensor]], Any], inputs: Sequence[tf.Tensor]
) -> tuple[tf.Operation | None, Any]:
    """Add a call of it under XLA, which no tape sees. Return that op, and the results."""

    def compiled_call(*tensors: tf.Tensor) -> Any:
        return computation(tensors)

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    function = tf.function(compiled_call, jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(*specs)
    outputs = list(concrete.inference_fn.call_flat(*inputs))
    results = concrete.function_type.pack_output(outputs)
    return outputs[0].op if outputs else None, results


def call_apart(
    computation: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]], inputs: Sequence[tf.Tensor]
) -> tuple[tf.Operation, object]:
    """Add a call of it, which no tape sees. Return that op, and what keeps its graphs alive."""
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    function = tf.function(lambda *tensors: computation(tensors), autograph=False)
    concrete = function.get_concrete_function(*specs)
    return concrete.inference_fn.call_flat(*inputs)[0].op, concrete


def run_unordered(op: tf.Operation) -> None:
    """Free a stateful op from `tf.function`'s program order, unless it shares a resource."""
    manager = getattr(op.graph, "experimental_acd_manager", None)
    if manager and op._is_stateful and all(t.dtype != tf.resource for t in op.inputs):
        manager.run_independently(op)


def after_tracing(graph: tf.Graph, then: Callable[[Collection[tf.Operation] | None], None]) -> None:
    """Call `then` with the ops that must run, once the function's outputs are known.

    Where that cannot be had it is given None, and is called sooner.
    """
    manager = getattr(graph, "experimental_acd_manager", None)
    if manager is None:
        return then(None)
    graph._add_scope_exit_callback(
        lambda: then(None if graph.experimental_acd_manager else manager.ops_which_must_run)
    )


def fed_at_each_call(make: Callable[[], tf.Tensor], spec: tf.TensorSpec) -> tf.Tensor:
    """Add an input to the function that is being traced, which its callers know nothing of."""
    return tf.compat.v1.get_default_graph().capture_call_time_value(make, spec)


def run_before_returning(graph: tf.Graph, op: tf.Operation) -> None:
    graph.control_outputs.append(op)


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """Leave unoptimised the calls of functions that this thread makes, or traces, meanwhile."""
    ongoing = context.context()
    before, config = ongoing.function_call_options, ongoing.config
    config.allow_soft_placement = True  # TensorFlow sets this for every function.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    ongoing.function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        ongoing.function_call_options = before


def call_own_python(
    function: Callable[..., object], tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Call this library's own code from a graph, with results of the same types as `tensors`.

    The call has no place in the program's order, and `op_types_in` leaves it out.
    """
    results = tf.numpy_function(function, tensors, [t.dtype for t in tensors], stateful=False)
    results[0].op._set_attr(_OWN_PYTHON, tf.compat.v1.AttrValue(b=True))
    return results


def op_types_in(graph: tf.Graph) -> set[str]:
    """Return the types of the graph's ops, and of those in every function that it may call."""
    inner = (node for own in graph._functions.values() for node in own.definition.node_def)
    operations = graph.get_operations()
    python = [op.node_def for op in operations if op.type == "PyFuncStateless"]
    plain = {op.type for op in operations} - {"PyFuncStateless"}
    return plain | {node.op for node in (*inner, *python) if _OWN_PYTHON not in node.attr}
