"""Say how the value that one device would have computed lies over the slices of the batch.

The first three placements are those of GSPMD and DTensor. The others exist because a slice also
computes things that one device never would, such as its own number of rows.
"""

import dataclasses

import numpy as np

from replicate.ir import symbolic
from replicate.ir.graph import Move, Way
from replicate.ir.symbolic import Shape


@dataclasses.dataclass(frozen=True)
class Replicate:
    """The value is not divided, and whatever needs it gets all of it."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """Each slice holds its own rows, along `axis`."""

    axis: int = 0
    blocks: int = 1  # The axis goes through the batch this many times, as after a `concat`.

    def from_replicate(self) -> Move:
        """Return the move that divides a whole value in this way."""
        return Move(Way.SPLIT, self.axis)

    def to_replicate(self) -> Move:
        """Return the move that joins the slices. Several blocks first get an axis of their own."""
        return Move(Way.GATHER, self.axis + (self.blocks > 1))


@dataclasses.dataclass(frozen=True)
class Partial:
    """Each slice holds one term of a reduction over the rows."""

    reduction: str = "Sum"  # This is the type of TensorFlow's op, such as "Mean" or "Max".

    def to_replicate(self) -> Move:
        """Return the move that brings the terms together. Only a sum can be taken on the way."""
        return Move(Way.SUM if self.reduction in ("Mean", "Sum") else Way.STACK)


@dataclasses.dataclass(frozen=True)
class Duplicate:
    """Each slice has computed the whole value for itself."""


@dataclasses.dataclass(frozen=True)
class Local:
    """Each slice has a value of its own, such as batch norm's statistics."""


@dataclasses.dataclass(frozen=True)
class LocalSizes:
    """Each slice holds lengths that count its own rows, and not those of the batch."""


Placement = Replicate | Shard | Partial | Duplicate | Local | LocalSizes
REPLICATE, DUPLICATE, LOCAL, LOCAL_SIZES = Replicate(), Duplicate(), Local(), LocalSizes()


@dataclasses.dataclass(frozen=True, eq=False)
class ShardingSpec:
    """What is known of one traced tensor. A tensor list is described as its stack is."""

    placement: Placement
    shape: Shape | None  # This is the shape that one device would see.
    entries: np.ndarray | None = None  # A small tensor of integers holds these lengths.
    blank: bool = False  # It is a list with nothing in it yet.

    def placed(self, placement: Placement) -> "ShardingSpec":
        """Return the spec of the same value under another placement."""
        return dataclasses.replace(self, placement=placement)

    def replicated(self) -> "ShardingSpec":
        """Return the spec of the value once it has been made whole."""
        if self.placement is LOCAL_SIZES:
            entries = np.vectorize(symbolic.on_one_device, [object])(self.entries)
            return ShardingSpec(REPLICATE, self.shape, entries)
        return self if self.placement is REPLICATE else self.placed(REPLICATE)

    @property
    def has_rows(self) -> bool:
        is_sharded = isinstance(self.placement, Shard)
        return is_sharded or any(map(symbolic.follows_batch, self.shape or ()))
