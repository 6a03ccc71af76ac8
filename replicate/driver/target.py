"""Say what a call is lowered for. An estimate, a replica and a trial each replace some fields."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping

import keras
import tensorflow as tf

from replicate.driver.options import Options
from replicate.emit.process_group import ALONE, ProcessGroup
from replicate.emit.slices import Count, Slices, slice_sizes
from replicate.ir.layout import Layout, Link, Policy
from replicate.lowering.stage_cuts import Pipeline
from replicate.parameters import owners
from replicate.parameters.placement import Owners
from replicate.parameters.wide_layers import Capacity
from replicate.plan.omissions import Omit
from replicate.util.shortcuts import Shortcut

DEFAULT_ROWS = 32  # Keras's batch size


@dataclasses.dataclass(frozen=True)
class WeightPlaces:
    """Where the weights belong. A weight keeps its stage and its owner once it has them."""

    stages: frozenset[tuple[Hashable, int]] = frozenset()
    staged_for: object = dataclasses.field(default=None, compare=False)  # a graph and its weights
    owners: Owners = dataclasses.field(default_factory=dict, compare=False)  # if they are spread


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target(Options):
    """The options that are in force, and the machine that they apply to."""

    process_group: ProcessGroup
    replica_counts: tuple[int, ...]  # of each process
    capacity: Capacity
    broken_links: frozenset[Link]
    disabled: frozenset[Shortcut]
    weights: WeightPlaces = WeightPlaces()
    stage_shares: tuple[float, ...] | None = None  # of the work, if `stages` is a count
    results_device: str = ""  # by default, the host
    on_paper: bool = False  # Nothing will run, and the weights may not be where they belong.
    uncompiled: bool = False  # The plan uses no XLA, though its program was made for that.
    omit: Omit = Omit.NOTHING

    def for_program(self) -> "Target":
        """Blank out what a program does not depend on. A new field counts until it is listed."""
        kinds = tuple(tuple(name[:3] for name in stages) for stages in self.layout.replicas)
        # Only a pipeline's cuts go by the count of micro-batches.
        count = (
            self.layout.micro_batches
            if self.layout.stages > 1
            else min(self.layout.micro_batches, 2)
        )
        return dataclasses.replace(
            self,
            layout=Layout(self.layout.host, kinds, count),
            spread=self.spread and self.layout.stages > 1,  # `Program.suits` compares the owners.
            results_device="",
            on_paper=False,
            uncompiled=False,
            omit=Omit.NOTHING,
        )

    @functools.cached_property
    def policy(self) -> Policy:
        has_links = not all(on.startswith("CPU") for on in (self.layout.host, *self.layout.devices))
        return Policy(
            packs=has_links and Shortcut.PACKING not in self.disabled,
            reshard_after_forward=self.recompute,
            clustered=self.process_group.count > 1,
            broken_links=self.broken_links,
            disabled=self.disabled,
        )

    @property
    def results_on(self) -> str:
        return self.results_device or self.layout.host

    def home_of(self, variable: keras.Variable) -> str:
        is_chosen = self.spread and id(variable) in self.weights.owners
        return self.weights.owners[id(variable)][1] if is_chosen else self.layout.host

    def owner_of(self, variable: keras.Variable) -> str:
        return self.home_of(variable) if self.on_paper else owners.of(variable)

    @property
    def _own_replicas(self) -> range:
        counts, index = self.replica_counts, self.process_group.index
        return range(sum(counts[:index]), sum(counts[: index + 1]))

    @property
    def own_shares(self) -> tuple[float, ...] | None:
        """Return the shares of this process's replicas."""
        return self.shares and self.shares[self._own_replicas.start : self._own_replicas.stop]

    def slices(self, rows: Count, own_rows: Mapping[int, tf.Tensor] | None = None) -> Slices:
        replicas, micro_batches = sum(self.replica_counts), self.layout.micro_batches
        return Slices(rows, replicas, micro_batches, self._own_replicas, own_rows, self.shares)

    @property
    def divides_batches(self) -> bool:
        return sum(self.replica_counts) * self.layout.micro_batches > 1

    def rows_by_replica(self, rows: int) -> list[int]:
        return slice_sizes(rows, sum(self.replica_counts), shares=self.shares)

    def rows_by_process(self, rows: int) -> list[int]:
        sizes = iter(self.rows_by_replica(rows))
        return [sum(itertools.islice(sizes, count)) for count in self.replica_counts]

    def rows_of_a_slice(self, rows: int | None = None) -> int:
        """Return the largest slice of such a batch, or else of a usual one."""
        most = max(self.rows_by_replica(rows or self.batch_size or DEFAULT_ROWS))
        return -(-most // self.layout.micro_batches)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.stages, self.rows_of_a_slice(), self.capacity, self.stage_shares)

    def for_at_most(self, rows: int | None) -> "Target":
        """Drop the micro-batches that so few rows would leave empty."""
        most = self.layout.micro_batches
        count = most if rows is None else min(max(*self.rows_by_replica(rows), 1), most)
        return self.with_micro_batches(count)

    def on_one_replica(self, layout: Layout, results_device: str = "") -> "Target":
        """Run whole batches on those devices, in this process alone."""
        return dataclasses.replace(
            self,
            layout=layout,
            results_device=results_device,
            process_group=ALONE,
            replica_counts=(1,),
            shares=None,
        )


# A step says how its target differs from the model's, since "auto" may yet change that.
Retarget = Callable[[Target], Target]


def unchanged(target: Target) -> Target:
    return target
