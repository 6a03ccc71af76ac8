"""Call, replace and inspect the gradient functions of ops."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.ops import default_gradient

# Zeros for their further outputs would be worked through at some cost. A tape passes None too.
_TAKE_NONE = ("FusedBatchNorm", "SoftmaxCrossEntropy", "SparseSoftmaxCrossEntropy")


def gradient_of(op: tf.Operation, seeds: Sequence[Any]) -> list[Any]:
    """Apply one op's gradient function, as `tf.gradients` would.

    Each entry of the result is a tensor, an IndexedSlices or None.
    """

    def or_zeros(seed: Any, output: tf.Tensor) -> Any:
        trainable = output.dtype.is_floating or output.dtype.is_complex
        trainable |= output.dtype in (tf.resource, tf.variant)
        if seed is not None or not trainable or op.type.startswith(_TAKE_NONE):
            return seed
        has_zeros = default_gradient.supports_default_grad(output)
        return default_gradient.zeros_like(output) if has_zeros else None

    try:
        function = get_gradient_function(op)
    except LookupError:
        raise LookupError(f"No gradient is defined for the {op.type} op '{op.name}'.") from None
    with op.graph.name_scope(f"gradients/{op.name}_grad"):
        found = function and function(op, *map(or_zeros, seeds, op.outputs))
    return list(found) if isinstance(found, list | tuple) else [found]


def set_gradient(op: tf.Operation, function: Callable[..., list[Any]]) -> None:
    """Give this op alone a gradient function, without entering it in any registry."""
    op._gradient_function = function


def is_overridden(op: tf.Operation) -> bool:
    """Tell whether the op has another gradient than that of its type."""
    return bool(gradient_override(op) or op._gradient_function)


def has_custom_gradient(op: tf.Operation) -> bool:
    return bool(_custom_gradient(op))


def has_users_gradient(op: tf.Operation) -> bool:
    """Tell whether a user wrote the op's custom gradient.

    TensorFlow's own custom gradients are the true ones, by a quicker way.
    """
    found = _custom_gradient(op)
    module = getattr(found.get("grad_fn"), "__module__", None) or ""
    return bool(found) and not module.startswith("tensorflow.")


def replaces_gradient(op: tf.Operation) -> bool:
    """Tell whether the op has a custom gradient, other than one of TensorFlow's activations."""
    found = _custom_gradient(op)
    module = getattr(found.get("grad_fn"), "__module__", None) or ""
    return bool(found) and not module.startswith("tensorflow.python.ops.nn")


def is_recomputation(op: tf.Operation) -> bool:
    """Tell whether `tf.recompute_grad`, or Keras's `remat`, made the op."""
    return "recompute_grad" in getattr(_custom_gradient(op)["grad_fn"], "__qualname__", "")


def custom_gradient_results(op: tf.Operation) -> int:
    """Count the op's inputs that are the function's results. The rest are its arguments."""
    return _custom_gradient(op).get("flat_result_len", 0)


def gradient_override(op: tf.Operation) -> str:
    """Return the name that `gradient_override_map` gave for it, if any."""
    try:
        return op.get_attr("_gradient_op_type").decode()
    except ValueError:  # it has none
        return ""


def _custom_gradient(op: tf.Operation) -> dict[str, Any]:
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return {}
    registered = get_gradient_function(op)
    inner = inspect.getclosurevars(registered).nonlocals.get("tape_grad_fn")
    return dict(inspect.getclosurevars(inner).nonlocals) if inner else {"grad_fn": registered}
