"""Find the derivatives that a plan's backward pass would not give as TensorFlow gives them."""

import functools
from collections.abc import Callable

import tensorflow as tf

from replicate._compat import keras_variables, tf_gradients, tf_tapes
from replicate.tracing import custom_gradients, ops
from replicate.tracing.inputs import Inputs
from replicate.tracing.trace import Trace, Unspreadable


def check(trace: Trace, inputs: Inputs) -> None:
    """Raise `Unspreadable` if the caller's tapes and accumulators may ask for such a derivative."""
    fragile = custom_gradients.lost_under_pfor(trace.operations)
    sources = functools.cache(lambda: _sources(trace, inputs))
    for outer in trace.operations:
        span = trace.op_spans[outer.name]
        for op in ops.within([outer]):
            if found := _obstacle(op, sources, op in fragile):
                subject = f"layer '{span.path}'" if span else "the loss"
                raise Unspreadable(f"{subject} {found[0]}", found[1], in_loss=span is None)


def _obstacle(
    op: tf.Operation, sources: Callable[[], list[tf.Tensor]], is_fragile: bool
) -> tuple[str, str] | None:
    """Return what stands in the way at this op, if anything does, and the way out."""
    if ops.assigns(op) and tf_tapes.may_take_higher_orders(sources()):
        # A Jacobian's own gradient repeats the forward pass, which would read the new value.
        way_out = "assign it outside any function, loop or conditional, and make it a Keras weight"
        return "assigns a variable in place, under nested or persistent tapes", way_out
    if is_fragile and tf_tapes.may_take_higher_orders(sources()):
        problem = "has a custom gradient after a loop or a stateful op, under nested or persistent"
        return f"{problem} tapes", "use a single tape that is not persistent"
    if tf_gradients.has_users_gradient(op):
        if tf_tapes.has_tangent(sources()):
            return "has a custom gradient, which forward mode ignores", "use a `GradientTape`"
        if _gradient_writes(op):
            return "has a custom gradient with side effects", "have it only return gradients"
    elif op.type != "IdentityN" and tf_gradients.gradient_override(op):
        # A tape ignores the override, and `tf.gradients` follows it.
        return f"overrides the gradient of its {op.type} op", "use `tf.custom_gradient`"
    return None


def _sources(trace: Trace, inputs: Inputs) -> list[tf.Tensor]:
    """Return the inputs and the weights. A tape watches a weight only once that has been read."""
    stores = (keras_variables.storage(v) for v, _ in trace.variables.inputs.values())
    # A model that is only being estimated may have no values.
    weights = [store.read_value() for store in stores if store is not None]
    return [*filter(ops.is_differentiable, inputs.tensors), *weights]


def _gradient_writes(op: tf.Operation) -> bool:
    with tf_tapes.stop_recording():
        found = custom_gradients.traced(op)
    return found is not None and any(map(ops.writes, found.graph.get_operations()))
