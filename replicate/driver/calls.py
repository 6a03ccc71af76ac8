"""Take a call through tracing, sharding and lowering, or find that this has been done."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, keras_training, tf_graphs, tf_tapes
from replicate.driver import capacity, explain
from replicate.driver.batch_run import BatchRun, Lowered
from replicate.driver.engine import Engine
from replicate.driver.options import Captured, Request
from replicate.driver.planner import Planner
from replicate.emit.slices import Count
from replicate.feeding.prefetch import SOURCE
from replicate.lowering import compile_cache, stage_cuts
from replicate.lowering.program import Program
from replicate.lowering.weight_uses import WeightTraffic
from replicate.parameters import layer_traits
from replicate.plan.sections import CLUSTER_SECTIONS, SECTIONS
from replicate.sharding.fixed_point import propagate
from replicate.sharding.strategies import Sharding
from replicate.tracing import derivative_limits, trace, tracer
from replicate.tracing.batch_norm import Statistics
from replicate.tracing.descriptions import fingerprint
from replicate.tracing.draws import Numbers
from replicate.tracing.inputs import Inputs, Rows, shared_inputs
from replicate.tracing.tensors import Nest, tensors_in
from replicate.tracing.user_code import UserCode
from replicate.util import shortcuts, units
from replicate.util.changes import holding
from replicate.util.shortcuts import Shortcut

_REMEMBERED_CALLS = 16  # an eager loop alternates between a few modes and shapes
_REMEMBERED_LAYERS = 32  # for code that calls them one by one
_OF_A_SECTION = 1 / 32  # of a GPU's memory. Its gradients are held several times as they travel.


class OtherDevices(BaseException):
    """The call that is being traced holds a parallel model, which has devices of its own."""


class MustRunAsWritten(Exception):
    """To trace the call might repeat a side effect of its Python code. None of that has run yet."""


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
    if request.jit_compile and engine.policy.uses(Shortcut.COMPILE_CACHE):
        compile_cache.open_for(engine.template)
    # A conditional or a function in the step may not run, and would leave nothing for the next.
    own = (t for t in lowered.inputs.tensors if id(t) in request.prefetched)
    prefetched = request.prefetched if all(tf_graphs.is_tracing(t.graph) for t in own) else {}
    recorder = lowered.trace.recorder
    if recorder.normalized and engine.options.sync_batch_norm is None and not engine.is_on_paper:
        engine.notices.give(explain.of_micro_batches(recorder.normalized[0]), about="batch norm")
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
    objects = tf.nest.flatten(arguments)
    if not penalties:
        objects += [*keras_training.scoring_code(model), *(w.regularizer for w in model.weights)]
    code = UserCode(model, *objects)
    _finish_building(engine, model, function, arguments, request, penalties, code)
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
        _check_may_be_traced(engine, model, code, request, scores=not penalties)
        try:
            captured = _capture(engine, model, function, inputs, request, key, penalties, code)
        except (trace.Untraceable, trace.Unspreadable, OtherDevices) as obstacle:
            if code.effect and not engine.is_on_paper:
                raise _final(obstacle, model, code) from None
            raise
    planner, traced = captured
    if request.planners is not None:
        request.planners[key] = captured
    if request.differentiated:
        sections, given = planner.program.sections, traced.variables.inputs.items()
        engine.sections.update(
            (own, sections[t.name]) for own, (_, t) in given if t.name in sections
        )
    total, own_rows = request.local_rows or (inputs.rows, {})
    with tf.device(SOURCE if request.prefetched else engine.layout.host):
        total = inputs.checked(total)
    layout = engine.for_at_most(total if isinstance(total, int) else request.most_rows)
    layout = engine.layout if own_rows else layout  # Those rows have been divided already.
    planner = planner.variant(request.uncompiled, request.omit).on(layout)
    return Lowered(planner, traced, inputs, engine.slices(total, own_rows, layout))


def _check_may_be_traced(
    engine: Engine, model: keras.Layer, code: UserCode, request: Request, scores: bool
) -> None:
    """Raise `MustRunAsWritten` unless a trace is sure to be the only run of any side effect.

    An eager call may turn out to need real values, and would then have to run again.
    """
    trusts_reading = engine.policy.uses(Shortcut.RETRACE)
    if code.effect and not request.may_add_effects:
        raise MustRunAsWritten(code.effect)
    if engine.is_on_paper or request.is_undivided:
        return
    if tf.executing_eagerly():
        is_unread = not trusts_reading and _has_own_code(model)
        if reason := code.effect or code.asks_if_eager or "is not to be retraced" * is_unread:
            raise MustRunAsWritten(reason)
    elif code.effect:
        metrics = keras_training.metric_code(model) if scores else []
        reads_weights = bool(metrics) and UserCode(None, *metrics).reaches_weights
        if code.may_need_retracing or reads_weights or not trusts_reading:
            raise MustRunAsWritten(code.effect)


def _has_own_code(model: keras.Layer) -> bool:
    return any(map(layer_traits.runs_own_code, keras_graphs.operations_in(model)))


def _final(obstacle: BaseException, model: keras.Layer, code: UserCode) -> BaseException:
    """Return the error to show, where any other way would repeat the code's side effects."""
    error = obstacle.__cause__ or ValueError(f"'{model.name}' cannot be spread, as {obstacle}.")
    tf_graphs.append_to_error(
        error,
        f"The Python code of '{model.name}' {code.effect}, so it is not run a second time. If it "
        f"works in plain Keras, set {shortcuts.VARIABLE}={Shortcut.RETRACE.value}.",
    )
    return error


def _captured_before(
    engine: Engine, key: tuple[Hashable, ...], request: Request
) -> Captured | None:
    """Return an earlier capture of the same step that serves this one too."""
    for other, captured in (request.planners or {}).items():
        planner, traced = captured
        # Each of Keras's traces must have the effects of the model's Python code again.
        repeats = traced.has_python_effects or not engine.policy.uses(Shortcut.PLAN_CACHE)
        if repeats and not (engine.is_on_paper or request.is_undivided):
            continue
        # A trace that was found to hold at any size of batch is the trace at an open size.
        is_open = key[1] is None and not traced.recorder.needs_these_rows
        if other == key or (is_open and other[:1] + other[2:] == key[:1] + key[2:]):
            if planner.program.suits(_traffic(engine, traced, request)):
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
    code: UserCode,
) -> Captured:
    """Trace, shard and lower the call.

    It is always traced, because Python may have changed it, but the rest is done once.
    """
    fingerprint_of = functools.cache(fingerprint)
    has_own_code = _has_own_code(model) or (not penalties and layer_traits.has_own_scoring(model))
    is_unread = has_own_code and not engine.policy.uses(Shortcut.RETRACE)
    call = trace.TraceRequest(
        model,
        function,
        inputs,
        engine.layout.devices[0],
        _statistics(engine),
        code,
        engine.capacity,
        outputs_only=request.outputs_only,
        own_rows_only=request.own_rows_only,
        differentiated=request.differentiated,
        scores=not penalties,
        tables_on_device=request.tables_on_device,
        at_real_size=bool(code.effect) or is_unread,
        is_new=lambda traced: (key, fingerprint_of(traced)) not in engine.checked,
    )
    with holding(_dividing, engine):
        traced = tracer.trace(call)
    if request.differentiated and (not tf.executing_eagerly() or tf_tapes.is_recording()):
        derivative_limits.check(traced, inputs)
    _stream_weights_if_needed(engine, traced, request)
    found, traffic = fingerprint_of(traced), _traffic(engine, traced, request, inputs.rows)
    # One plan serves every size of batch, unless the trace has a size built in.
    alike = key if traced.recorder.needs_these_rows else (key[0], *key[2:]), found, traffic
    planner = engine.planners.get(alike)
    if planner is None:
        sharding = propagate(traced, traced.results(penalties), request.differentiated)
        ends = _stage_ends(engine, model, traced, sharding, request)
        numbers = Numbers.of(engine.template, request.jit_compile)
        program = Program(traced, sharding, ends, traffic, numbers)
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
    is_kept = found and engine.policy.uses(Shortcut.PLAN_CACHE)
    if is_kept and not any(tf.is_symbolic_tensor(outer) for outer, _ in traced.graph.captures):
        most = _REMEMBERED_CALLS * (1 if model is engine.template else _REMEMBERED_LAYERS)
        engine.planners = dict([*engine.planners.items(), (alike, planner)][-most:])
        if not traced.recorder.needs_these_rows:
            engine.checked = [*engine.checked, (key, found)][-most:]
    return Captured(planner, traced)


def _statistics(engine: Engine) -> Statistics:
    if len(engine.slices(0).sizes) == 1:
        return Statistics.AS_WRITTEN
    if engine.options.normalizes_slices:
        return Statistics.BY_SLICE
    pools = engine.policy.uses(Shortcut.POOLED_MOMENTS)
    return Statistics.POOLED if pools else Statistics.AS_WRITTEN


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


def _traffic(
    engine: Engine, traced: trace.Trace, request: Request, rows: Count | None = None
) -> WeightTraffic:
    variables, policy = traced.variables, engine.policy
    # A stateless scope gives the weights other values than the cache would find in their storage.
    caches = policy.uses(Shortcut.WEIGHT_CACHE) and keras_calls.stateless_scope() is None
    is_fixed = request.is_fixed if caches and not policy.reshard_after_forward else None
    fixed = frozenset(
        tensor.name
        for key, (variable, tensor) in variables.inputs.items()
        if is_fixed and key not in variables.updates and is_fixed(variable)
    )
    if policy.clustered:  # whatever their devices, the processes must cut the step alike
        return WeightTraffic(fixed, CLUSTER_SECTIONS, by_time=True)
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
    is_free = overlaps and not policy.reshard_after_forward and isinstance(rows, int)
    # Rounded up, so that batches of much the same size share a plan.
    own = 2 ** (engine.slices(rows).sizes[0] - 1).bit_length() if is_free else None
    room = engine.capacity.total * _OF_A_SECTION
    return WeightTraffic(fixed, sections, not policy.reshard_after_forward, fewest, away, own, room)


def _finish_building(
    engine: Engine,
    model: keras.Layer,
    function: Callable[..., Nest],
    arguments: Sequence[Nest],
    request: Request,
    way: bool,
    code: UserCode,
) -> None:
    """Build the layers that are not built yet.

    Some layers create their variables only when they first see real tensors.
    """
    mode = repr((id(model), way, keras_calls.call_arguments()))
    if mode not in engine.built_for:
        if not all(layer.built for layer in keras_graphs.layers_in(model)):
            is_asked_for = request.is_undivided or (engine.is_on_paper and request.may_add_effects)
            if code.effect and not is_asked_for:
                engine.built_for.update([] if engine.is_on_paper else [mode])
                raise MustRunAsWritten("")  # That run builds them.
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
