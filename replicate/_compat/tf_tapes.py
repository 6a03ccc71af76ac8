"""Ask what gradient tapes and forward accumulators follow, and record operations on them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.ops.resource_variable_ops import variable_accessed

from replicate._compat.call_stack import callers
from replicate.util.changes import Scope

stop_recording: Callable[[], Scope] = record.stop_recording


def is_recorded(tensors: Sequence[tf.Tensor]) -> bool:
    """Tell whether an open gradient tape watches any of these."""
    return record.should_record_backprop(list(tensors))


def is_followed(tensors: Sequence[tf.Tensor]) -> bool:
    """Tell whether a tape or a forward accumulator follows any of these tensors."""
    return bool(pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(list(tensors)))


def may_take_higher_orders(tensors: Sequence[tf.Tensor]) -> bool:
    """Tell whether several tapes or accumulators follow them, or a persistent tape."""
    return pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(list(tensors)) > 1


def has_tangent(tensors: Sequence[tf.Tensor]) -> bool:
    """Tell whether a forward accumulator follows any of them."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def is_recording() -> bool:
    return record.could_possibly_record()


def record_for_tapes(
    outputs: list[tf.Tensor], inputs: list[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Record an operation with its backward function.

    `tf.custom_gradient` would also enter it in a global registry, which keeps every graph alive.
    """
    record.record_operation_backprop_only("Replicas", outputs, inputs, backward)


def record_for_accumulators(
    outputs: list[tf.Tensor], inputs: list[tf.Tensor], backward: Callable[..., Any]
) -> None:
    record.record_operation_forwardprop_only("Replicas", outputs, inputs, backward, None)


_SOURCES_IN = {
    ("tensorflow.python.eager.imperative_grad", "imperative_grad"): "sources",
    ("tensorflow.python.ops.gradients_util", "_GradientsHelper"): "xs",
}


def sources_asked_for() -> Sequence[object]:
    """Return the sources of the gradient that is being taken. A variable appears as its handle.

    TensorFlow does not tell a backward function, so they are read from its caller.
    """
    found = (frame.f_locals[_SOURCES_IN[key]] for key, frame in callers() if key in _SOURCES_IN)
    return next(found, ())


def is_transposing_a_function() -> bool:
    """Tell whether a `tf.function`'s backward function is being made for a forward accumulator."""
    building = concrete_function.__name__, "_build_functions_for_outputs"
    return any(frame.f_locals["input_tangents"] for key, frame in callers() if key == building)


def is_vectorizing() -> bool:
    """Tell whether `pfor` will rewrite the ops that are made now, as in `jacobian`."""
    pfor = "tensorflow.python.ops.parallel_for.control_flow_ops", "_pfor_impl"
    return not tf.executing_eagerly() and any(key == pfor for key, _ in callers())


def note_variables_of(graph: tf.Graph) -> None:
    """Tell the open tapes and graphs of the variables that a trace reads in place."""
    for variable in graph._watched_variables:
        variable_accessed(variable)
