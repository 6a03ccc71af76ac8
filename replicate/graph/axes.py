"""Find which tensors of a graph have the batch as their first axis.

Shapes are inferred again with a batch size that the template does not use: an axis
that changes follows the batch.
"""

from typing import Any

import keras

from replicate import private
from replicate.graph.program import Axis, Call, Program, Slot

Shape = tuple[int | None, ...]


def declared_batch_size(program: Program) -> int | None:
    firsts = [slot.shape[0] for slot in program.inputs if slot.shape]
    return None if None in firsts or not firsts else firsts[0]


def mark_axes(program: Program) -> None:
    """Set every slot's `axis`, and every call's `needs_whole_batch`."""
    _Marker(program).mark()


class _Marker:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.declared = declared_batch_size(program)
        self.trial = 7 if self.declared != 7 else 11
        self.shapes: dict[Slot, Shape] = {}

    def mark(self) -> None:
        for slot in self.program.inputs:
            self._set(slot, self._assumed(slot))
        unsliceable: set[Slot] = set()
        for call in self.program.calls:
            shapes = self._infer(call)
            for slot, shape in zip(
                call.outputs, shapes or map(self._assumed, call.outputs), strict=True
            ):
                self._set(slot, shape)
            call.needs_whole_batch = bool(call.outputs) and (
                shapes is None
                or any(slot.axis is Axis.NOT_ROWS for slot in call.outputs)
                or all(slot.axis is Axis.NOT_ROWS for slot in call.inputs)
                or any(map(self._has_batch_further_in, call.inputs + call.outputs))
                or not unsliceable.isdisjoint(call.inputs)
            )
            if call.needs_whole_batch:
                unsliceable.update(filter(_may_count_rows, call.outputs))

    def _set(self, slot: Slot, shape: Shape) -> None:
        self.shapes[slot] = shape
        if shape and shape[0] is None:
            slot.axis = Axis.UNKNOWN
        else:
            slot.axis = Axis.ROWS if self._follows_batch(slot, 0) else Axis.NOT_ROWS

    def _follows_batch(self, slot: Slot, axis: int) -> bool:
        shape = self.shapes[slot]
        size = shape[axis] if axis < len(shape) else None
        return size is not None and size % self.trial == 0 and size != slot.spec.shape[axis]

    def _has_batch_further_in(self, slot: Slot) -> bool:
        return any(self._follows_batch(slot, axis) for axis in range(1, len(slot.spec.shape)))

    def _assumed(self, slot: Slot) -> Shape:
        shape = tuple(slot.spec.shape)
        return (self.trial, *shape[1:]) if shape and shape[0] == self.declared else shape

    def _infer(self, call: Call) -> list[Shape] | None:
        """The output shapes for the trial batch; None if only the declared batch works."""
        if call.is_plumbing:
            return [self.shapes[slot] for slot in call.inputs]
        assumed = [self._assumed(slot) for slot in call.outputs]
        only_batch_unknown = all(None not in s.spec.shape[1:] for s in call.inputs + call.outputs)
        if self.declared is None and only_batch_unknown:
            return assumed
        shapes = _output_shapes(call, self.shapes)
        if shapes is None:
            own = {slot: slot.spec.shape for slot in call.inputs}
            return None if self.declared and _output_shapes(call, own) else assumed
        # A layer that gives up on the batch size has not necessarily lost the batch.
        certain = all(None not in self.shapes[slot] for slot in call.inputs)
        return [
            (self.trial, *shape[1:]) if certain and shape[:1] == (None,) else shape
            for shape in shapes
        ]


def _may_count_rows(slot: Slot) -> bool:
    """Whether a value of the whole batch, such as its size, might be wrong for a slice."""
    is_size = len(slot.spec.shape) == 0 and keras.backend.is_int_dtype(slot.spec.dtype)
    return is_size or slot.axis is Axis.UNKNOWN


def _output_shapes(call: Call, shapes: dict[Slot, Any]) -> list[Shape] | None:
    args, kwargs = call.arguments(
        lambda slot: keras.KerasTensor(
            shapes[slot], slot.spec.dtype, sparse=slot.spec.sparse, ragged=slot.spec.ragged
        )
    )
    for name in private.inherited_arguments(call.operation, kwargs):
        del kwargs[name]
    try:
        with private.calling_with({}):
            specs = keras.tree.flatten(call.operation.compute_output_spec(*args, **kwargs))
    except Exception:  # the layer's own code, which may raise anything for a new shape
        return None
    found = [tuple(spec.shape) for spec in specs]
    same_ranks = list(map(len, found)) == [len(slot.spec.shape) for slot in call.outputs]
    return found if same_ranks else None
