"""Cut a program into pieces: runs of calls that share a device and a set of rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras

from replicate import private
from replicate.graph import kinds
from replicate.graph.program import Axis, Call, Program, Slot, slots_in
from replicate.notices import Notices


@dataclasses.dataclass(eq=False)
class Piece:
    """Runs on its stage's device for each slice or, with no stage, on the host for the batch."""

    calls: list[Call]
    stage: int | None
    inputs: list[Slot] = dataclasses.field(default_factory=list)
    outputs: list[Slot] = dataclasses.field(default_factory=list)
    synchronized: bool = False  # it starts with a batch norm over the whole batch

    @functools.cached_property
    def layers(self) -> list[Any]:
        return list({id(layer): layer for call in self.calls for layer in call.layers}.values())

    @property
    def variables(self) -> list[keras.Variable]:
        found = (v for call in self.calls for v in kinds.variables_of(call.operation))
        return list({id(variable): variable for variable in found}.values())

    @functools.cached_property
    def visits_host(self) -> bool:
        """Whether a layer inside it runs on the host, a slice at a time."""
        return self.stage is not None and any(map(_visits_host, self.calls))


@dataclasses.dataclass
class Plan:
    program: Program
    pieces: list[Piece]

    @functools.cached_property
    def scoring_piece(self) -> Piece | None:
        """The last piece, given all of the model's outputs so that it can take the loss."""
        outputs = slots_in(self.program.outputs)
        if not self.pieces or self.pieces[-1].stage is None:
            return None
        if any(slot.axis is not Axis.ROWS for slot in outputs):
            return None
        last = self.pieces[-1]
        earlier = [slot for slot in outputs if slot not in last.outputs + last.inputs]
        return dataclasses.replace(last, inputs=last.inputs + earlier, outputs=[])


def host_calls(program: Program) -> tuple[list[Call], set[Call]]:
    """The calls to run on the host before all others, and all that see the whole batch."""
    wanted: set[Call] = set()
    feeds_host: set[Slot] = set()
    for call in reversed(program.calls):
        light = not any(layer.weights for layer in call.layers[:1])
        if (
            kinds.belongs_on_host(call.operation, call.kwargs)
            or _touches_strings(call)
            or (light and not feeds_host.isdisjoint(call.outputs))
        ):
            wanted.add(call)
            feeds_host.update(call.inputs)

    first: list[Call] = []
    whole: set[Call] = set()
    ready = set(program.inputs)
    for call in program.calls:
        hoistable = ready.issuperset(call.inputs) and (call in wanted or call.needs_whole_batch)
        splittable = all(slot.axis is not Axis.UNKNOWN for slot in call.outputs)
        must = call.needs_whole_batch or _touches_strings(call)
        if must or (hoistable and splittable):
            whole.add(call)
            # An explicit `training=` reaches the layers after it, so its call keeps its turn.
            if hoistable and not private.inherited_arguments(call.operation, call.kwargs):
                first.append(call)
                ready.update(call.outputs)
    return first, whole


def make_plan(
    program: Program, cuts: Sequence[Call], sync_batch_norm: bool | None, notices: Notices
) -> Plan:
    """`cuts` end stages. `sync_batch_norm` is None when one slice is the whole batch."""
    first, whole = host_calls(program)
    hoisted, last_of_stage = set(first), set(cuts)
    pieces = [Piece(first, None)] if first else []
    stage = 0
    for call in program.calls:
        if call in hoisted:
            continue
        place = None if call in whole else stage
        synchronized = place is not None and _check_synchronized(call, sync_batch_norm)
        if (
            not pieces
            or pieces[-1].stage != place
            or synchronized
            # Apart from their neighbours, so that those can be compiled.
            or (place is not None and _visits_host(call) != _visits_host(pieces[-1].calls[-1]))
        ):
            pieces.append(Piece([], place, synchronized=synchronized))
        pieces[-1].calls.append(call)
        stage += call in last_of_stage
    _connect(pieces, program)
    if sync_batch_norm is not None:
        for call in program.calls:
            _warn_of_differences(call, call in whole, notices)
    return Plan(program, pieces)


def _connect(pieces: list[Piece], program: Program) -> None:
    needed = set(slots_in(program.outputs))
    for piece in reversed(pieces):
        made = dict.fromkeys(slot for call in piece.calls for slot in call.outputs)
        used = dict.fromkeys(slot for call in piece.calls for slot in call.inputs)
        piece.inputs = [slot for slot in used if slot not in made]
        piece.outputs = [slot for slot in made if slot in needed]
        needed.update(piece.inputs)


def _touches_strings(call: Call) -> bool:
    return any(slot.dtype == "string" for slot in call.inputs + call.outputs)


def _visits_host(call: Call) -> bool:
    return kinds.belongs_on_host(call.operation, call.kwargs) or any(
        map(kinds.belongs_on_host, call.layers[1:])
    )


def _check_synchronized(call: Call, sync_batch_norm: bool | None) -> bool:
    """Whether the call is a batch norm that needs the whole batch's statistics."""
    if sync_batch_norm is None:
        return False
    for layer in call.layers:
        if kinds.is_batch_norm(layer) and (sync_batch_norm or layer.synchronized):
            if layer is call.operation:
                return True
            if layer.trainable:
                raise unsynchronizable(layer, call)
    return False


def unsynchronizable(layer: Any, call: Call) -> ValueError:
    return ValueError(
        f"Cannot synchronise the BatchNormalization layer '{layer.name}': it is inside the "
        f"`call` of '{call.path}', where there is no graph to cut. Build that part as a "
        "functional model, freeze the layer, or drop `sync_batch_norm` and `synchronized=True` "
        "to normalise each replica's slice."
    )


def _warn_of_differences(call: Call, whole: bool, notices: Notices) -> None:
    if whole:
        layer = call.operation
        if call.needs_whole_batch and call.layers and not kinds.belongs_on_host(layer):
            if any(len(weight.shape) > 1 for weight in layer.weights):
                notices.warn(
                    f"Layer '{call.path}' runs on the host over the whole batch, because the "
                    "batch is not the first axis of all its tensors, or has a fixed size in its "
                    "code. The result is exact but slow: keep rows first, in any number."
                )
        return
    for layer in call.layers:
        if isinstance(layer, kinds.ROW_MIXERS):
            notices.warn(
                f"Layer '{layer.name}' mixes the rows of a batch, and here mixes only those of "
                "one replica's slice. To mix the whole batch, apply it in the input pipeline."
            )
        elif kinds.pads_to_longest_row(layer):
            notices.warn(
                f"Layer '{layer.name}' pads to the longest row, and inside '{call.path}' sees "
                "only one replica's slice. Give it an `output_sequence_length`."
            )
