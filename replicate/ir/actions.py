"""Describe the single things that a device does in a plan."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import NamedTuple

from replicate.ir.graph import Site, Step, Subgraph, Transfer, Update, Value, Way
from replicate.ir.layout import is_gpu


class SlotKind(enum.IntEnum):
    """What a slot holds of the value that it names."""

    VALUE = enum.auto()
    CONTROL = enum.auto()  # nothing, as the value only keeps ops in order
    PARTIAL = enum.auto()  # the sum or the gather of some slices, or of this process's
    GATHERED = enum.auto()  # the weight, as an all-gather has brought it
    NEXT_BATCH = enum.auto()  # the input, as the next step will have it


class Slot(NamedTuple):
    """A slot names a value, or one slice's part of it, on one device."""

    name: str
    part: int | None
    device: str
    kind: SlotKind = SlotKind.VALUE
    turn: int = 0  # It tells a weight's all-gathers apart, where each use has its own.

    @classmethod
    def of(cls, value: Value, part: int | None, device: str) -> "Slot":
        kind = SlotKind.CONTROL if value.is_control else SlotKind.VALUE
        return cls(value.name, part, device, kind)

    def partial(self) -> "Slot":
        return self._replace(kind=SlotKind.PARTIAL)


def names_in(slots: Iterable[Slot]) -> set[str]:
    """Return the names of the values that these slots have made known."""
    return {slot.name for slot in slots if slot.kind in (SlotKind.VALUE, SlotKind.CONTROL)}


class Primitive(enum.Enum):
    COPY = enum.auto()  # each slot that is read, all on one device, to the one that is written
    ADD = enum.auto()  # the slots in pairs, so that a device holds one gradient and sends one


class Repack(NamedTuple):
    """Lay the slots end to end, or add them up, and cut the result into these shapes.

    With no slots to read, it makes zeros.
    """

    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    adds: bool = False
    sends: bool = False  # the results leave the host, so they must be in pinned memory


class Exchange(NamedTuple):
    """Sum or gather over the processes, each of which has done so over its own slices."""

    transfer: Transfer


class Stream(NamedTuple):
    """A stream makes one copy at a time, in order. A GPU has one for all its peers."""

    source: str
    target: str

    @property
    def to_peers(self) -> bool:
        return not self.target


@dataclasses.dataclass(eq=False)
class Action:
    """An action is one copy, or one kernel, on one device.

    A transfer's slots are listed value by value, and within each value slice by slice.
    """

    work: Step | Update | Primitive | Repack | Exchange
    device: str
    reads: list[Slot]
    writes: list[Slot]
    part: int | None = None
    # It waits until these kernels have been queued and these copies issued, not until they end.
    after: tuple["Action", ...] = ()
    hop: str = ""  # the same for all the copies that take a flat parameter one hop on its route
    members: tuple["Action", ...] = ()  # if it is several actions, compiled as one program
    is_detour: bool = False  # it is a copy to the host, on the way around a broken link
    is_urgent: bool = False  # It is part of a sum that the slices stand still for.
    is_unordered: bool = False  # It is a copy that leaves as soon as its value is made.

    def __str__(self) -> str:
        """Say what it is and where, as in "0F2 on GPU:1" or "copy CPU:0 > GPU:1"."""
        if self.work is Primitive.COPY:
            return f"copy {self.issuer} > {self.device}"
        return f"{self.label()} on {self.device}"

    def label(self, micro_batches: int | None = None) -> str:
        """Name it in a word. "2F0.3" is stage 2's forward pass on slice 0, in section 3.

        "B" is a backward pass, "FB" is both, "W" is a backward pass's part for the weights, and "*"
        stands for the whole batch. Section 0 is not shown. Given the count of `micro_batches`, it
        numbers the micro-batch, and not the slice.
        """
        work = self.work
        if isinstance(work, Subgraph):
            group, part = work.group, self.part
            way = "FB" if work.includes_backward else "B" if group.backward_of else "F"
            way = "W" if group.for_weights else way
            rows = "*" if part is None else part % micro_batches if micro_batches else part
            stage = "" if group.site is Site.HOST else group.stage
            return f"{stage}{way}{rows}" + (f".{group.section}" if group.section else "")
        if isinstance(work, Exchange):
            names = {Way.SUM: "all-reduce", Way.BROADCAST: "broadcast"}
            return names.get(work.transfer.way, "all-gather")
        if isinstance(work, Transfer):
            return work.way.name.lower().partition("_")[0]
        return (work.name if isinstance(work, Primitive) else type(work).__name__).lower()

    @property
    def issuer(self) -> str:
        """Return the device that issues it. A copy is issued by the device that it leaves."""
        return self.reads[0].device if self.work is Primitive.COPY else self.device

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.issuer, self.device) if self.work is Primitive.COPY else (self.device,)

    @property
    def stream(self) -> Stream:
        """Return the stream that makes this copy."""
        return Stream(self.issuer, "" if all(map(is_gpu, self.ends)) else self.device)
