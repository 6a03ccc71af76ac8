"""Say how a model is to be run: the user's options, and what one step asks for."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate.driver.batch_run import BatchRun
from replicate.driver.planner import Planner
from replicate.emit.slices import Count
from replicate.feeding.prefetch import Prefetched
from replicate.ir.layout import Layout
from replicate.plan.omissions import Omit
from replicate.tracing import trace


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

    def with_weights_on(self, place: str) -> "Options":
        """Return the same options, but for `weights_device`."""
        layout = dataclasses.replace(self.layout, host="CPU:0" if place == "spread" else place)
        return dataclasses.replace(self, layout=layout, spread=place == "spread")


class Captured(NamedTuple):
    planner: Planner
    trace: trace.Trace


@dataclasses.dataclass
class Request:
    """A request says what a step wants from the calls of the template that it makes."""

    jit_compile: bool | str = False
    # Keras's own steps change nothing between two traces, so they may keep what they captured.
    planners: dict[tuple[Hashable, ...], Captured] | None = None
    differentiated: bool = True
    outputs_only: bool = False  # nothing but the outputs can be read
    own_rows_only: bool = False  # of the inputs, other processes' rows may be blank
    # If they are, this has the batch's rows, and `Slices.own_rows`.
    local_rows: tuple[Count, dict[int, tf.Tensor]] | None = None
    # Whether a variable is sure not to change before this call, in the graph that is being traced.
    is_fixed: Callable[[keras.Variable], bool] | None = None
    results_on: str | None = None
    is_in_own_code: bool = False  # The code around the call runs as it is written.
    may_add_effects: bool = True  # Code with side effects may run. Not so for a mere estimate.
    prefetched: dict[int, Prefetched] = dataclasses.field(default_factory=dict)  # by tensors' ids
    called: set[str] = dataclasses.field(default_factory=set)  # the layers, by name
    uncompiled: bool = False  # The plan is to use no XLA, though its program was made for that.
    # The call runs whole on the only replica, and its results stay where they are made.
    is_undivided: bool = False
    tables_on_device: bool = False  # That replica holds the embedding tables, and looks rows up.
    omit: Omit = Omit.NOTHING
    most_rows: int | None = None  # of a batch whose size is left open
    one_each: Collection[int] = ()  # the ids of tensors that are known to have the batch's rows
    runs: list[BatchRun] = dataclasses.field(default_factory=list)  # of the calls so far
