"""The host's work after the backward pass: add the replicas' gradients, and apply them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from replicate import private
from replicate.runtime import ops
from replicate.runtime.tracing import Traced
from replicate.runtime.values import tensors_in

# A smaller model's update is too short to repay compiling it.
_MIN_WEIGHTS = 1_000_000


class CompiledUpdate:
    """`optimizer.apply`, with the sum and the update fused by XLA into one pass over memory."""

    def __init__(self, optimizer: keras.Optimizer, host: str, jit_compile: bool | str) -> None:
        self._optimizer, self._host, self._jit_compile = optimizer, host, jit_compile
        self._apply = optimizer.apply
        self._traces: dict[Any, Traced] = {}

    def __call__(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        grads, variables = list(grads), list(trainable_variables or [])
        if variables and not self._optimizer.built:
            with keras.name_scope(self._optimizer.name, caller=self._optimizer):
                self._optimizer.build(variables)
            self._optimizer.built = True
        if not self._worth_tracing(grads, variables):
            return self._apply(grads, trainable_variables and variables)
        parts = [_summands(gradient) for gradient in grads]
        specs = [tf.TensorSpec(_any_rows(t, parts), t.dtype) for t in tensors_in(parts)]
        key = tuple(map(id, variables)), tuple(specs), tuple(len(part or ()) for part in parts)
        if key not in self._traces:
            self._traces[key] = Traced(lambda given: self._update(given, variables), parts, specs)
        traced = self._traces[key]
        traced(parts, self._jit_compile is True or ops.gains_from_xla(traced.ops, self._host))

    def _worth_tracing(self, grads: list[Any], variables: list[Any]) -> bool:
        # XLA reaches only the variables on its own device.
        if not self._jit_compile or not variables or not all(map(self._is_on_host, variables)):
            return False
        weights = sum(math.prod(variable.shape) for variable in variables)
        return self._jit_compile is True or weights >= _MIN_WEIGHTS

    def _is_on_host(self, variable: Any) -> bool:
        return isinstance(variable, keras.Variable) and private.storage(variable).device.endswith(
            self._host
        )

    def _update(self, parts: list[Any], variables: list[Any]) -> None:
        grads = [_gradient(part, v) for part, v in zip(parts, variables, strict=True)]
        self._apply(grads, variables)


def _summands(gradient: Any) -> Any:
    """Undo the gradient's last sum, so that it can be made again inside the compiled update."""
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        return {"values": gradient.values, "indices": gradient.indices}
    if tf.is_symbolic_tensor(gradient) and gradient.op.type == "AddN":
        return list(gradient.op.inputs)
    return [gradient]


def _any_rows(tensor: Any, parts: list[Any]) -> Any:
    sparse = (part for part in parts if isinstance(part, dict))
    looked_up = any(tensor is own for part in sparse for own in part.values())
    return [None, *tensor.shape[1:]] if looked_up else tensor.shape


def _gradient(part: Any, variable: Any) -> Any:
    if isinstance(part, dict):
        return tf.IndexedSlices(part["values"], part["indices"], tf.constant(tuple(variable.shape)))
    return None if part is None else tf.add_n(part)
