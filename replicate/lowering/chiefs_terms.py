"""Give a cluster's workers the same gradient for work that each of them does whole.

Its kernels need not be deterministic, nor the workers' hardware the same. Adam would make much of
a difference in a gradient that is nearly zero, so all take the chief's.
"""

import tensorflow as tf

from replicate.ir.graph import Move, Way
from replicate.lowering.autodiff import Terms
from replicate.lowering.program import Program
from replicate.tracing import ops
from replicate.tracing.tensors import Gradient

# None of these adds up in an order of its own choosing.
_REPEATABLE = ops.ELEMENTWISE | {"AddN", "Fill", "Pack", "Sign", "Tile", "Unpack", "ZerosLike"}


def agreed(program: Program, terms: Terms) -> Terms:
    """Return the terms, with a broadcast for each of a weight's that could differ."""
    graph, same = program.trace.graph, set[tf.Operation]()

    def from_chief(term: Gradient) -> Gradient:
        if isinstance(term, tf.IndexedSlices):
            return tf.IndexedSlices(from_chief(term.values), term.indices, term.dense_shape)
        if _is_same_everywhere(term, same):
            return term
        moved = program.partitioner.move(Move(Way.BROADCAST), term)
        if term.name in program.parameters:
            program.parameters[moved.name] = program.parameters[term.name]
        return moved

    def is_weight(name: str) -> bool:
        return name in program.parameters or graph.get_tensor_by_name(name).dtype == tf.resource

    with graph.as_default(), tf.device(None):
        return {n: list(map(from_chief, own)) if is_weight(n) else own for n, own in terms.items()}


def _is_same_everywhere(term: tf.Tensor, same: set[tf.Operation]) -> bool:
    """Follow the term back to what is given or exchanged, all of which are placeholders.

    `same` has the ops that are known to give the same, and gains those that are found to.
    """
    seen, pending = set(), [term.op]
    while pending:
        op = pending.pop()
        if op not in seen and op not in same:
            seen.add(op)
            inexact = [tensor for tensor in op.inputs if ops.is_differentiable(tensor)]
            if op.type not in _REPEATABLE and any(t.shape.num_elements() != 1 for t in inexact):
                return False
            pending += [tensor.op for tensor in inexact]
    same |= seen
    return True
