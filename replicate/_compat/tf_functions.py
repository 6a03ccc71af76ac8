"""Make a function from part of a graph, and change what a traced function is fed or runs."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph

from replicate._compat.tf_gradients import set_gradient
from replicate._compat.tf_tapes import is_transposing_a_function


def compiles(function: tf.types.experimental.PolymorphicFunction) -> bool:
    return bool(function._jit_compile)


class _PartOfGraph:
    """This object shows some of a graph's ops as if they were a whole graph."""

    __class__ = func_graph.FuncGraph

    def __init__(self, graph: tf.Graph, operations: list[tf.Operation], **own: object) -> None:
        vars(self).update(own, _whole=graph, get_operations=operations.copy)

    def __getattr__(self, name: str) -> object:
        return getattr(self._whole, name)


_serials = itertools.count()


def function_of(
    graph: tf.Graph,
    operations: list[tf.Operation],
    inputs: list[tf.Tensor],
    outputs: list[tf.Tensor],
    effects: list[tf.Operation],
    compiled: bool,
    inlined: bool,
    label: str = "",
) -> Callable[..., Sequence[tf.Tensor]]:
    """Make a function of those ops of the graph, with no second trace. Errors show the `label`."""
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
    if label or not (inlined or compiled):
        definition = function.definition
        # Or Grappler would make a copy of the function for each call, and optimise each again.
        definition.attr["_nospecialize"].b = True
        for node in definition.node_def if label else []:
            node.experimental_debug_info.original_node_names[:] = [f"{label}/{node.name}"]
        context.context().remove_function(function.name)
        context.context().add_function_def(definition)

    def call(*arguments: tf.Tensor) -> Sequence[tf.Tensor]:
        results = function.call_flat(*arguments)
        if results and tf.is_symbolic_tensor(results[0]):
            set_gradient(results[0].op, _expect_no_gradient)
        return results

    return call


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


def op_types_in(graph: tf.Graph) -> set[str]:
    """Return the types of the graph's ops, and of those in every function that it may call."""
    inner = (
        node for function in graph._functions.values() for node in function.definition.node_def
    )
    return {op.type for op in graph.get_operations()} | {node.op for node in inner}
