"""Hold the arguments of `to_multi_gpu`. Users' pickles name these fields, and those of `Layout`."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from replicate.ir.layout import Layout

Self = TypeVar("Self", bound="Options")


@dataclasses.dataclass(frozen=True)
class Options:
    layout: Layout
    sync_batch_norm: bool | None = None
    stages: int | Sequence[str] = 1
    recompute: bool = False
    batch_size: int | None = None
    strict: bool = False
    spread: bool = False
    auto: bool = False  # The first training step chooses `spread` and `recompute`.

    @property
    def weights_device(self) -> str:
        return "spread" if self.spread else self.layout.host

    @property
    def normalizes_slices(self) -> bool:
        """Tell whether batch norm takes each slice alone.

        Micro-batches are asked for to save memory, and all would have to be held to pool theirs.
        """
        if self.sync_batch_norm is None:
            return self.layout.micro_batches > 1
        return not self.sync_batch_norm

    def with_weights_on(self: Self, place: str) -> Self:
        """Return the same options, but for `weights_device`."""
        layout = dataclasses.replace(self.layout, host="CPU:0" if place == "spread" else place)
        return dataclasses.replace(self, layout=layout, spread=place == "spread")
