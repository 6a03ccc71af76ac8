"""Read and edit TensorFlow's graphs and their ops."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph, op_callbacks
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import control_flow_ops, control_flow_util, script_ops
from tensorflow.python.ops import control_flow_v2_func_graphs as control_flow_graphs
from tensorflow.python.ops.handle_data_util import copy_handle_data, get_resource_handle_data

CompositeTensor = tf.__internal__.CompositeTensor
VARIABLE = "variable"
GRADIENT_ATTRIBUTE = "_gradient_op_type"  # It names the gradient function that an op was given.


def is_control_flow(graph: tf.Graph) -> bool:
    return isinstance(graph, control_flow_graphs.ControlFlowFuncGraph)


def function_of(graph: tf.Graph) -> tf.Graph:
    """Return the graph of the function that this one belongs to, as a loop's body may."""
    return function_of(graph.outer_graph) if is_control_flow(graph) else graph


class _OwnGraph(func_graph.FuncGraph):
    """This library traces into it, and not the user."""


def is_within_own(graph: tf.Graph | None) -> bool:
    """Tell whether `new_graph` made the graph, or one that it is traced in."""
    outer = getattr(graph, "outer_graph", None)
    return isinstance(graph, _OwnGraph) or (outer is not None and is_within_own(outer))


def new_graph(name: str) -> tf.Graph:
    """Make a graph that can capture the tensors around it."""
    graph = _OwnGraph(name)
    graph._add_control_dependencies = True  # or its loops and conditionals drop their effects
    return graph


def is_compiling() -> bool:
    """Tell whether a function is being traced for XLA."""
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_tracing(graph: tf.Graph) -> bool:
    return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is graph


def set_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    op._update_input(position, tensor)


def redirect_readers(old: tf.Tensor, new: tf.Tensor) -> None:
    if old is new:
        return
    for reader in old.consumers():
        for position in [i for i, given in enumerate(reader.inputs) if given is old]:
            set_input(reader, position, new)


def pass_constants_in(op: tf.Operation) -> None:
    """Let XLA's constants reach into a loop or a conditional that was not traced for XLA."""
    op._set_attr("_xla_propagate_compile_time_consts", tf.compat.v1.AttrValue(b=True))


def new_variable(like: tf.Tensor) -> tf.Tensor:
    """Return a handle that the graph at hand makes for itself."""
    name = context.anonymous_name()
    return tf.raw_ops.VarHandleOp(dtype=like.dtype, shape=like.shape, shared_name=name)


def handle_data(tensor: tf.Tensor) -> bytes:
    """Return the shape and type of what a variable's handle, or a tensor list, holds."""
    is_handle = tensor.dtype in (tf.resource, tf.variant)
    return get_resource_handle_data(tensor).SerializeToString() if is_handle else b""


def spec_behind(handle: tf.Tensor) -> tf.TensorSpec:
    """Return the shape and type of a handle's variable, in a spec that is named `VARIABLE`."""
    known = get_resource_handle_data(handle).shape_and_type
    shape, dtype = (known[0].shape, known[0].dtype) if known else (None, tf.resource)
    return tf.TensorSpec(shape, dtype, VARIABLE)


def release_capture(placeholder: tf.Tensor) -> None:
    """Have the placeholder's graph let go of what it captured there, if no op reads that."""
    graph = placeholder.graph
    for outer, inner in list(graph.captures):
        if inner is placeholder and not inner.consumers():
            graph.function_captures.pop(id(outer))


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(tf.DeviceSpec.from_string(device))


def add_control_input(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def _called(op: tf.Operation) -> list[Any]:
    names = []
    for attribute in op.op_def.attr:
        if attribute.type in ("func", "list(func)"):
            names += [function.name for function in tf.nest.flatten(op.get_attr(attribute.name))]
    return [function for function in map(op.graph._get_function, names) if function is not None]


def called_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Return the bodies of a loop, a conditional or a function call."""
    for function in _called(op):
        if not hasattr(function, "graph") and not hasattr(function, "rebuilt"):
            with op.graph.as_default():
                function.rebuilt = function_def_to_graph(function.definition)
    return [getattr(function, "graph", None) or function.rebuilt for function in _called(op)]


def copy_of(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """Copy the op, and any functions that it calls, into the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    for function in _called(op):
        graph._add_function_recursive(function)
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    if op.type == "IdentityN":  # a custom gradient's code holds the old graph's tensors
        attributes.pop("_gradient_op_type", None)
    dtypes = [tensor.dtype for tensor in op.outputs]
    made = graph._create_op_internal(op.type, inputs, dtypes, name=op.type, attrs=attributes)
    if op.type.endswith("PartitionedCall"):
        made._gradient_function = op._gradient_function
    for old, new in zip(op.outputs, made.outputs, strict=True):
        new.set_shape(old.shape)
        copy_handle_data(old, new)
    return made


def remade(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """Make an op again in the graph at hand, on inputs of other shapes."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(op.type, inputs, name=op.type, attrs=attributes)


def retyped(op: tf.Operation, inputs: list[tf.Tensor], old: tf.DType, new: tf.DType) -> tf.Tensor:
    """Make an op of one output again, with the `new` type wherever it has the `old` one."""
    wide = tf.compat.v1.AttrValue(type=new.as_datatype_enum)
    attributes = {
        name: wide if value.type == old.as_datatype_enum else value
        for name, value in op.node_def.attr.items()
        if name[0] != "_"
    }
    return op.graph._create_op_internal(op.type, inputs, name=op.type, attrs=attributes).outputs[0]


def is_old_style(op: tf.Operation) -> bool:
    """Tell whether it calls a TensorFlow 1 function, as CTC does. Those know no shapes."""
    return not all(hasattr(function, "graph") for function in _called(op))


def append_to_error(error: BaseException, text: str) -> None:
    if isinstance(error, tf.errors.OpError):
        error._message = f"{error.message}\n\n{text}"
    elif not error.args or isinstance(error.args[0], str):
        error.args = ("\n\n".join([*error.args[:1], text]), *error.args[1:])
    else:  # as `add_note`, which Python 3.10 lacks
        vars(error).setdefault("__notes__", []).append(text)


@contextlib.contextmanager
def rewriting_ops(rewrite: Callable[..., Any]) -> Iterator[None]:
    """Let `rewrite(type, inputs, attrs, outputs, ...)` replace new ops' outputs on this thread."""

    def passing_on(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        made = rewrite(kind, inputs, attrs, outputs, op_name=op_name, graph=graph)
        # TensorFlow hands each callback what the one before it returned, even if that is None.
        return list(outputs) if made is None and graph is not None else made

    op_callbacks.add_op_callback(passing_on)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(passing_on)


def python_function(op: tf.Operation) -> Callable[..., Any]:
    """Return what a `tf.py_function` calls."""
    return script_ops._py_funcs.get(op.get_attr("token").decode())._func


@contextlib.contextmanager
def as_for_xla(graph: tf.Graph) -> Iterator[None]:
    """Have the gradients of loops and conditionals take the form that XLA needs."""
    xla = control_flow_ops.XLAControlFlowContext()
    with graph.as_default():
        xla.Enter()
        try:
            yield
        finally:
            xla.Exit()
