"""Describe what is decided for an op: where it runs, and how it takes its inputs."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replicate.ir import symbolic
from replicate.ir.graph import Site
from replicate.ir.placements import DUPLICATE, REPLICATE, Partial, Replicate, Shard, ShardingSpec
from replicate.ir.symbolic import Length
from replicate.tracing.spans import Role
from replicate.tracing.static_shapes import is_open


class Form(enum.Enum):
    WHOLE = enum.auto()  # one device's value
    AS_IT_IS = enum.auto()
    ROWS = enum.auto()  # split along `axis`
    SIZES = enum.auto()  # lengths, of which the one at `axis` is the slice's


class Want(NamedTuple):
    """The form in which an op takes one of its inputs."""

    form: Form
    axis: int = 0
    blocks: int = 1
    stretch: Length | None = None  # broadcast the axis to this length first, as it may be 1

    def is_met_by(self, spec: ShardingSpec) -> bool:
        if self.form is Form.ROWS:
            return spec.placement == Shard(self.axis, self.blocks)
        if self.form is Form.SIZES:
            assert spec.entries is not None
            return not any(map(symbolic.is_local, np.delete(spec.entries, self.axis)))
        return self.form is Form.AS_IT_IS or spec.placement in (REPLICATE, DUPLICATE)


WHOLE, AS_IT_IS = Want(Form.WHOLE), Want(Form.AS_IT_IS)


@dataclasses.dataclass
class OpStrategy:
    site: Site | None  # None for an op that may be repeated wherever it is needed
    wants: list[Want]
    outputs: list[ShardingSpec]
    why: str = ""  # what a notice should say of it
    # A loop or a conditional on the slices may hold draws, of which each slice makes a part.
    draws: Mapping[tf.Operation, "OpStrategy"] = dataclasses.field(default_factory=dict)


def split_axis(tensor: tf.Tensor, spec: ShardingSpec) -> int | None:
    """Return the axis that holds the tensor's rows, or along which a whole one could be split."""
    if isinstance(spec.placement, Shard):
        return spec.placement.axis
    if isinstance(spec.placement, Replicate | Partial) and tensor.dtype != tf.variant:
        for axis, length in enumerate(spec.shape or ()):
            if symbolic.follows_batch(length) and is_open(tensor, axis):
                return axis
    return None


def on_slices(tensor: tf.Tensor, spec: ShardingSpec) -> tuple[Want, ShardingSpec]:
    """Return how code on a slice takes a value when no rule says, and what it then sees."""
    if isinstance(spec.placement, Shard):
        return Want(Form.ROWS, spec.placement.axis, spec.placement.blocks), spec
    if (axis := split_axis(tensor, spec)) is not None:
        return Want(Form.ROWS, axis), spec.placed(Shard(axis))
    if isinstance(spec.placement, Replicate | Partial):
        return WHOLE, spec.replicated()
    return AS_IT_IS, spec


@dataclasses.dataclass(frozen=True)
class Hints:
    """What tracing knows, and the ops do not show. Ops and tensors go by their names."""

    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    # The length of an op's first axis, or a tensor that has the same.
    first_axes: Mapping[str, Length | tf.Tensor] = dataclasses.field(default_factory=dict)
    data: Collection[str] = ()  # the call's arguments
    uneven: Collection[str] = ()  # those of them that are parts of ragged or sparse tensors
    measured: Collection[str] = ()  # the lengths that can be read from those
    differentiated: bool = True
    results: Collection[str] = ()
    # Tell whether the user has said that an op's Python code keeps examples apart.
    is_per_example: Callable[[tf.Operation], bool] = lambda _: False

    def can_compute(self, length: Length) -> bool:
        """Tell whether the call's arguments alone give the length, with no wait for any slice."""
        names = set(symbolic.names_in(length)) - {symbolic.BATCH, symbolic.SLICE}
        return all(name in self.measured for name in names)


@dataclasses.dataclass(frozen=True)
class Sharding:
    """All that has been decided for one trace. Ops and tensors go by their names."""

    results: list[tf.Tensor]  # These are the tensors that the caller will read.
    specs: Mapping[str, ShardingSpec]
    strategies: Mapping[str, OpStrategy]
    heavy: Collection[str]  # These ops may be repeated anywhere, but lead back to a product.
    hints: Hints
