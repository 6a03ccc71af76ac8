"""Define what an op's rule is given, and what it answers."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction

import tensorflow as tf

from replicate.ir.placements import Shard, ShardingSpec
from replicate.ir.symbolic import Length, Shape
from replicate.sharding.strategies import split_axis

Labels = Sequence[Hashable | None]


class NotShown(Exception):
    """The rule needs something that the trace does not show."""


@dataclasses.dataclass
class Axes:
    inputs: dict[int, Labels]  # by the input's position
    outputs: list[Labels]
    entries: dict[int, Labels] = dataclasses.field(
        default_factory=dict
    )  # of inputs that are shapes
    lengths: dict[Hashable, Length | None] = dataclasses.field(default_factory=dict)
    reduction: str = ""
    broadcasts: bool = False
    # What the op multiplies the `blocks` of an axis by.
    regroups: dict[Hashable, Fraction] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Op:
    """An op, with what is known of its inputs."""

    op: tf.Operation
    specs: list[ShardingSpec]

    def shape(self, i: int = 0) -> Shape:
        shape = self.specs[i].shape
        if shape is None:
            raise NotShown
        return shape

    def axes(self, i: int = 0) -> list[int]:
        return list(range(len(self.shape(i))))

    def lengths(self, i: int) -> list[Length]:
        entries = self.specs[i].entries
        if entries is None:
            raise NotShown
        return list(entries.flat)

    def ints(self, i: int) -> list[int]:
        found = self.lengths(i)
        if not all(isinstance(entry, int) for entry in found):
            raise NotShown
        return [entry for entry in found if isinstance(entry, int)]

    def positions(self, i: int, rank: int) -> list[int]:
        return [axis % max(rank, 1) for axis in self.ints(i)]

    def rows(self, i: int = 0) -> int | None:
        return split_axis(self.op.inputs[i], self.specs[i])

    def blocks(self, i: int = 0) -> int:
        placement = self.specs[i].placement
        return placement.blocks if isinstance(placement, Shard) else 1

    def attr(self, name: str) -> int:
        return self.op.get_attr(name)

    def output_rank(self, i: int = 0) -> int:
        rank = self.op.outputs[i].shape.rank
        if rank is None:
            raise NotShown
        return rank


Rule = Callable[[Op], Axes]
