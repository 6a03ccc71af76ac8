"""Compute a slice's terms of a float16 gradient in float32.

One device rounds only the whole batch's gradient. That may be finite where a slice's term would
overflow, as it often is before a batch norm, whose slices' terms cancel.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.ir.graph import Site, Subgraph
from replicate.lowering.program import Program
from replicate.lowering.work import Work
from replicate.tracing import ops
from replicate.tracing.tensors import Gradient

# A larger product stays in float16, on tensor cores, and so does its term on the link.
_MOST_ELEMENTS = 2**16  # of the weight
_MOST_MULTIPLY_ADDS = 2**22  # for one sample

Gradients: TypeAlias = list[Gradient | None]


class WideTerms:
    """The float32 terms of one backward pass."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._by_slice: set[str] = set()  # tensors that differ from slice to slice
        self.names: set[str] = set()  # of the tensors that have such a term
        self.originals: dict[str, tf.Tensor] = {}  # of their float32 copies

    def enter(self, subgraph: Subgraph) -> None:
        """Prepare to go back through the subgraph."""
        self._by_slice = {value.name for value in subgraph.inputs if value.sliced}
        if subgraph.group.site is not Site.SLICES:
            return
        for node in subgraph.nodes:
            if any(value.name in self._by_slice for value in node.inputs):
                self._by_slice.update(value.name for value in node.outputs)

    def of_op(
        self,
        op: tf.Operation,
        seeds: Gradients,
        wanted: Sequence[bool],
        gradient_of: Callable[[tf.Operation, Gradients], Gradients],
    ) -> Gradients:
        """Return the op's terms, in float32 for each input whose term sums over the slice."""
        narrow = [cast(s, tensor.dtype) for s, tensor in zip(seeds, op.outputs, strict=True)]
        wide = [i for i in range(len(op.inputs)) if wanted[i] and self._sums_rows(op, i)]
        if not wide or not _can_retype(op):
            return gradient_of(op, narrow)
        copy = tf_graphs.retyped(op, list(map(self._widened, op.inputs)), tf.float16, tf.float32)
        self.originals[copy.name] = op.outputs[0]
        self.names.update(op.inputs[i].name for i in wide)
        wide_terms = gradient_of(copy.op, [cast(seeds[0], copy.dtype)])
        pairs = enumerate(zip(gradient_of(op, narrow), wide_terms, strict=True))
        return [wide_term if i in wide else term for i, (term, wide_term) in pairs]

    def _sums_rows(self, op: tf.Operation, position: int) -> bool:
        tensor, output = op.inputs[position], op.outputs[0]
        if output.name in self.names:
            return tensor.dtype.is_floating
        is_broadcast = output.name in self._by_slice and tensor.name not in self._by_slice
        if not is_broadcast or tensor.dtype != tf.float16:
            return False
        work = Work(self._program.partitioner.shapes, 1, 1)
        return not ops.is_heavy(op) or (
            work.elements(tensor) <= _MOST_ELEMENTS
            and work.multiply_adds(op) <= _MOST_MULTIPLY_ADDS
        )

    def _widened(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype != tf.float16:
            return tensor
        widened = tf.cast(tensor, tf.float32)
        self.originals[widened.name] = tensor
        return widened


def cast(term: Gradient | None, dtype: tf.DType) -> Gradient | None:
    """Cast a term between float16 and float32. Any other is left as it is."""
    is_other = term is not None and {term.dtype, dtype} == {tf.float16, tf.float32}
    return tf.cast(term, dtype) if is_other else term


def _can_retype(op: tf.Operation) -> bool:
    is_plain = op.type not in ops.CONTAINERS and op.type != "IdentityN" and not op.outputs[1:]
    return is_plain and not tf_graphs.is_stateful(op) and not tf_gradients.is_overridden(op)
