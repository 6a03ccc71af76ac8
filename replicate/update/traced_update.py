"""Hold an optimizer's update, traced once and cut into parts that can be actions of a plan."""

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from replicate._compat import tf_graphs, tf_tapes, tf_variables
from replicate.ir.actions import Slot
from replicate.ir.graph import Update, Value
from replicate.lowering import xla
from replicate.lowering.kernels import FunctionCache, Kernel
from replicate.tracing.tensors import small_form
from replicate.update.update_buckets import SHARED, BucketKind, UpdatePart

PREFIX = "update/"  # it sets the update's values apart from the model's


class TracedUpdate:
    def __init__(
        self,
        trace: tf.types.experimental.ConcreteFunction,
        parts: list[UpdatePart],
        state_bytes: Mapping[str, int],
        host: str,
        jit_compile: bool | str,
        cache: FunctionCache,
    ) -> None:
        """`state_bytes` has the sizes of the weights and slots, by their handles' names."""
        self._trace, self._state_bytes, self._host = trace, state_bytes, host
        self._parts = []
        for part in parts:
            device = part.bucket.owner or host
            operations = [trace.graph.get_operation_by_name(n.name) for n in part.subgraph.nodes]
            # XLA reaches only the variables on its own device.
            in_reach = all((bucket.owner or host) == device for bucket in part.buckets)
            is_safe = jit_compile is True or (bool(jit_compile) and xla.is_safe(operations, device))
            compiled = bool({part.bucket, *part.buckets} - {SHARED})
            compiled &= in_reach and is_safe
            # XLA would compile a part that works on some rows again for each number of them.
            compiled &= part.bucket.kind not in (BucketKind.ROWS_SET_ASIDE, BucketKind.TOUCHED_ROWS)
            if compiled:  # Equal parts then share one function.
                for op in operations:
                    tf_graphs.set_device(op, "")
            kernel = Kernel(
                trace.graph, cache, part.subgraph, compiled, True, tf_graphs.is_stateful
            )
            self._parts.append((part, device, kernel))

    def __call__(self, gradients: Sequence[tf.Tensor]) -> None:
        """Run the update by itself, after whatever made the gradients."""
        given = [*gradients, *self._trace.captured_inputs]
        values = dict(zip((t.name for t in self._trace.graph.inputs), given, strict=True))
        for part, device, kernel in self._parts:
            with tf.device(device), tf_tapes.stop_recording():
                results = kernel([values[value.name] for value in part.subgraph.inputs], "update")
            names = (value.name for value in part.subgraph.outputs)
            values.update(zip(names, results, strict=True))

    def on_zeros(self) -> None:
        """Run the update by itself on gradients of zero, so that it can be timed."""
        inputs, zeros = self._trace.graph.inputs, []
        for term in inputs[: len(inputs) - len(self._trace.captured_inputs)]:
            with tf.device(term.device):
                zeros.append(tf.zeros([length or 0 for length in term.shape], term.dtype))
        self(zeros)

    def given(self) -> dict[Slot, tf.Tensor]:
        """Return the variables, and whatever else the optimizer's code captured."""
        captured = self._trace.captured_inputs
        inner = self._trace.graph.inputs[len(self._trace.graph.inputs) - len(captured) :]
        return {
            Slot(PREFIX + placeholder.name, None, self._host): outer
            for placeholder, outer in zip(inner, captured, strict=True)
        }

    def steps(self, gradients: Sequence[Value]) -> dict[Update, Kernel]:
        """Return its parts in order, for a plan in which these values are the gradients' terms."""
        graph, found = self._trace.graph, {}
        values = dict(zip((t.name for t in graph.inputs), gradients, strict=False))

        def value(inner: Value) -> Value:
            name = inner.name
            if inner.is_control:
                return Value.control(PREFIX + name)
            tensor = graph.get_tensor_by_name(name)
            own = Value(PREFIX + name, False, tensor.dtype != tf.resource, None, small_form(tensor))
            return values.get(name, own)

        for part, device, kernel in self._parts:
            inputs = list(map(value, part.subgraph.inputs))
            if part.bucket is SHARED:  # Its ops lie beside their inputs, on several devices.
                inputs = [dataclasses.replace(each, travels=False) for each in inputs]
            outputs = list(map(value, part.subgraph.outputs))
            state = sum(self._state_bytes.get(each.name, 0) for each in part.subgraph.inputs)
            operations = (graph.get_operation_by_name(node.name) for node in part.subgraph.nodes)
            assigns = any(map(tf_variables.written_by, operations))
            found[Update(device, inputs, outputs, state, assigns)] = kernel
        return found
