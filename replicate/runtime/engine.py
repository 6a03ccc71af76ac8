"""Take a call through tracing, sharding and lowering, or find that this has been done."""

import contextvars
import copy
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, keras_training, tf_graphs, tf_tapes
from replicate.ir.layout import Layout, Policy
from replicate.lowering import stage_cuts
from replicate.lowering.kernels import FunctionCache
from replicate.lowering.program import Program
from replicate.lowering.weight_uses import WeightTraffic
from replicate.parameters import optimizer_state, owners
from replicate.parameters.placement import ParameterPlacement
from replicate.plan.sections import SECTIONS, cluster_sections
from replicate.runtime import capacity, links, preview
from replicate.runtime.batch_run import BatchRun, Lowered
from replicate.runtime.options import Captured, Options, Request
from replicate.runtime.planner import Planner
from replicate.runtime.prefetch import SOURCE
from replicate.runtime.process_group import ProcessGroup
from replicate.runtime.slices import Count, Slices
from replicate.runtime.weight_cache import CacheUser, WeightCache
from replicate.sharding.fixed_point import propagate
from replicate.sharding.strategies import Sharding
from replicate.tracing import derivative_limits, trace, tracer
from replicate.tracing.descriptions import fingerprint
from replicate.tracing.inputs import Inputs, Rows, shared_inputs
from replicate.tracing.python_state import PythonState
from replicate.tracing.tensors import Nest, tensors_in
from replicate.util import units
from replicate.util.notices import Notices
from replicate.util.overrides import holding

_REMEMBERED_CALLS = 16  # an eager loop alternates between a few modes and shapes


class OtherDevices(BaseException):
    """The call that is being traced holds a parallel model, which has devices of its own."""


_dividing: contextvars.ContextVar["Engine | None"] = contextvars.ContextVar("by", default=None)


class Engine:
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
        self._results_on = self.layout.host
        self.eager_calls = {False: CacheUser(), True: CacheUser()}  # by whether a tape is open
        self.sections: dict[int, int] = {}  # by the weights' ids, in the latest training call
        has_links = not all(
            name.startswith("CPU") for name in (self.layout.host, *self.layout.devices)
        )
        self.policy = Policy(has_links, options.recompute, process_group.count > 1, broken)
        self.weight_cache = WeightCache(self.layout, self.policy)
        settings = {name: getattr(options, name) for name in ("sync_batch_norm", "stages")}
        settings |= {'weights_device="auto"': True} if options.auto else {}
        settings["micro_batches"] = self.layout.micro_batches
        self._counts = counts = process_group.replica_counts(len(self.layout.replicas), settings)
        first = sum(counts[: process_group.index])
        self._replicas, self._own = sum(counts), range(first, first + counts[process_group.index])
        self.capacity = capacity.of(self.layout, process_group)
        self.placement = self._new_placement(options)
        self.lock = threading.RLock()
        self._previewed: object = None
        self._stages: dict[Hashable, int] = {}  # The weights of that graph have these stages.
        self._planners: dict[Hashable, Planner] = {}
        self._checked: list[Hashable] = []
        self._built_for: set[str] = set()
        self.untraceable: dict[Hashable, str] = {}  # with the reason
        self.functions, self._storage, self._is_on_paper = FunctionCache(), object(), False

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
        other._results_on, other.sections, other._planners = results_on, {}, {}
        return other

    def use(self, options: Options) -> None:
        """Change `spread` and `recompute`, and move the variables to match."""
        self.options, self.placement.spread, self._storage = options, options.spread, object()
        self.policy = self.policy._replace(reshard_after_forward=options.recompute)
        self.place_variables()
        if not self._is_on_paper:
            optimizer_state.place_training_state(self.template, self.layout.host)

    def on_paper(self, options: Options) -> "Engine":
        """Return an engine with those options that can lower a call, and moves no variable."""
        other, count = copy.copy(self), len(options.layout.replicas)
        other.layout, other._results_on, other._is_on_paper = (
            options.layout,
            options.layout.host,
            True,
        )
        other.sections, other._planners = {}, dict(self._planners)
        other.placement = self._new_placement(options)
        if options.layout.replicas != self.layout.replicas:
            other._previewed, other._stages = None, {}
            other._counts, other._own = [count] * len(self._counts), range(count)
            other._replicas = sum(other._counts)
        elif options.layout.host == self.layout.host:
            other.placement = self.placement.copy()
        other.use(options)
        return other

    def owner_of(self, variable: keras.Variable) -> str:
        return self.placement.owner_of(variable) if self._is_on_paper else owners.of(variable)

    def slices(self, rows: Count, own_rows: Mapping[int, tf.Tensor] | None = None) -> Slices:
        return Slices(rows, self._replicas, self.layout.micro_batches, self._own, own_rows)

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
            self._stages = preview.stages_of_weights(
                template, stages, self._rows_of_a_slice(), self.capacity, self._stages
            )
            self._previewed = seen
        if self._is_on_paper:
            self.placement.choose(template, self._stages)
        else:
            self.placement.place(template, self._stages)
            self.process_group.adopt(template)

    def _rows_of_a_slice(self) -> int:
        """Return the rows of a slice, for Keras's default batch size if the user gave none."""
        return self.slices(self.options.batch_size or 32).sizes[0]

    def _stage_ends(
        self, model: keras.Layer, traced: trace.Trace, sharding: Sharding, request: Request
    ) -> list[int]:
        stages = self.options.stages
        ends = stage_cuts.stage_ends(
            stages, self._rows_of_a_slice(), self.capacity, traced, sharding
        )
        if model is self.template and len(ends) + 1 < self.layout.stages:
            raise stage_cuts.CannotCut(
                f"A stage would be empty: the `call` of '{model.name}' can be cut in "
                f"{len(ends) + 1}. Received: stages={stages}. Ask for fewer stages, or name "
                "layers that it calls."
            )
        # A weight that lives on one stage, or is cached there, must not be needed on another.
        follows = model is self.template and (self.options.spread or request.is_undivided)
        return stage_cuts.around_weights(ends, self._stages, traced) if follows else ends

    def claim_own_devices(self) -> None:
        """Refuse to be traced inside a parallel model that has other devices.

        On the same devices, the enclosing model's slices will do.
        """
        outer = _dividing.get()
        if outer and outer.template is not self.template:
            if outer.layout.devices != self.layout.devices:
                raise OtherDevices

    def prepare(
        self,
        function: Callable[..., Nest],
        arguments: Sequence[Nest],
        request: Request,
        model: keras.Layer,
        told: Mapping[int, Rows] | None = None,
        penalties: bool = True,
    ) -> BatchRun:
        """Get ready to run `function(*arguments)`, which calls `model`.

        The model's inputs come first.
        """
        lowered = self.lower(function, arguments, request, model, told, penalties)
        return self.run_of(lowered, request)

    def run_of(self, lowered: Lowered, request: Request) -> BatchRun:
        """Read the variables for a call that has been lowered."""
        capacity.check_each_weight_fits(
            lowered.planner.program,
            self.capacity,
            request.differentiated and (not tf.executing_eagerly() or tf_tapes.is_recording()),
        )
        # A conditional or a function in the step may not run, and would leave nothing for the next.
        own = (t for t in lowered.inputs.tensors if id(t) in request.prefetched)
        prefetched = request.prefetched if all(tf_graphs.is_tracing(t.graph) for t in own) else {}
        run = BatchRun(lowered, self.process_group, self.notices, self.weight_cache, prefetched)
        if not tf.executing_eagerly():
            request.runs.append(run)
        return run

    def lower(
        self,
        function: Callable[..., Nest],
        arguments: Sequence[Nest],
        request: Request,
        model: keras.Layer,
        told: Mapping[int, Rows] | None = None,
        penalties: bool = True,
    ) -> Lowered:
        """Do all that `prepare` does, short of reading the variables."""
        self._finish_building(model, function, arguments, penalties)
        known = dict.fromkeys(request.one_each, Rows.ONE_EACH)
        known |= dict.fromkeys(
            map(id, tensors_in(arguments) if request.is_undivided else []), Rows.NONE
        )
        # A GPU that is the host would fetch the whole batch, only to count its rows.
        with tf.device(SOURCE if request.prefetched else self.layout.host):
            inputs = Inputs(arguments, {**shared_inputs(model, arguments), **(told or {}), **known})
        rows = inputs.rows if isinstance(inputs.rows, int) else None
        flags = tuple(layer.trainable for layer in keras_graphs.layers_in(model))
        mode = repr(keras_calls.call_arguments()), keras_calls.autocast_dtype(), flags
        asked: tuple[Hashable, ...] = (
            penalties,
            request.jit_compile,
            request.differentiated,
            request.is_fixed is None,
            request.is_undivided,
        )
        asked += request.outputs_only, request.own_rows_only, request.tables_on_device
        where = request.results_on, self.layout, self.policy
        key = inputs.key, rows, id(model), mode, asked, where
        if not (captured := self._captured_before(key, request)):
            objects = tf.nest.flatten(arguments) + (
                [] if penalties else keras_training.scoring_code(model)
            )
            state = trace.state_of(model, *objects)
            if tf.executing_eagerly() and (used := state.irreversible or state.asks_if_eager):
                raise trace.Untraceable(f"it uses {used}", None)
            with state.restored_on_failure():
                made = self._capture(model, function, inputs, request, key, penalties, state)
            captured = Captured(*made, self._storage)
        planner, traced, _ = captured
        # Each of Keras's traces must have the effects of the model's Python code again.
        if request.planners is not None and not traced.has_python_effects:
            request.planners[key] = captured
        if request.differentiated:
            sections, given = planner.program.sections, traced.variables.inputs.items()
            self.sections.update(
                (own, sections[t.name]) for own, (_, t) in given if t.name in sections
            )
        total, own_rows = request.local_rows or (inputs.rows, {})
        with tf.device(SOURCE if request.prefetched else self.layout.host):
            total = inputs.checked(total)
        planner = planner.variant(request.uncompiled, request.omit)
        return Lowered(planner, traced, inputs, self.slices(total, own_rows))

    def _captured_before(self, key: tuple[Hashable, ...], request: Request) -> Captured | None:
        """Return an earlier capture of the same step that serves this one too."""
        for other, captured in (request.planners or {}).items():
            planner, traced, storage = captured
            # A trace that was found to hold at any size of batch is the trace at an open size.
            is_open = key[1] is None and not traced.recorder.needs_these_rows
            if other == key or (is_open and other[:1] + other[2:] == key[:1] + key[2:]):
                is_stale = storage is not self._storage and bool(traced.graph.captures)
                if not is_stale and planner.program.suits(self._traffic(traced, request)):
                    return captured
        return None

    def _capture(
        self,
        model: keras.Layer,
        function: Callable[..., Nest],
        inputs: Inputs,
        request: Request,
        key: tuple[Hashable, ...],
        penalties: bool,
        state: PythonState,
    ) -> tuple[Planner, trace.Trace]:
        """Trace, shard and lower the call.

        It is always traced, because Python may have changed it, but the rest is done once.
        """
        fingerprint_of = functools.cache(fingerprint)
        by_slice = not self.options.sync_batch_norm and len(self.slices(0).sizes) > 1
        call = trace.TraceRequest(
            model,
            function,
            inputs,
            self.layout.devices[0],
            by_slice,
            state,
            self.capacity,
            outputs_only=request.outputs_only,
            own_rows_only=request.own_rows_only,
            scores=not penalties,
            tables_on_device=request.tables_on_device,
            is_new=lambda traced: (key, fingerprint_of(traced)) not in self._checked,
        )
        with holding(_dividing, self):
            traced = tracer.trace(call)
        if request.differentiated and (not tf.executing_eagerly() or tf_tapes.is_recording()):
            derivative_limits.check(traced, inputs)
        self._stream_weights_if_needed(traced, request)
        found, traffic = fingerprint_of(traced), self._traffic(traced, request)
        # One plan serves every size of batch, unless the trace has a size built in.
        alike = key if traced.recorder.needs_these_rows else (key[0], *key[2:]), found, traffic
        planner = self._planners.get(alike)
        if planner is None:
            with state.keeping():  # Sharding traces the code of custom gradients.
                sharding = propagate(traced, traced.results(penalties), request.differentiated)
                program = Program(
                    traced, sharding, self._stage_ends(model, traced, sharding, request), traffic
                )
            results_on = request.results_on or self._results_on
            planner = Planner(
                program,
                self.layout,
                results_on,
                self.policy,
                request.jit_compile,
                self.functions,
                request.is_undivided,
            )
        if found and not any(tf.is_symbolic_tensor(outer) for outer, _ in traced.graph.captures):
            self._planners = dict([*self._planners.items(), (alike, planner)][-_REMEMBERED_CALLS:])
            if not traced.recorder.needs_these_rows:
                self._checked = [*self._checked, (key, found)][-_REMEMBERED_CALLS:]
        return planner, traced

    def _stream_weights_if_needed(self, traced: trace.Trace, request: Request) -> None:
        """Turn `recompute` on if one layer is too wide for a GPU.

        Generation, and inference under "auto", do so for any model that is too large.
        """
        total, widest = capacity.bytes_on_devices(traced, request.differentiated)
        is_free = request.is_undivided or (self.asked.auto and not request.differentiated)
        needed, limit = total if is_free else widest, self.capacity.total
        if needed <= capacity.FULL * limit or self.layout.stages > 1 or self.options.recompute:
            return
        self.options = dataclasses.replace(self.options, recompute=True)
        self.policy = self.policy._replace(reshard_after_forward=True)
        if not (self._is_on_paper or self.asked.auto):
            self.notices.warn(
                f"{'The model' if is_free else 'A layer of'} '{self.template.name}' needs "
                f"{units.size(needed)}, and a GPU has {units.size(limit)}. So it runs with "
                "`recompute=True`, a block at a time. The result is the same. Pass that "
                "argument to silence this."
            )

    def _traffic(self, traced: trace.Trace, request: Request) -> WeightTraffic:
        variables, policy = traced.variables, self.policy
        is_fixed = None if policy.reshard_after_forward else request.is_fixed
        fixed = frozenset(
            tensor.name
            for key, (variable, tensor) in variables.inputs.items()
            if is_fixed and key not in variables.updates and is_fixed(variable)
        )
        if policy.clustered:  # whatever their devices, the processes must cut the step alike
            return WeightTraffic(fixed, cluster_sections(self.process_group.count), by_time=True)
        where = {
            tensor.name: self.owner_of(variable) for variable, tensor in variables.inputs.values()
        }
        away = tuple((name, owner) for name, owner in where.items() if owner != self.layout.host)
        travels = policy.packs and len({*where.values(), *self.layout.devices}) > 1
        # An eager call does one thing at a time, so sections could only save it memory.
        overlaps = travels and not tf.executing_eagerly()
        sections = SECTIONS if overlaps else 1
        if travels and policy.reshard_after_forward:
            total = capacity.bytes_on_devices(traced, differentiated=False)[0]
            sections = max(2 * SECTIONS, total // (2 * self.capacity.block))
        # The next batch is split behind one section, and is sent behind another.
        fewest = 1 + bool(request.prefetched)
        return WeightTraffic(fixed, sections, not policy.reshard_after_forward, fewest, away)

    def _finish_building(
        self,
        model: keras.Layer,
        function: Callable[..., Nest],
        arguments: Sequence[Nest],
        way: bool,
    ) -> None:
        """Build the layers that are not built yet.

        Some layers create their variables only when they first see real tensors.
        """
        mode = repr((id(model), way, keras_calls.call_arguments()))
        if mode not in self._built_for:
            if not all(layer.built for layer in keras_graphs.layers_in(model)):
                trace.finish_building(model, function, *arguments, device=self.layout.host)
            self._built_for.add(mode)
        self.place_variables()
