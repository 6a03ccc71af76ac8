"""Place the ops of code that names no device: an optimizer's update, or a user's own step."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from replicate._compat import keras_calls, tf_graphs
from replicate.tracing import ops, trace


class BesideInputs:
    """This device function puts an op beside its variable, or else beside its largest input."""

    def __init__(self, host: str) -> None:
        self._host = f"/device:{host}"
        self._outer: dict[tf.Graph, dict[str, tf.Tensor]] = collections.defaultdict(dict)

    def __call__(self, op: tf.Operation) -> str:
        if op.device or op.type in ops.CONTAINERS:
            return op.device or self._host
        sizable = [t for t in op.inputs if t.dtype == tf.resource or t.shape.rank != 0]
        placed = [tensor for tensor in sizable if not _is_made_up(tensor)]
        device = self._device_of(max(placed, key=_weight)) if placed else self._host
        for tensor in filter(_is_made_up, op.inputs if placed else []):
            tf_graphs.set_device(tensor.op, device)
        return device

    def _device_of(self, tensor: tf.Tensor) -> str:
        while tf.is_symbolic_tensor(tensor) and (outer := self._source(tensor)) is not None:
            tensor = outer
        return tensor.device or self._host

    def _source(self, tensor: tf.Tensor) -> tf.Tensor | None:
        """A variable is read where it is, and a conditional sees a tensor through a placeholder."""
        if tensor.op.type == "ReadVariableOp":
            return tensor.op.inputs[0]
        outer = self._outer[tensor.graph]
        if tensor.op.type == "Placeholder" and tensor.name not in outer:
            outer.update((inner.name, given) for given, inner in tensor.graph.captures)
        return outer.get(tensor.name)


class Between(BesideInputs):
    """Work on weights alone stays on their owners. The rest goes to `device`."""

    def __init__(self, host: str, device: str, of_weights: set[tf.Operation]) -> None:
        """`of_weights` has the ops that give weights' gradients. It gains those that follow."""
        super().__init__(host)
        self._of_weights = of_weights
        self._device = f"/device:{device}"
        self.heavy: str | None = None  # the type of the first product

    def __call__(self, op: tf.Operation) -> str:
        if op.device or op.type in ops.CONTAINERS:
            return op.device or self._device
        if ops.is_heavy(op):
            if not keras_calls.in_symbolic_scope():  # as when Keras builds a layer
                self.heavy = self.heavy or op.type
            return self._device
        if op.type in ops.PYTHON or any(t.dtype == tf.string for t in (*op.inputs, *op.outputs)):
            return self._host
        sizable = [t for t in op.inputs if t.shape.rank != 0 and not _is_made_up(t)]
        if any(tensor.dtype == tf.resource for tensor in op.inputs):
            return super().__call__(op)
        if sizable and all(
            t.op in self._of_weights or t.op.type == "ReadVariableOp" for t in sizable
        ):
            self._of_weights.add(op)
            return super().__call__(op)
        return self._device

    def note(
        self,
        kind: str | bytes,
        inputs: object,
        attributes: object,
        outputs: Sequence[tf.Tensor],
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> None:
        """Note an op of eager code. A device scope places those, and not this function."""
        is_product = tf.compat.as_str(kind).startswith(ops.PRODUCTS)
        if is_product and graph is None and not trace.is_inside():
            if outputs[0].device.endswith(self._device):
                self.heavy = self.heavy or tf.compat.as_str(kind)


def _is_made_up(tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Const", "Fill")


def _weight(tensor: tf.Tensor) -> tuple[bool, float]:
    return tensor.dtype == tf.resource, tensor.shape.num_elements() or float("inf")
