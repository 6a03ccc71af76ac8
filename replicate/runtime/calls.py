"""Take a call through tracing, sharding and lowering, or find that this has been done."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, keras_training, tf_graphs, tf_tapes
from replicate.lowering import stage_cuts
from replicate.lowering.program import Program
from replicate.lowering.weight_uses import WeightTraffic
from replicate.plan.sections import SECTIONS, cluster_sections
from replicate.runtime import capacity
from replicate.runtime.batch_run import BatchRun, Lowered
from replicate.runtime.engine import Engine
from replicate.runtime.options import Captured, Request
from replicate.runtime.planner import Planner
from replicate.runtime.prefetch import SOURCE
from replicate.sharding.fixed_point import propagate
from replicate.sharding.strategies import Sharding
from replicate.tracing import derivative_limits, trace, tracer
from replicate.tracing.descriptions import fingerprint
from replicate.tracing.inputs import Inputs, Rows, shared_inputs
from replicate.tracing.python_state import PythonState
from replicate.tracing.tensors import Nest, tensors_in
from replicate.util import units
from replicate.util.overrides import holding

_REMEMBERED_CALLS = 16  # an eager loop alternates between a few modes and shapes


class OtherDevices(BaseException):
    """The call that is being traced holds a parallel model, which has devices of its own."""


_dividing: contextvars.ContextVar[Engine | None] = contextvars.ContextVar("by", default=None)


def claim_own_devices(engine: Engine) -> None:
    """Refuse to be traced inside a parallel model that has other devices.

    On the same devices, the enclosing model's slices will do.
    """
    outer = _dividing.get()
    if outer and outer.template is not engine.template:
        if outer.layout.devices != engine.layout.devices:
            raise OtherDevices


def prepare(
    engine: Engine,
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
    lowered = lower(engine, function, arguments, request, model, told, penalties)
    return run_of(engine, lowered, request)


def run_of(engine: Engine, lowered: Lowered, request: Request) -> BatchRun:
    """Read the variables for a call that has been lowered."""
    capacity.check_each_weight_fits(
        lowered.planner.program,
        engine.capacity,
        request.differentiated and (not tf.executing_eagerly() or tf_tapes.is_recording()),
    )
    # A conditional or a function in the step may not run, and would leave nothing for the next.
    own = (t for t in lowered.inputs.tensors if id(t) in request.prefetched)
    prefetched = request.prefetched if all(tf_graphs.is_tracing(t.graph) for t in own) else {}
    run = BatchRun(lowered, engine.process_group, engine.notices, engine.weight_cache, prefetched)
    if not tf.executing_eagerly():
        request.runs.append(run)
    return run


def lower(
    engine: Engine,
    function: Callable[..., Nest],
    arguments: Sequence[Nest],
    request: Request,
    model: keras.Layer,
    told: Mapping[int, Rows] | None = None,
    penalties: bool = True,
) -> Lowered:
    """Do all that `prepare` does, short of reading the variables."""
    _finish_building(engine, model, function, arguments, penalties)
    known = dict.fromkeys(request.one_each, Rows.ONE_EACH)
    known |= dict.fromkeys(
        map(id, tensors_in(arguments) if request.is_undivided else []), Rows.NONE
    )
    # A GPU that is the host would fetch the whole batch, only to count its rows.
    with tf.device(SOURCE if request.prefetched else engine.layout.host):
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
    where = request.results_on, engine.layout, engine.policy
    key = inputs.key, rows, id(model), mode, asked, where
    if not (captured := _captured_before(engine, key, request)):
        objects = tf.nest.flatten(arguments) + (
            [] if penalties else keras_training.scoring_code(model)
        )
        state = trace.state_of(model, *objects)
        if tf.executing_eagerly() and (used := state.irreversible or state.asks_if_eager):
            raise trace.Untraceable(f"it uses {used}", None)
        with state.restored_on_failure():
            made = _capture(engine, model, function, inputs, request, key, penalties, state)
        captured = Captured(*made, engine.storage)
    planner, traced, _ = captured
    # Each of Keras's traces must have the effects of the model's Python code again.
    if request.planners is not None and not traced.has_python_effects:
        request.planners[key] = captured
    if request.differentiated:
        sections, given = planner.program.sections, traced.variables.inputs.items()
        engine.sections.update(
            (own, sections[t.name]) for own, (_, t) in given if t.name in sections
        )
    total, own_rows = request.local_rows or (inputs.rows, {})
    with tf.device(SOURCE if request.prefetched else engine.layout.host):
        total = inputs.checked(total)
    planner = planner.variant(request.uncompiled, request.omit)
    return Lowered(planner, traced, inputs, engine.slices(total, own_rows))


def _captured_before(
    engine: Engine, key: tuple[Hashable, ...], request: Request
) -> Captured | None:
    """Return an earlier capture of the same step that serves this one too."""
    for other, captured in (request.planners or {}).items():
        planner, traced, storage = captured
        # A trace that was found to hold at any size of batch is the trace at an open size.
        is_open = key[1] is None and not traced.recorder.needs_these_rows
        if other == key or (is_open and other[:1] + other[2:] == key[:1] + key[2:]):
            is_stale = storage is not engine.storage and bool(traced.graph.captures)
            if not is_stale and planner.program.suits(_traffic(engine, traced, request)):
                return captured
    return None


def _capture(
    engine: Engine,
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
    by_slice = not engine.options.sync_batch_norm and len(engine.slices(0).sizes) > 1
    call = trace.TraceRequest(
        model,
        function,
        inputs,
        engine.layout.devices[0],
        by_slice,
        state,
        engine.capacity,
        outputs_only=request.outputs_only,
        own_rows_only=request.own_rows_only,
        scores=not penalties,
        tables_on_device=request.tables_on_device,
        is_new=lambda traced: (key, fingerprint_of(traced)) not in engine.checked,
    )
    with holding(_dividing, engine):
        traced = tracer.trace(call)
    if request.differentiated and (not tf.executing_eagerly() or tf_tapes.is_recording()):
        derivative_limits.check(traced, inputs)
    _stream_weights_if_needed(engine, traced, request)
    found, traffic = fingerprint_of(traced), _traffic(engine, traced, request)
    # One plan serves every size of batch, unless the trace has a size built in.
    alike = key if traced.recorder.needs_these_rows else (key[0], *key[2:]), found, traffic
    planner = engine.planners.get(alike)
    if planner is None:
        with state.keeping():  # Sharding traces the code of custom gradients.
            sharding = propagate(traced, traced.results(penalties), request.differentiated)
            program = Program(
                traced, sharding, _stage_ends(engine, model, traced, sharding, request), traffic
            )
        results_on = request.results_on or engine.results_on
        planner = Planner(
            program,
            engine.layout,
            results_on,
            engine.policy,
            request.jit_compile,
            engine.functions,
            request.is_undivided,
        )
    if found and not any(tf.is_symbolic_tensor(outer) for outer, _ in traced.graph.captures):
        engine.planners = dict([*engine.planners.items(), (alike, planner)][-_REMEMBERED_CALLS:])
        if not traced.recorder.needs_these_rows:
            engine.checked = [*engine.checked, (key, found)][-_REMEMBERED_CALLS:]
    return planner, traced


def _stream_weights_if_needed(engine: Engine, traced: trace.Trace, request: Request) -> None:
    """Turn `recompute` on if one layer is too wide for a GPU.

    Generation, and inference under "auto", do so for any model that is too large.
    """
    total, widest = capacity.bytes_on_devices(traced, request.differentiated)
    is_free = request.is_undivided or (engine.asked.auto and not request.differentiated)
    needed, limit = total if is_free else widest, engine.capacity.total
    if needed <= capacity.FULL * limit or engine.layout.stages > 1 or engine.options.recompute:
        return
    engine.options = dataclasses.replace(engine.options, recompute=True)
    engine.policy = engine.policy._replace(reshard_after_forward=True)
    if not (engine.is_on_paper or engine.asked.auto):
        engine.notices.warn(
            f"{'The model' if is_free else 'A layer of'} '{engine.template.name}' needs "
            f"{units.size(needed)}, and a GPU has {units.size(limit)}. So it runs with "
            "`recompute=True`, a block at a time. The result is the same. Pass that "
            "argument to silence this."
        )


def _traffic(engine: Engine, traced: trace.Trace, request: Request) -> WeightTraffic:
    variables, policy = traced.variables, engine.policy
    is_fixed = None if policy.reshard_after_forward else request.is_fixed
    fixed = frozenset(
        tensor.name
        for key, (variable, tensor) in variables.inputs.items()
        if is_fixed and key not in variables.updates and is_fixed(variable)
    )
    if policy.clustered:  # whatever their devices, the processes must cut the step alike
        return WeightTraffic(fixed, cluster_sections(engine.process_group.count), by_time=True)
    where = {
        tensor.name: engine.owner_of(variable) for variable, tensor in variables.inputs.values()
    }
    away = tuple((name, owner) for name, owner in where.items() if owner != engine.layout.host)
    travels = policy.packs and len({*where.values(), *engine.layout.devices}) > 1
    # An eager call does one thing at a time, so sections could only save it memory.
    overlaps = travels and not tf.executing_eagerly()
    sections = SECTIONS if overlaps else 1
    if travels and policy.reshard_after_forward:
        total = capacity.bytes_on_devices(traced, differentiated=False)[0]
        sections = max(2 * SECTIONS, total // (2 * engine.capacity.block))
    # The next batch is split behind one section, and is sent behind another.
    fewest = 1 + bool(request.prefetched)
    return WeightTraffic(fixed, sections, not policy.reshard_after_forward, fewest, away)


def _finish_building(
    engine: Engine,
    model: keras.Layer,
    function: Callable[..., Nest],
    arguments: Sequence[Nest],
    way: bool,
) -> None:
    """Build the layers that are not built yet.

    Some layers create their variables only when they first see real tensors.
    """
    mode = repr((id(model), way, keras_calls.call_arguments()))
    if mode not in engine.built_for:
        if not all(layer.built for layer in keras_graphs.layers_in(model)):
            trace.finish_building(model, function, *arguments, device=engine.layout.host)
        engine.built_for.add(mode)
    engine.place_variables()


def _stage_ends(
    engine: Engine, model: keras.Layer, traced: trace.Trace, sharding: Sharding, request: Request
) -> list[int]:
    stages = engine.options.stages
    ends = stage_cuts.stage_ends(
        stages, engine.rows_of_a_slice(), engine.capacity, traced, sharding
    )
    if request.is_undivided:  # It may call a part of the model, such as the encoder alone.
        ends += [len(traced.operations)] * (engine.layout.stages - 1 - len(ends))
    if model is engine.template and len(ends) + 1 < engine.layout.stages:
        raise stage_cuts.CannotCut(
            f"A stage would be empty: the `call` of '{model.name}' can be cut in "
            f"{len(ends) + 1}. Received: stages={stages}. Ask for fewer stages, or name "
            "layers that it calls."
        )
    # A weight that lives on one stage, or is cached there, must not be needed on another.
    follows = model is engine.template and (engine.options.spread or request.is_undivided)
    return stage_cuts.around_weights(ends, engine.weight_stages, traced) if follows else ends
