"""Cut a traced update into buckets. A bucket works on one section's weights, on one owner.

What the buckets share is read from the ops, like all else. So the step's counter advances once, and
a global norm holds every bucket up, whichever optimizer made them.
"""

import dataclasses
import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

import tensorflow as tf

from replicate._compat import tf_graphs, tf_variables
from replicate.ir.graph import Group, Node, Site, Subgraph, Value
from replicate.plan.subgraphs import make_steps
from replicate.tracing.tensors import tensors_named


class BucketKind(enum.Enum):
    WEIGHTS = enum.auto()
    SHARED = enum.auto()  # what all the others have in common, on the host
    # These are the parts of a table's update. See `table_update`.
    ROWS_SET_ASIDE = enum.auto()
    WHOLE_TABLE = enum.auto()
    TOUCHED_ROWS = enum.auto()


class Bucket(NamedTuple):
    owner: str
    section: int | None = None
    kind: BucketKind = BucketKind.WEIGHTS


SHARED = Bucket("", kind=BucketKind.SHARED)


@dataclasses.dataclass
class UpdatePart:
    """Ops that run together. They reach the variables of the `buckets`."""

    bucket: Bucket
    buckets: set[Bucket]
    subgraph: Subgraph


def cut(
    graph: tf.Graph, given: Mapping[str, Bucket], gradients: Collection[str]
) -> list[UpdatePart]:
    """Return the update's parts in order.

    `given` has the buckets of the gradients and variables, by their placeholders, and of any
    other tensor that must be made in a certain one.
    """
    operations = [op for op in graph.get_operations() if op.type != "Placeholder"]
    _read_once(operations, given)
    buckets, rounds = dict(given), dict[str, tuple[int, Bucket | None]]()
    values: dict[str, Value] = {}
    groups: dict[tuple[int, Bucket], Group] = {}
    nodes, late = [], {name.partition(":")[0] for name in gradients}
    for op in operations:
        bucket = inherited = _bucket_of(op, buckets)
        earlier = [tensor.op for tensor in op.inputs] + op.control_inputs
        if any(other.name in late for other in earlier):
            late.add(op.name)
        elif bucket and bucket.kind is BucketKind.TOUCHED_ROWS:  # It needs no gradient.
            kind = BucketKind.ROWS_SET_ASIDE if _picks_rows(op) else BucketKind.WHOLE_TABLE
            bucket = bucket._replace(kind=kind)
        before = (rounds.get(other.name, (0, bucket)) for other in earlier)
        turn = max((at + (of not in (bucket, None)) for at, of in before), default=0)
        # A write waits for the step's checks, and the reads before it must not wait with it.
        turn = max(turn, bool(tf_variables.written_by(op)))
        group = None
        if bucket and inherited:
            turn += (turn + (bucket is not SHARED)) % 2  # the buckets take the odd turns
            group = groups.setdefault((turn, bucket), Group(Site.HOST))
            if bucket is not SHARED or any(tensor.name in buckets for tensor in op.inputs):
                buckets.update(dict.fromkeys((tensor.name for tensor in op.outputs), inherited))
        else:  # it runs where each bucket does, which then has no need to wait for the host
            tf_graphs.set_device(op, "")
        # What is repeated comes after its inputs, wherever it runs.
        rounds[op.name] = turn, bucket
        read = [values.setdefault(tensor.name, Value(tensor.name)) for tensor in op.inputs]
        read += [values.setdefault(o.name, Value.control(o.name)) for o in op.control_inputs]
        made = [values.setdefault(tensor.name, Value(tensor.name)) for tensor in op.outputs]
        made.append(values.setdefault(op.name, Value.control(op.name)))
        nodes.append(Node(op.name, read, made, group))
    effects = {n for n, op in zip(nodes, operations, strict=True) if tf_graphs.is_stateful(op)}
    op_spans = {group: bucket for (_, bucket), group in groups.items()}
    subgraphs = (step for step in make_steps(nodes, [], effects) if isinstance(step, Subgraph))
    return [_part(graph, subgraph, op_spans[subgraph.group], given) for subgraph in subgraphs]


def _picks_rows(op: tf.Operation) -> bool:
    """Tell whether the op serves only to set rows aside. Their number differs from step to step."""
    readers = [reader for tensor in op.outputs for reader in tensor.consumers()]
    return op.type in ("GatherV2", "Unique") or (bool(readers) and all(map(_picks_rows, readers)))


def _bucket_of(op: tf.Operation, buckets: Mapping[str, Bucket]) -> Bucket | None:
    """Return the op's bucket, or None for arithmetic on the step's own numbers.

    Each bucket repeats that.
    """
    if op.outputs and op.outputs[0].name in buckets:
        return buckets[op.outputs[0].name]
    if handles := [tensor for tensor in op.inputs if tensor.dtype == tf.resource]:
        found = {buckets.get(tensor.name, SHARED) for tensor in handles}
    else:
        found = {buckets[tensor.name] for tensor in op.inputs if tensor.name in buckets}
        found = found - {SHARED} or found
    if len(found) == 1:
        return found.pop()
    return SHARED if found or tf_graphs.is_stateful(op) else None


def _read_once(operations: list[tf.Operation], given: Mapping[str, Bucket]) -> None:
    """Have the readers of a shared variable use one reading.

    An optimizer reads its counter for each weight, and every reading would travel.
    """
    first: dict[tuple[str, ...], tf.Tensor] = {}
    for op in operations:
        for i, tensor in enumerate(list(op.inputs)):
            read = tensor.op
            if read.type == "ReadVariableOp" and read.inputs[0].name not in given:
                key = read.inputs[0].name, *(earlier.name for earlier in read.control_inputs)
                if first.setdefault(key, tensor) is not tensor:
                    tf_graphs.set_input(op, i, first[key])


def _part(
    graph: tf.Graph, subgraph: Subgraph, bucket: Bucket, given: Mapping[str, Bucket]
) -> UpdatePart:
    handles = (t for t in tensors_named(graph, subgraph.inputs) if t.dtype == tf.resource)
    return UpdatePart(bucket, {given.get(handle.name, SHARED) for handle in handles}, subgraph)
