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
    shares: tuple[float, ...] | None = None  # of every replica, in every process
    auto_micro_batches: bool = False  # Steps choose their count, and `recompute`.
    auto_shares: bool = False  # The devices are measured, to choose `shares` and the stages' cuts.

    @property
    def has_choices(self) -> bool:
        return self.auto or self.auto_micro_batches or self.auto_shares

    @property
    def weights_device(self) -> str:
        return "spread" if self.spread else self.layout.host

    @property
    def normalizes_slices(self) -> bool:
        """Tell whether batch norm takes each slice alone.

        A count of micro-batches is asked for to save memory, and all would have to be held to pool
        theirs.
        """
        if self.sync_batch_norm is None:
            return self.layout.micro_batches > 1 and not self.auto_micro_batches
        return not self.sync_batch_norm

    def with_weights_on(self: Self, place: str) -> Self:
        """Return the same options, but for `weights_device`."""
        layout = dataclasses.replace(self.layout, host="CPU:0" if place == "spread" else place)
        return dataclasses.replace(self, layout=layout, spread=place == "spread")

    def with_micro_batches(self: Self, count: int) -> Self:
        layout = dataclasses.replace(self.layout, micro_batches=count)
        return dataclasses.replace(self, layout=layout)


def check_share_count(shares: Sequence[float] | None, replicas: int) -> None:
    if shares is not None and len(shares) != replicas:
        raise ValueError(
            f"`shares` must have a number for each of the {replicas} replicas. Received: "
            f"shares={list(shares)}. With `stages`, a replica has a GPU for each stage. In a "
            "cluster, list every worker's replicas, from the first worker on."
        )
