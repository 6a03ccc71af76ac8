"""Call the compiled functions that layers hold, such as Keras's grouped convolution, on values.

Left as they are, these fail in two ways. XLA cannot reach a variable on another device. And the
forward function hands its shapes to the backward one, so XLA takes all that leads to the call for
a constant, and compiles again at every step. So the variables are read and assigned outside the
function, and its gradient is a function of its inputs alone.
"""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_variables, tf_functions, tf_gradients, tf_graphs, tf_variables
from replicate.parameters import layer_traits
from replicate.tracing import ops
from replicate.tracing.replay import copied, replay
from replicate.tracing.variables import Variables
from replicate.util.changes import Scope

Computation = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor | None]]

_ASSIGNMENTS = {
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
    "AssignVariableOp": lambda _, new: new,
}
_ON_VALUES = {"Identity", "ReadVariableOp", *_ASSIGNMENTS}


def on_values(graph: tf.Graph, variables: Variables, model: keras.Layer) -> Scope:
    """Rewrite the calls of compiled functions that are traced meanwhile."""

    def variable_behind(handle: tf.Tensor) -> keras.Variable | None:
        outer = next((id(outer) for outer, inner in graph.captures if inner is handle), None)
        known = (*reversed(variables.reads), *layer_traits.variables_of(model))
        stores = ((variable, keras_variables.storage(variable)) for variable in known)
        return next((v for v, own in stores if own is not None and id(own.handle) == outer), None)

    def call(body: tf.Graph, arguments: list[tf.Tensor]) -> Sequence[tf.Tensor] | None:
        inner = list(ops.within(body.get_operations()))
        if any(map(tf_gradients.replaces_gradient, inner)):
            return None  # That gradient's code holds the function's own tensors.
        if not _is_pure_on_values(body):
            return replay(body, arguments, _inlined)
        if any(tensor.dtype == tf.resource for tensor in body.outputs):
            return None
        handles = {i: variable_behind(t) for i, t in enumerate(arguments) if t.dtype == tf.resource}
        values = list(arguments)
        for i, variable in handles.items():
            values[i] = _read(arguments[i], variable, variables)
        written = [i for i in handles if tf_variables.writers(body.inputs[i])]
        results = _call_compiled(functools.partial(_on_values, body, written), values)
        for i, value in zip(written, results[len(body.outputs) :], strict=True):
            _assign(arguments[i], handles[i], value, variables)
        for i in handles:
            tf_graphs.release_capture(arguments[i])
        return results[: len(body.outputs)]

    return tf_functions.replacing_compiled_calls(graph, call)


def _is_pure_on_values(body: tf.Graph) -> bool:
    """Tell whether it would have no state, were each variable a value."""

    def is_pure(op: tf.Operation) -> bool:
        if op.type in ops.CALLS:
            return all(map(_is_pure_on_values, tf_graphs.called_graphs(op)))
        return op.type in _ON_VALUES or ops.only_asserts(op) or not tf_graphs.is_stateful(op)

    return all(map(is_pure, body.get_operations()))


def _inlined(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if op.type in ops.CALLS:
        return replay(tf_graphs.called_graphs(op)[0], inputs, _inlined)
    if ops.only_asserts(op):  # XLA drops these.
        return [tf.ones((), tensor.dtype) for tensor in op.outputs]
    return copied(op, inputs)


def _on_values(body: tf.Graph, written: list[int], values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Return the function's results, and then the new values of the `written` variables."""
    latest: dict[str, tf.Tensor] = {}  # A variable goes by the name of its first value.

    def remake(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if op.type in ops.CALLS:
            return replay(tf_graphs.called_graphs(op)[0], inputs, remake)
        if not op.inputs or op.inputs[0].dtype != tf.resource:
            return _inlined(op, inputs)
        value = latest.get(inputs[0].name, inputs[0])
        if op.type in _ASSIGNMENTS:
            new = _ASSIGNMENTS[op.type](value, inputs[1])
            # As with a real variable, later reads give a gradient to the variable itself.
            through = inputs[0] - tf.stop_gradient(inputs[0]) if new.dtype.is_floating else 0
            latest[inputs[0].name] = tf.stop_gradient(new) + through
            assigned[inputs[0].name] = new
        return inputs if op.type == "Identity" else [value]

    assigned: dict[str, tf.Tensor] = {}
    results = replay(body, values, remake)
    return results + [assigned.get(values[i].name, values[i]) for i in written]


def _read(handle: tf.Tensor, variable: keras.Variable | None, variables: Variables) -> tf.Tensor:
    if variable is not None:
        return tf.convert_to_tensor(variables.get_current_value(variable))
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf_graphs.spec_behind(handle).dtype)


def _assign(
    handle: tf.Tensor, variable: keras.Variable | None, value: tf.Tensor, variables: Variables
) -> None:
    if variable is None:
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    else:
        variables.add_update((variable, value))


def _call_compiled(computation: Computation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Call it under XLA. Its gradient repeats what it needs of it, and so is handed no shape."""
    op, results = tf_functions.call_compiled(computation, inputs)

    def gradient(call: tf.Operation, *seeds: tf.Tensor | None) -> list[tf.Tensor | None]:
        count = len(call.inputs)
        seeded = [i for i, t in enumerate(call.outputs) if seeds[i] is not None and _has_slope(t)]

        def backward(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
            outputs = tf.nest.flatten(computation(tensors[:count]), expand_composites=True)
            outputs = [output for output in outputs if output is not None]
            sources = list(filter(_has_slope, tensors[:count]))
            found = iter(tf.gradients([outputs[i] for i in seeded], sources, tensors[count:]))
            return [next(found) if _has_slope(tensor) else None for tensor in tensors[:count]]

        given = [tf.convert_to_tensor(seeds[i]) for i in seeded]
        return _call_compiled(backward, [*call.inputs, *given]) if given else [None] * count

    if op is not None:
        tf_gradients.set_gradient(op, gradient)
    return results


def _has_slope(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex
