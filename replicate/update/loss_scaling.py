"""Trace an update under loss scaling with no conditional, so that it can be cut and compiled.

Keras skips a step whose gradients are not finite. Here both of its branches run, and each write
changes nothing unless its branch is the one that was taken. XLA folds that choice into the write.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from replicate._compat import tf_graphs, tf_variables
from replicate.tracing import ops
from replicate.tracing.replay import copied, replay
from replicate.tracing.tensors import Gradient
from replicate.update.update_buckets import Bucket

_IFS = ("If", "StatelessIf")
# The last input of each is a change, for which zeros can stand.
_CHANGES = (
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatterAdd",
    "ResourceScatterSub",
)


def is_stock(optimizer: keras.Optimizer) -> bool:
    """Tell whether it is Keras's own loss scaling, around any optimizer."""
    is_changed = "check_finite" in vars(optimizer)
    return type(optimizer) is keras.optimizers.LossScaleOptimizer and not is_changed


def all_finite(grads: Sequence[Gradient | None], buckets: Sequence[Bucket], host: str) -> tf.Tensor:
    """Check each bucket's gradients where they are, so that each owner sends one byte."""
    flags: dict[str, dict[Bucket, list[tf.Tensor]]] = collections.defaultdict(dict)
    for gradient, bucket in zip(grads, buckets, strict=True):
        if gradient is not None:
            values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            with tf.device(bucket.owner):
                flag = tf.reduce_all(tf.math.is_finite(values))
            flags[bucket.owner].setdefault(bucket, []).append(flag)

    def all_of(own: list[tf.Tensor], device: str) -> tf.Tensor:
        with tf.device(device):
            return own[0] if len(own) == 1 else tf.reduce_all(tf.stack(own))

    by_owner = [all_of([all_of(b, on) for b in own.values()], on) for on, own in flags.items()]
    with tf.device(host):
        return tf.reduce_all(tf.stack(by_owner or [True]))


def without_conditionals(apply: Callable[[], None]) -> None:
    """Trace `apply` once, and add its ops to the graph at hand."""
    graph = tf.function(apply, autograph=False).get_concrete_function().graph
    replay(graph, graph.external_captures, functools.partial(_remake, None))


def _remake(
    is_taken: tf.Tensor | None, op: tf.Operation, inputs: list[tf.Tensor]
) -> Sequence[tf.Tensor]:
    with tf.device(op.device or None):
        if op.type in _IFS and _can_run_both(op):
            return _both_branches(is_taken, op, inputs)
        if is_taken is not None and op.type in _CHANGES:
            inputs[-1] = tf.where(is_taken, inputs[-1], tf.zeros((), inputs[-1].dtype))
        elif is_taken is not None and op.type == "AssignVariableOp":
            old = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=inputs[1].dtype)
            inputs[1] = tf.where(is_taken, inputs[1], old)
        return copied(op, inputs)


def _both_branches(
    is_taken: tf.Tensor | None, op: tf.Operation, inputs: list[tf.Tensor]
) -> list[tf.Tensor]:
    choice, results = inputs[0], []
    for branch, own in zip(tf_graphs.called_graphs(op), [choice, ~choice], strict=True):
        own = own if is_taken is None else is_taken & own
        # Or its arithmetic would be done early, and its results held until the choice is made.
        with tf.control_dependencies([own]):
            results.append(replay(branch, inputs[1:], functools.partial(_remake, own)))
    return [tf.where(choice, *pair) for pair in zip(*results, strict=True)]


def _can_run_both(op: tf.Operation, depth: int = 0) -> bool:
    """Tell whether every effect in the conditional can be made to change nothing.

    An inner one that writes weights, as gradient accumulation has, is there to save work.
    """

    def is_harmless(inner: tf.Operation) -> bool:
        if inner.type in _IFS:
            return _can_run_both(inner, depth + 1)
        if tf_variables.written_by(inner):
            is_known = inner.type in (*_CHANGES, "AssignVariableOp")
            return is_known and (not depth or inner.inputs[-1].shape.rank == 0)
        is_pure = inner.type == "ReadVariableOp" or not tf_graphs.is_stateful(inner)
        return is_pure and inner.type not in ops.LOOPS | ops.PYTHON

    branches = tf_graphs.called_graphs(op)
    has_plain_results = all(
        a.shape.is_fully_defined() and a.shape == b.shape and a.dtype != tf.variant
        for a, b in zip(*(branch.outputs for branch in branches), strict=True)
    )
    inside = (inner for branch in branches for inner in branch.get_operations())
    return has_plain_results and all(map(is_harmless, inside))
