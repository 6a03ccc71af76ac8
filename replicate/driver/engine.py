"""Hold what all the calls of one parallel model share: its options, its devices and its caches."""

import copy
import dataclasses
import itertools
import threading
from collections.abc import Hashable, Mapping

import keras
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.driver import capacity, preview
from replicate.driver.options import Options
from replicate.driver.planner import Planner
from replicate.emit import links
from replicate.emit.process_group import ProcessGroup
from replicate.emit.slices import Count, Slices
from replicate.feeding.weight_cache import CacheUser, WeightCache
from replicate.ir.layout import Layout, Policy
from replicate.lowering import stage_cuts
from replicate.lowering.kernels import FunctionCache
from replicate.parameters import optimizer_state, owners
from replicate.parameters.placement import ParameterPlacement
from replicate.util import shortcuts
from replicate.util.notices import Notices
from replicate.util.shortcuts import Shortcut


class Engine:
    """An engine knows where a model runs and where its variables live. `calls` runs it."""

    def __init__(
        self,
        template: keras.Model,
        options: Options,
        process_group: ProcessGroup,
    ) -> None:
        self.template, self.process_group = template, process_group
        self.notices = Notices(options.strict)
        if broken := links.broken([options.layout.host, *options.layout.devices]):
            self.notices.warn(links.notice(broken))
            options = options.with_weights_on("CPU:0")  # Code of all kinds reads them from afar.
        self.asked = self.options = options  # They differ once some have been chosen for the user.
        self.layout = options.layout
        self.results_on = self.layout.host
        self.eager_calls = {False: CacheUser(), True: CacheUser()}  # by whether a tape is open
        self.sections: dict[int, int] = {}  # by the weights' ids, in the latest training call
        has_links = not all(
            name.startswith("CPU") for name in (self.layout.host, *self.layout.devices)
        )
        disabled = shortcuts.disabled()
        packs = has_links and Shortcut.PACKING not in disabled
        self.policy = Policy(packs, options.recompute, process_group.count > 1, broken, disabled)
        self.weight_cache = WeightCache(self.layout, self.policy)
        settings = {name: getattr(options, name) for name in ("sync_batch_norm", "stages")}
        settings |= {'weights_device="auto"': True} if options.auto else {}
        settings["micro_batches"] = self.layout.micro_batches
        settings[shortcuts.VARIABLE] = sorted(shortcut.value for shortcut in disabled)
        self._counts = counts = process_group.replica_counts(len(self.layout.replicas), settings)
        first = sum(counts[: process_group.index])
        self._replicas, self._own = sum(counts), range(first, first + counts[process_group.index])
        self.capacity = capacity.of(self.layout, process_group)._replace(
            cuts=self.policy.uses(Shortcut.BLOCKS)
        )
        self.placement = self._new_placement(options)
        self.lock = threading.RLock()
        self._previewed: object = None
        self.weight_stages: dict[Hashable, int] = {}  # The weights of that graph have these stages.
        self.planners: dict[Hashable, Planner] = {}  # of the latest calls
        self.checked: list[Hashable] = []  # the traces that were shown to hold at any batch size
        self.built_for: set[str] = set()  # the modes in which every layer has been built
        self.untraceable: dict[Hashable, str] = {}  # with the reason
        self.functions = FunctionCache()
        self.is_on_paper = False

    def _new_placement(self, options: Options) -> ParameterPlacement:
        # In a cluster the looked-up rows' gradients meet on the host.
        moves_tables = not self.policy.clustered
        return ParameterPlacement(options.layout, options.spread, self.capacity, moves_tables)

    def of_one_replica(self, layout: Layout, results_on: str) -> "Engine":
        """Return an engine that runs whole batches on one replica, with the same weights."""
        other = copy.copy(self)
        other.layout, other.options = layout, dataclasses.replace(self.options, layout=layout)
        other.process_group, other.policy = ProcessGroup(), self.policy._replace(clustered=False)
        other._counts, other._replicas, other._own = [1], 1, range(1)
        other.results_on, other.sections, other.planners = results_on, {}, {}
        return other

    def use(self, options: Options) -> None:
        """Change `spread` and `recompute`, and move the variables to match."""
        self.options = options
        self.placement.spread = options.spread
        self.policy = self.policy._replace(reshard_after_forward=options.recompute)
        self.place_variables()
        if not self.is_on_paper:
            optimizer_state.place_training_state(self.template, self.layout.host)

    def on_paper(self, options: Options) -> "Engine":
        """Return an engine with those options that can lower a call, and moves no variable."""
        other, count = copy.copy(self), len(options.layout.replicas)
        other.layout, other.results_on, other.is_on_paper = (
            options.layout,
            options.layout.host,
            True,
        )
        other.sections, other.planners = {}, dict(self.planners)
        other.placement = self._new_placement(options)
        if options.layout.replicas != self.layout.replicas:
            other._previewed, other.weight_stages = None, {}
            other._counts, other._own = [count] * len(self._counts), range(count)
            other._replicas = sum(other._counts)
        elif options.layout.host == self.layout.host:
            other.placement = self.placement.copy()
        other.use(options)
        return other

    def owner_of(self, variable: keras.Variable) -> str:
        return self.placement.owner_of(variable) if self.is_on_paper else owners.of(variable)

    def slices(
        self,
        rows: Count,
        own_rows: Mapping[int, tf.Tensor] | None = None,
        layout: Layout | None = None,
    ) -> Slices:
        micro_batches = (layout or self.layout).micro_batches
        return Slices(rows, self._replicas, micro_batches, self._own, own_rows)

    def for_at_most(self, rows: int | None) -> Layout:
        """Return the layout, less the micro-batches that so few rows would leave empty."""
        needed = self.layout.micro_batches if rows is None else -(-rows // self._replicas)
        count = max(min(needed, self.layout.micro_batches), 1)
        return dataclasses.replace(self.layout, micro_batches=count)

    def rows_by_process(self, rows: int) -> list[int]:
        sizes, micro = iter(self.slices(rows).sizes), self.layout.micro_batches
        return [sum(itertools.islice(sizes, count * micro)) for count in self._counts]

    def place_variables(self) -> None:
        """Move the template's variables to their owners.

        A Sequential may gain or change its graph late, and any model its variables.
        """
        template, stages = self.template, self.options.stages
        if not isinstance(stages, int) and template.built:
            stage_cuts.check_names(stages, template)
        graph = keras_graphs.functional_of(template)
        # Quantizing replaces weights, and LoRA adds some.
        seen = stages != 1 and (graph, *map(id, template.weights))
        if seen and seen != self._previewed and preview.is_possible(template):
            self.weight_stages = preview.stages_of_weights(
                template, stages, self.rows_of_a_slice(), self.capacity, self.weight_stages
            )
            self._previewed = seen
        if self.is_on_paper:
            self.placement.choose(template, self.weight_stages)
        else:
            self.placement.place(template, self.weight_stages)
            self.process_group.adopt(template)

    def rows_of_a_slice(self) -> int:
        """Return the rows of a slice, for Keras's default batch size if the user gave none."""
        return self.slices(self.options.batch_size or 32).sizes[0]
