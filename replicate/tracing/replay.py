"""Make the ops of a traced function again, in the graph at hand."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from replicate._compat import tf_graphs

Remake = Callable[[tf.Operation, list[tf.Tensor]], Sequence[tf.Tensor]]


def replay(graph: tf.Graph, arguments: Sequence[tf.Tensor], remake: Remake) -> list[tf.Tensor]:
    """Call `remake` for each op in turn, with its new inputs, and return the new outputs."""
    values = dict(zip((tensor.name for tensor in graph.inputs), arguments, strict=True))
    for op in graph.get_operations():
        if op.type not in ("NoOp", "Placeholder"):
            made = remake(op, [values[tensor.name] for tensor in op.inputs])
            values.update(zip((tensor.name for tensor in op.outputs), made, strict=False))
    return [values[tensor.name] for tensor in graph.outputs]


def copied(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return tf_graphs.copy_of(op, inputs).outputs
