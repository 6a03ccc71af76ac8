"""Work out the shapes that a program's tensors have for one size of batch, and run nothing."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from replicate.ir.graph import Node, Step, Subgraph, Way
from replicate.lowering.program import Program
from replicate.lowering.work import Work
from replicate.tracing import ops

_MOST_ENTRIES = 8  # A longer tensor of integers holds data, and not lengths.


class ConcreteShapes:
    """This has TensorFlow infer each subgraph's shapes, for a slice with `own` of the `rows`."""

    def __init__(
        self,
        program: Program,
        steps: Sequence[Step],
        arguments: Mapping[str, tf.TensorShape],
        rows: int,
        own: int,
    ) -> None:
        self._program, self._graph, self._rows, self._own = program, program.trace.graph, rows, own
        self._shapes = dict(arguments)
        # These small integers are known before the step.
        self.constants = {program.trace.total.name: np.int32(rows)}
        self.constants[program.trace.rows.name] = np.int32(own)
        for step in steps:
            if isinstance(step, Subgraph):
                self._infer(step)
            else:
                self._shapes |= {node.outputs[0].name: self._moved(node) for node in step.nodes}

    def of(self, name: str) -> tf.TensorShape:
        """Return the tensor's shape. A length that depends on the data is left open."""
        traced = self._graph.get_tensor_by_name(name).shape
        found = self._shapes.get(name, traced)
        return found.merge_with(traced) if found.is_compatible_with(traced) else traced

    def bytes(self, name: str, sliced: bool) -> int:
        """Return the tensor's size, with a guess for any open length."""
        tensor, shape = self._graph.get_tensor_by_name(name), self.of(name)
        if shape.is_fully_defined() and tensor.dtype != tf.variant:
            return math.prod(shape) * tensor.dtype.size
        own = self._own if sliced else self._rows
        elements = Work(self._program.partitioner.shapes, self._rows, own).elements(tensor)
        return elements * (tf.float32 if tensor.dtype == tf.variant else tensor.dtype).size

    def _moved(self, node: Node) -> tf.TensorShape:
        assert node.move
        (way, axis), shape = node.move, self.of(node.inputs[0].name)
        if way.keeps_shape or not shape.rank or shape[axis] is None:
            return shape
        part, whole = (self._own, self._rows) if way.scatters else (self._rows, self._own)
        length = 1 if way is Way.UNSTACK else -(-shape[axis] * part // whole)
        return tf.TensorShape([*shape[:axis], length, *shape[axis + 1 :]])

    def _infer(self, subgraph: Subgraph) -> None:
        every, loops = self._program.operations(subgraph), self._program.chunk_loops
        operations = [op for op in every if op.name not in loops]  # Their results are reshaped.
        names = [value.name for value in subgraph.inputs if not value.is_control]
        names += [tensor.name for op in every if op.name in loops for tensor in op.outputs]
        definition = tf.compat.v1.GraphDef(versions=self._graph.graph_def_versions)
        if any(op.type in ops.CONTAINERS for op in operations):
            definition.library.CopyFrom(self._library)
        for op in operations:
            node = definition.node.add(name=op.name, op=op.type, attr=op.node_def.attr)
            node.input.extend(tensor.name for tensor in op.inputs)
            node.attr.pop("_class", None)
        with tf.Graph().as_default(), tf.name_scope("given"):
            given = {name: self._stand_in(name) for name in names}
        for node in definition.node:
            node.input[:] = [given[n].name if n in given else n for n in node.input]
        definition.node.extend(tensor.op.node_def for tensor in given.values())
        with tf.Graph().as_default() as scratch:
            tf.graph_util.import_graph_def(definition, name="")
        for op in operations:
            self._shapes |= {
                t.name: t.shape for t in scratch.get_operation_by_name(op.name).outputs
            }
        for value in subgraph.outputs:
            if value.small and value.small[1] == "int32" and len(value.small[0]) < 2:
                known = tf.get_static_value(scratch.get_tensor_by_name(value.name))
                if known is not None and known.size <= _MOST_ENTRIES:
                    self.constants[value.name] = known

    def _stand_in(self, name: str) -> tf.Tensor:
        dtype = self._graph.get_tensor_by_name(name).dtype
        if name in self.constants:
            return tf.constant(self.constants[name], dtype)
        return tf.compat.v1.placeholder(dtype, self.of(name))

    @functools.cached_property
    def _library(self) -> object:
        return self._graph.as_graph_def().library
