"""Remember what a model's calls have been lowered to."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from replicate.driver.calls import CallSpec
from replicate.driver.planner import Planner
from replicate.driver.target import Target
from replicate.lowering.chunk_regions import ChunkLimits
from replicate.lowering.kernels import FunctionCache
from replicate.lowering.weight_uses import WeightTraffic

_CALLS = 16  # An eager loop alternates between a few modes and shapes.
_LAYERS = 32  # for code that calls them one by one


class ProgramKey(NamedTuple):
    call: CallSpec
    target: Target
    fingerprint: Hashable  # of the trace
    traffic: WeightTraffic | None = None
    chunk_limits: ChunkLimits | None = None


@dataclasses.dataclass
class Memo:
    functions: FunctionCache = dataclasses.field(default_factory=FunctionCache)
    planners: dict[ProgramKey, Planner] = dataclasses.field(default_factory=dict)
    # These traces were shown to hold at any batch size.
    checked: dict[ProgramKey, None] = dataclasses.field(default_factory=dict)
    untraceable: dict[Hashable, str] = dataclasses.field(default_factory=dict)  # with the reason

    def forget_the_oldest(self, calls_layers: bool) -> None:
        for known in self.planners, self.checked:
            for key in list(known)[: -_CALLS * (_LAYERS if calls_layers else 1)]:
                del known[key]
