"""Read from the op rules whether an op works on each position of a sequence by itself."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.ir import symbolic
from replicate.ir.graph import Site
from replicate.ir.placements import Partial, Shard, ShardingSpec
from replicate.ir.symbolic import Length, Shape
from replicate.sharding.op_rules import axes_of
from replicate.sharding.rule_types import Axes, Labels
from replicate.sharding.strategies import Sharding
from replicate.tracing import draws, ops


class Positions(NamedTuple):
    """Where a tensor has the positions. A reshape may have merged their axis with others."""

    axis: int
    outer: Length = 1  # The axis goes through the positions so many times.
    inner: int = 1  # Each has so many entries side by side.

    def lie_as(self, other: "Positions | None") -> bool:
        return other is not None and (self.axis, self.inner) == (other.axis, other.inner)


class ByPosition(NamedTuple):
    """How an op runs on a few positions at a time."""

    inputs: dict[int, Positions]  # The others are needed whole.
    entries: dict[int, int]  # For an input that is a shape, the entry that counts the positions.
    outputs: list[Positions | None]  # None if the op sums over the positions, or takes their mean
    axes: Axes


def forward(
    op: tf.Operation, sharding: Sharding, known: Mapping[int, Positions]
) -> ByPosition | None:
    """Return how the op follows the positions that some of its inputs have, if it can."""
    if not (axes := _axes(op, sharding)):
        return None
    i, own = next(iter(known.items()))
    if op.type == "Reshape":
        moved = _reshaped(own, *(sharding.specs[t.name].shape for t in (op.inputs[0], *op.outputs)))
        return moved and ByPosition({0: own}, {1: moved.axis}, [moved], axes)
    if counts_positions(op, own):
        return ByPosition({0: own}, {}, [own], axes)
    found = i in axes.inputs and _along(op, sharding, axes, axes.inputs[i][own.axis], own)
    return found if found and all(p.lie_as(found.inputs.get(i)) for i, p in known.items()) else None


def backward(op: tf.Operation, sharding: Sharding, wanted: Positions) -> ByPosition | None:
    """Return how the op can make its only output for a few positions at a time, if it can."""
    if not (axes := _axes(op, sharding)) or op.outputs[1:]:
        return None
    if op.type == "Reshape":
        own = _reshaped(
            wanted, *(sharding.specs[t.name].shape for t in (*op.outputs, op.inputs[0]))
        )
        return own and ByPosition({0: own}, {1: wanted.axis}, [wanted], axes)
    if counts_positions(op, wanted):
        return ByPosition({0: wanted}, {}, [wanted], axes)
    return _along(op, sharding, axes, axes.outputs[0][wanted.axis], wanted)


def counts_positions(op: tf.Operation, own: Positions) -> bool:
    """Tell whether a chunk of its result needs only to know where that chunk begins.

    Causal masks are made so: as a band of a matrix, or by adding up one integer.
    """
    if op.type == "MatrixBandPart":
        return own == Positions((op.inputs[0].shape.rank or 0) - 2)
    if op.type != "Cumsum" or op.inputs[0].op.type != "Fill" or op.get_attr("reverse"):
        return False
    axis, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    is_along = axis is not None and rank and own == Positions(int(axis) % rank)
    return bool(is_along) and op.outputs[0].dtype.is_integer


def _axes(op: tf.Operation, sharding: Sharding) -> Axes | None:
    """Return the op's labels, unless something other than those keeps it whole."""
    strategy = sharding.strategies[op.name]
    if strategy.site not in (Site.SLICES, None) or tf_graphs.is_stateful(op):
        return None
    if tf_gradients.is_overridden(op) or not all(map(_is_plain, (*op.inputs, *op.outputs))):
        return None
    # The gradient of an extreme over the batch reads the whole operand.
    if any(spec.placement in (Partial("Max"), Partial("Min")) for spec in strategy.outputs):
        return None
    if ops.is_draw(op):  # Only these let a part be drawn alone.
        is_in_order = op.type in (draws.UNIFORM, draws.BITS)
        if not is_in_order or strategy.outputs[0].placement != Shard():
            return None
        if not draws.Draw.of(op, list(op.inputs)).uses_philox:
            return None
    specs = [sharding.specs[tensor.name] for tensor in op.inputs]
    axes = axes_of(op, specs)
    read = {i: spec for i, spec in enumerate(strategy.outputs) if op.outputs[i].consumers()}
    is_known = axes and (op.type == "Reshape" or _tells_lengths(axes, specs, read))
    return axes if is_known else None


def _tells_lengths(
    axes: Axes, inputs: list[ShardingSpec], outputs: dict[int, ShardingSpec]
) -> bool:
    """Tell whether each open length of a result can be read from an input."""
    labels = {label for own in (*axes.inputs.values(), *axes.entries.values()) for label in own}
    lengths = {length for i in axes.inputs for length in inputs[i].shape or ()}
    return set(axes.regroups.values()) <= {1} and all(
        isinstance(length, int) or label in labels - {None} or length in lengths
        for i, spec in outputs.items()
        for length, label in zip(spec.shape or (), axes.outputs[i], strict=False)
    )


def _is_plain(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is not None and tensor.dtype not in (tf.variant, tf.string)


def _along(
    op: tf.Operation, sharding: Sharding, axes: Axes, label: Hashable | None, like: Positions
) -> ByPosition | None:
    every = [*axes.inputs.values(), *axes.entries.values(), *axes.outputs]
    if label is None or any(list(labels).count(label) > 1 for labels in every):
        return None

    def where(labels: Labels) -> Positions:
        return like._replace(axis=list(labels).index(label))

    inputs = {i: where(labels) for i, labels in axes.inputs.items() if label in labels}
    shapes = {i: sharding.specs[op.inputs[i].name].shape or () for i in inputs}
    inputs = {i: own for i, own in inputs.items() if shapes[i][own.axis] != 1}
    entries = {i: where(labels).axis for i, labels in axes.entries.items() if label in labels}
    outputs = [where(labels) if label in labels else None for labels in axes.outputs]
    if not inputs and not entries:  # The op makes that axis itself, or needs all of it.
        return None
    if None in outputs and (axes.reduction not in ("Mean", "Sum") or op.outputs[1:]):
        return None
    # A table's sparse gradient would become a dense one, which optimizers treat otherwise.
    reads_table = op.type.startswith("Gather") and 0 not in inputs
    if reads_table and op.outputs[0].dtype.is_floating:
        return None
    return ByPosition(inputs, entries, outputs, axes)


def _reshaped(own: Positions, source: Shape | None, target: Shape | None) -> Positions | None:
    """Find the positions in another shape. They must still lie within one axis."""
    if source is None or target is None:
        return None
    count = symbolic.divided(source[own.axis], symbolic.times(own.outer, own.inner))
    behind = symbolic.product([own.inner, *source[own.axis + 1 :]])
    for axis, length in enumerate(target):
        inner = symbolic.divided(behind, symbolic.product(target[axis + 1 :]))
        if count is not None and isinstance(inner, int):
            if outer := symbolic.divided(length, symbolic.times(count, inner)):
                return Positions(axis, outer, inner)
    return None
