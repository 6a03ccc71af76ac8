"""Describe a lowered step: its nodes, and the subgraphs and transfers that they form."""

import dataclasses
import enum
from typing import NamedTuple

from replicate.ir.parameters import ParameterInfo


class Site(enum.Enum):
    SLICES = enum.auto()  # on each slice of the batch, on its replica's device
    DEVICE = enum.auto()  # once, on the first replica's device
    HOST = enum.auto()  # once, on the host


class Way(enum.Enum):
    """The ways in which a value goes from one whole to a part for each slice, or back."""

    SPLIT = enum.auto()  # a slice with no rows borrows one
    SPLIT_GRADIENT = enum.auto()  # it gets a row of zeros
    GATHER = enum.auto()
    STACK = enum.auto()  # a gather of one entry from each slice
    UNSTACK = enum.auto()
    SUM = enum.auto()
    BROADCAST = enum.auto()  # Every process has the whole, and takes the chief's.

    @property
    def keeps_shape(self) -> bool:
        return self in (Way.SUM, Way.BROADCAST)

    @property
    def scatters(self) -> bool:
        return self in (Way.SPLIT, Way.SPLIT_GRADIENT, Way.UNSTACK)


class Move(NamedTuple):
    """A move is a change of placement."""

    way: Way
    axis: int = 0

    def opposite(self) -> "Move | None":
        """Return the move's gradient.

        A sum has none, because every slice gets the same whole gradient.
        """
        way = {
            Way.SPLIT: Way.GATHER,
            Way.SPLIT_GRADIENT: Way.GATHER,
            Way.GATHER: Way.SPLIT_GRADIENT,
            Way.STACK: Way.UNSTACK,
            Way.UNSTACK: Way.STACK,
        }.get(self.way)
        return way and Move(way, self.axis)


@dataclasses.dataclass(eq=False)
class Group:
    """A group is a set of nodes that run together."""

    site: Site
    stage: int = 0
    section: int = 0
    owner: str = ""  # in the host's place, for work on weights that live elsewhere
    backward_of: "Group | None" = None  # the group that this one is the backward pass of
    for_weights: bool = False  # It has only the part of that pass which gives weights' gradients.

    @property
    def share(self) -> tuple[Site, int, int]:
        """Return a key that is the same for groups whose weights, or gradients, travel together."""
        return self.site, self.stage, self.section


SmallForm = tuple[tuple[int, ...], str]  # a shape and a type


@dataclasses.dataclass(eq=False)
class Value:
    name: str
    sliced: bool = False  # each slice has its own
    travels: bool = True  # False for what only names something, such as a variable
    parameter: ParameterInfo | None = None
    small: SmallForm | None = None  # if it may share a copy with others
    is_control: bool = False  # It is no tensor, and only says that the op of that name has run.

    @classmethod
    def control(cls, op_name: str) -> "Value":
        return cls(op_name, travels=False, is_control=True)


@dataclasses.dataclass(eq=False)
class Node:
    """A node is one op.

    With neither a group nor a move, it is repeated in each group that needs it.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    group: Group | None = None
    move: Move | None = None
    repeatable: bool = True


@dataclasses.dataclass(eq=False)
class Subgraph:
    """A subgraph holds the nodes of one group that a step needs. It runs as one function."""

    group: Group
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    includes_backward: bool = False  # it holds its own backward pass
    layers: str = ""  # This names the layers that it computes, for a profiler.


@dataclasses.dataclass(eq=False)
class Transfer:
    """A transfer holds moves that go one way at one time. In a cluster they share a collective."""

    way: Way
    nodes: list[Node]
    reader: Group | None  # the first group that needs them

    @property
    def inputs(self) -> list[Value]:
        return [node.inputs[0] for node in self.nodes]

    @property
    def outputs(self) -> list[Value]:
        return [node.outputs[0] for node in self.nodes]


Step = Subgraph | Transfer


@dataclasses.dataclass(eq=False)
class Update:
    """An update is the part of an optimizer's work that one device does at one time."""

    device: str
    inputs: list[Value]
    outputs: list[Value]
    state_bytes: int  # in the weights and slots that it reads and writes
    assigns: bool = True
