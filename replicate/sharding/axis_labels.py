"""Apply a rule: find the lengths of an op's axes, and an axis along which to cut it."""

from collections.abc import Callable, Hashable

import tensorflow as tf

from replicate.ir import symbolic
from replicate.ir.graph import Site
from replicate.ir.placements import LOCAL, Partial, Shard, ShardingSpec
from replicate.ir.symbolic import Length, Shape
from replicate.sharding.rule_types import Axes
from replicate.sharding.strategies import AS_IT_IS, WHOLE, Form, OpStrategy, Want, split_axis
from replicate.tracing.static_shapes import is_open, shape_of


class Labelled:
    def __init__(self, op: tf.Operation, specs: list[ShardingSpec], axes: Axes) -> None:
        self._op, self._specs, self._axes = op, specs, axes
        seen: dict[Hashable, list[Length]] = {}
        for i, labels in axes.inputs.items():
            for label, length in zip(labels, specs[i].shape or (), strict=False):
                seen.setdefault(label, []).append(length)
        self._read = {label: _common(found, axes.broadcasts) for label, found in seen.items()}
        for i, labels in axes.entries.items():
            for label, length in zip(labels, self._entries(i), strict=False):
                if length != -1 and label not in axes.regroups:
                    self._read[label] = symbolic.on_one_device(length)
        lengths = {**self._read, **axes.lengths, None: None}
        self.shapes: list[Shape | None] = [
            shape_of(tensor, [lengths.get(label) for label in labels])
            for tensor, labels in zip(op.outputs, axes.outputs, strict=True)
        ]

    def _entries(self, i: int) -> list[Length]:
        entries = self._specs[i].entries
        return [] if entries is None else list(entries.flat)

    def cut(self, can_compute: Callable[[Length], bool]) -> OpStrategy | None:
        """Return a strategy that runs the op on slices, if there is one.

        Inputs that are split already decide along which axis.
        """
        split, whole = list[Hashable | None](), list[Hashable | None]()
        for i, labels in self._axes.inputs.items():
            axis = split_axis(self._op.inputs[i], self._specs[i])
            if axis is not None and axis < len(labels):
                is_split = isinstance(self._specs[i].placement, Shard)
                (split if is_split else whole).append(labels[axis])
        for i, labels in self._axes.entries.items():
            pairs = zip(labels, self._entries(i), strict=False)
            whole += [label for label, length in pairs if symbolic.is_local(length)]
        has_split = any(isinstance(spec.placement, Shard) for spec in self._specs)
        found = [label for label in (split if has_split else whole) if label is not None]
        for label in sorted(found, key=lambda label: label not in self._axes.outputs[0]):
            if strategy := self._along(label, can_compute):
                return strategy
        return None

    def _along(self, label: Hashable, can_compute: Callable[[Length], bool]) -> OpStrategy | None:
        wants = [AS_IT_IS if spec.placement is LOCAL else WHOLE for spec in self._specs]
        blocks = set()
        for i, labels in self._axes.inputs.items():
            if label in labels:
                want = self._split(i, list(labels).index(label), self._read[label], can_compute)
                if want is None or list(labels).count(label) > 1:
                    return None
                if want.form is Form.ROWS:
                    wants[i] = want
                    blocks.add(want.blocks)
        for i, labels in self._axes.entries.items():
            if label in labels:
                position = list(labels).index(label)
                entry = self._entries(i)[position] if self._entries(i) else 0
                if symbolic.is_local(entry):
                    wants[i] = Want(Form.SIZES, position)
                elif entry != -1:
                    return None
        passes = max(blocks, default=1) * self._axes.regroups.get(label, 1)
        if len(blocks) > 1 or passes != int(passes):
            return None
        outputs = self._outputs(label, int(passes))
        return OpStrategy(Site.SLICES, wants, outputs) if outputs else None

    def _split(
        self, i: int, axis: int, common: Length | None, can_compute: Callable[[Length], bool]
    ) -> Want | None:
        tensor, spec = self._op.inputs[i], self._specs[i]
        if isinstance(spec.placement, Shard) and spec.placement.axis == axis:
            return Want(Form.ROWS, axis, spec.placement.blocks)
        length = (spec.shape or ())[axis]
        if length == 1:
            return WHOLE
        if isinstance(length, int) or not is_open(tensor, axis) or tensor.dtype == tf.variant:
            return None
        if spec.placement is LOCAL or common is None or not symbolic.follows_batch(common):
            return None
        # The op would fail unless an unknown length were that of the rows, or else broadcast.
        if symbolic.follows_batch(length) or not self._axes.broadcasts:
            return Want(Form.ROWS, axis)
        return Want(Form.ROWS, axis, stretch=common) if can_compute(common) else None

    def _outputs(self, label: Hashable, blocks: int) -> list[ShardingSpec] | None:
        axes = self._axes
        if not any(label in labels for labels in axes.outputs):
            partial = ShardingSpec(Partial(axes.reduction), self.shapes[0])
            return [partial] if axes.reduction else None
        outputs = []
        for tensor, labels, shape in zip(self._op.outputs, axes.outputs, self.shapes, strict=True):
            if label not in labels:
                outputs.append(ShardingSpec(LOCAL, shape))
                continue
            axis = list(labels).index(label)
            if not shape or not symbolic.follows_batch(shape[axis]) or not is_open(tensor, axis):
                return None
            outputs.append(ShardingSpec(Shard(axis, blocks), shape))
        return outputs


def _common(lengths: list[Length], broadcasts: bool) -> Length | None:
    """Return the one length of the axes that share a label.

    Any unknown one might be a broadcast 1.
    """
    distinct = list(dict.fromkeys(length for length in lengths if length != 1)) or [1]
    fixed = [length for length in distinct if isinstance(length, int)]
    by_row = sorted(
        filter(symbolic.follows_batch, distinct), key=lambda n: len(symbolic.names_in(n))
    )
    sure = fixed + by_row + (distinct if len(distinct) == 1 or not broadcasts else [])
    return sure[0] if sure else None
