"""Describe a whole step as one list of actions."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from replicate.ir.actions import Action, Primitive, Repack, Slot, SlotKind
from replicate.ir.graph import SmallForm, Step, Subgraph
from replicate.ir.layout import Layout
from replicate.ir.parameters import FlatParameter, item_size


@dataclasses.dataclass
class Plan:
    """A plan lists all the devices' actions in one order, where nothing waits for a later one."""

    layout: Layout
    steps: list[Step]
    actions: list[Action]
    results: list[Slot]
    # Each device caches these flat parameters from step to step. `scheduler.refill` fills them.
    cached: dict[FlatParameter, list[Slot]] = dataclasses.field(default_factory=dict)
    # Each input of the next batch, and where its slices are left for the next step.
    ahead: dict[Slot, list[Slot]] = dataclasses.field(default_factory=dict)
    # The shapes and types of the slots that take no time to copy, by their names.
    small: dict[str, SmallForm] = dataclasses.field(default_factory=dict)
    unread: Sequence[Slot] = ()  # These are computed only to be timed.
    checks: Collection[Subgraph] = ()  # These may refuse the batch, so no write comes before them.
    own_sends: bool = True  # Its copies may be sends and receives of our own.

    def __str__(self) -> str:
        """Draw a grid with a row for each device. An action stands right of all that it reads.

        Copies and packing are counted, and not drawn. `Action.label` explains the cells.
        """
        cells: dict[str, dict[int, str]] = {d: {} for d in (self.layout.host, *self.layout.devices)}
        ready: dict[Slot, int] = {}
        for action in self.actions:
            column = max((ready.get(slot, 0) for slot in action.reads), default=0)
            if not isinstance(action.work, Primitive | Repack):
                row = cells.setdefault(action.device, {})
                column = max(column, max(row, default=0)) + 1
                row[column] = action.label(self.layout.micro_batches)
            ready.update(dict.fromkeys(action.writes, column))
        columns = sorted({column for row in cells.values() for column in row})
        widths = {c: max(len(row.get(c, "")) for row in cells.values()) for c in columns}
        lines = (
            " ".join(
                [f"{device:<6}", *(row.get(c, ".").ljust(widths[c]) for c in columns)]
            ).rstrip()
            for device, row in cells.items()
        )
        copies = sum(len(a.writes) for a in self.actions if a.work is Primitive.COPY)
        schedule = "1F1B" if self.layout.stages > 1 else "data parallel"
        return "\n".join([f"Schedule: {schedule}, with {copies} copies", *lines])

    def small_form(self, slot: Slot) -> SmallForm | None:
        """Return the slot's shape and type, if it takes no time to copy."""
        is_own = slot.kind in (SlotKind.VALUE, SlotKind.PARTIAL)
        return self.small.get(slot.name) if is_own else None

    def on(self, device: str) -> list[Action]:
        return [action for action in self.actions if action.device == device]

    def unfused(self) -> Iterator[Action]:
        return (member for action in self.actions for member in action.members or [action])

    def packed_bytes(self) -> dict[str, int]:
        """Return the sizes of the slots that packing makes, now or in an earlier step, by name."""
        kept = {
            slot.name: flat_parameter.elements * item_size(flat_parameter.parameters[0].wire)
            for flat_parameter, slots in self.cached.items()
            for slot in slots
        }
        return kept | {
            slot.name: math.prod(shape) * item_size(action.work.dtype)
            for action in self.unfused()
            if isinstance(action.work, Repack)
            for slot, shape in zip(action.writes, action.work.shapes, strict=True)
        }
