"""Describe what a traced step computes, as text that processes can compare.

Workers whose own code differs would add up their gradients all the same, and never drift apart.
Only the ops that lead to a result count, so one worker may print or write summaries.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.cluster.settings import Setting, shown
from replicate.tracing import ops
from replicate.tracing.descriptions import Describer

_HARMLESS = frozenset("config config_proto container message seed seed2 shared_name token".split())


def of_graph(graph: tf.Graph, variables: Sequence[keras.Variable]) -> list[Setting]:
    handles = {
        id(keras_variables.storage(v).handle): f"variable {i}" for i, v in enumerate(variables)
    }
    given = {
        inner.name: handles.get(id(outer)) or _captured(outer) for outer, inner in graph.captures
    }
    stores = {inner.name for outer, inner in graph.captures if id(outer) in handles}
    changing = (op for op in graph.get_operations() if any(t.name in stores for t in op.inputs))
    return list(_walk(graph, list(filter(ops.writes, changing)), given))


def _captured(tensor: tf.Tensor) -> str:
    return tensor.dtype.name if tensor.dtype in (tf.resource, tf.variant) else shown(tensor.numpy())


def _walk(
    graph: tf.Graph, effects: list[tf.Operation], given: Mapping[str, str], place: str = ""
) -> Iterator[Setting]:
    """Describe each op that leads to a result, after the ops that it reads."""
    inputs = {tensor.name: f"input {i}" for i, tensor in enumerate(graph.inputs)} | dict(given)
    describer, done = Describer(ignores=lambda name: name[0] == "_" or name in _HARMLESS), set()
    roots = [tensor.op for tensor in graph.outputs] + effects
    stack = [(op, False) for op in reversed(roots)]
    while stack:
        op, ready = stack.pop()
        if op.name in done:
            continue
        if not ready:
            stack += [(op, True), *((tensor.op, False) for tensor in reversed(op.inputs))]
            continue
        done.add(op.name)
        description = describer.describe(op)
        where = place or f"the op '{op.name}'"
        if op.type == "Placeholder":
            yield Setting(where, inputs.get(op.outputs[0].name, "an input"))
        elif op.type == "Const":
            yield Setting(where, f"the constant {shown(tf.make_ndarray(op.get_attr('value')))}")
        else:
            checksum = zlib.crc32(repr(description).encode())
            yield Setting(where, f"{op.type} (checksum {checksum:x})")
        for body in ops.bodies(op):
            yield from _walk(body, [], {}, where)
