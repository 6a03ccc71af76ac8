"""List the nodes that TensorFlow really ran."""

from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager import context


def executed_nodes(step: Callable[[], object]) -> list[tf.compat.v1.NodeDef]:
    """Return the nodes that `step()` ran, as TensorFlow optimised and placed them."""
    context.context().enable_graph_collection()  # `disable_run_metadata` does not stop it
    try:
        step()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.context().disable_graph_collection()
    graphs = [graph for function in functions for graph in function.partition_graphs]
    return [found for graph in graphs for node in graph.node for found in _with_body(node)]


def _with_body(node: tf.compat.v1.NodeDef) -> Iterator[tf.compat.v1.NodeDef]:
    """Yield the node and, if it is a call that was not inlined, its body's nodes on its device."""
    yield node
    pending = [node] if node.op.endswith(("PartitionedCall", "RemoteCall")) else []
    while pending:
        for attribute in pending.pop().attr.values():
            if attribute.func.name and context.context().has_function(attribute.func.name):
                for inner in context.context().get_function_def(attribute.func.name).node_def:
                    pending.append(inner)
                    yield tf.compat.v1.NodeDef(name=inner.name, op=inner.op, device=node.device)
