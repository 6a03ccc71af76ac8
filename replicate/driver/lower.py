"""Take a call through tracing, sharding and lowering, or find that this has been done."""

import contextvars
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from replicate._compat import keras_training, tf_graphs
from replicate.driver import capacity, traffic
from replicate.driver.calls import Call, MustRunAsWritten, OtherDevices
from replicate.driver.lowered import Lowered
from replicate.driver.memo import Memo, ProgramKey
from replicate.driver.planner import Planner
from replicate.driver.target import Target
from replicate.lowering import stage_cuts
from replicate.lowering.program import Program
from replicate.parameters import layer_traits
from replicate.sharding.fixed_point import propagate
from replicate.sharding.strategies import Sharding
from replicate.tracing import derivative_limits, tracer
from replicate.tracing.batch_norm import Statistics
from replicate.tracing.descriptions import fingerprint
from replicate.tracing.draws import Numbers
from replicate.tracing.trace import Trace, TraceRequest, Unspreadable, Untraceable
from replicate.tracing.user_code import UserCode
from replicate.util import shortcuts
from replicate.util.changes import holding
from replicate.util.shortcuts import Shortcut

_tracing: contextvars.ContextVar[tuple[keras.Model, Target]] = contextvars.ContextVar("tracing")


def claim_own_devices(template: keras.Model, target: Target) -> None:
    """Refuse to be traced inside a parallel model that has other devices.

    On the same devices, the enclosing model's slices will do.
    """
    outer, its_target = _tracing.get((template, target))
    if outer is not template and its_target.layout.devices != target.layout.devices:
        raise OtherDevices


def lower(call: Call, target: Target, memo: Memo) -> Lowered:
    """Lower the call. It changes neither value, moves no variable and emits no op.

    An eager call is always traced, because Python may have changed it, but the rest is done once.
    """
    if found := _captured_before(call, target):
        return found
    mode, spec, place = call.spec.mode, call.spec, target.for_program()
    fingerprint_of = functools.cache(fingerprint)
    traced = _trace(
        call, target, lambda t: ProgramKey(spec, place, fingerprint_of(t)) in memo.checked
    )
    fitted, why_recompute = capacity.with_room_for(call, target, traced)
    # One program serves every size of batch, unless the trace has a size built in.
    is_open, travel = not traced.recorder.needs_these_rows, traffic.of(call, fitted, traced)
    limits = capacity.chunk_limits(call, fitted, traced)
    own_spec = spec.at_any_size() if is_open else spec
    key = ProgramKey(own_spec, place, fingerprint_of(traced), travel, limits)
    planner = known = memo.planners.get(key)
    if planner is None:
        sharding = propagate(traced, traced.results(not spec.scores), mode.differentiated)
        ends = _stage_ends(call, fitted, traced, sharding)
        numbers = Numbers.of(call.template, mode.jit_compile)
        program = Program(traced, sharding, ends, travel, numbers, limits)
        planner = Planner(program, fitted, mode, memo.functions)
    holds_a_graph = any(tf.is_symbolic_tensor(outer) for outer, _ in traced.graph.captures)
    is_kept = target.policy.uses(Shortcut.PLAN_CACHE) and not target.on_paper
    if key.fingerprint and is_kept and not holds_a_graph:
        memo.planners[key] = planner
        if is_open:
            memo.checked[ProgramKey(spec, place, key.fingerprint)] = None
        memo.forget_the_oldest(calls_layers=call.body.model is not call.template)
    if call.request.captures is not None:
        call.request.captures[spec, place] = planner, traced
    return _on_this_batch(call, fitted, planner, traced, why_recompute)._replace(is_new=not known)


def _on_this_batch(
    call: Call, target: Target, planner: Planner, traced: Trace, why_recompute: str
) -> Lowered:
    request, total = call.request, call.total_rows
    own_rows = request.local_rows[1] if request.local_rows else {}
    if not own_rows:  # Those rows have been divided already.
        target = target.for_at_most(total if isinstance(total, int) else request.most_rows)
    slices = target.slices(total, own_rows)
    return Lowered(planner, traced, call.inputs, slices, target, why_recompute)


def _captured_before(call: Call, target: Target) -> Lowered | None:
    """Use an earlier capture of the same step, if it serves this one too."""
    place, may_skip_effects = target.for_program(), target.on_paper or call.spec.mode.is_undivided
    for (spec, its_place), (planner, traced) in (call.request.captures or {}).items():
        # Each of Keras's traces must have the effects of the model's Python code again.
        repeats = traced.has_python_effects or not target.policy.uses(Shortcut.PLAN_CACHE)
        # A trace that was found to hold at any size of batch is the trace at an open size.
        serves = {spec, spec if traced.recorder.needs_these_rows else spec.at_any_size()}
        if call.spec in serves and its_place == place and (may_skip_effects or not repeats):
            fitted, why_recompute = capacity.with_room_for(call, target, traced)
            limits = capacity.chunk_limits(call, fitted, traced)
            if planner.program.suits(traffic.of(call, fitted, traced), limits):
                return _on_this_batch(call, fitted, planner, traced, why_recompute)
    return None


def _trace(call: Call, target: Target, was_checked: Callable[[Trace], bool]) -> Trace:
    body, mode, code = call.body, call.spec.mode, call.body.code
    _check_may_be_traced(call, target)
    has_own_scoring = body.scores and layer_traits.has_own_scoring(body.model)
    is_trusted = target.policy.uses(Shortcut.RETRACE)
    is_unread = not is_trusted and (has_own_scoring or layer_traits.has_own_code(body.model))
    request = TraceRequest(
        body,
        mode,
        call.inputs,
        target.layout.devices[0],
        _statistics(target),
        target.capacity,
        at_real_size=bool(code.effect) or is_unread,
        is_new=lambda traced: not was_checked(traced),
    )
    try:
        with holding(_tracing, (call.template, target)):
            traced = tracer.trace(request)
        if call.may_go_back:
            derivative_limits.check(traced, call.inputs)
    except (Untraceable, Unspreadable, OtherDevices) as obstacle:
        if code.effect and not target.on_paper:
            raise _final(obstacle, body.model, code) from None
        raise
    return traced


def _check_may_be_traced(call: Call, target: Target) -> None:
    """Raise `MustRunAsWritten` unless a trace is sure to be the only run of any side effect.

    An eager call may turn out to need real values, and would then have to run again.
    """
    model, code = call.body.model, call.body.code
    trusts_reading = target.policy.uses(Shortcut.RETRACE)
    if code.effect and not call.request.may_add_effects:
        raise MustRunAsWritten(code.effect)
    if target.on_paper or call.spec.mode.is_undivided:
        return
    if tf.executing_eagerly():
        is_unread = not trusts_reading and layer_traits.has_own_code(model)
        if reason := code.effect or code.asks_if_eager or "is not to be retraced" * is_unread:
            raise MustRunAsWritten(reason)
    elif code.effect:
        metrics = keras_training.metric_code(model) if call.body.scores else []
        reads_weights = bool(metrics) and UserCode(None, *metrics).reaches_weights
        if code.may_need_retracing or reads_weights or not trusts_reading:
            raise MustRunAsWritten(code.effect)


def _final(obstacle: BaseException, model: keras.Layer, code: UserCode) -> BaseException:
    """Return the error to show, where any other way would repeat the code's side effects."""
    error = obstacle.__cause__ or ValueError(f"'{model.name}' cannot be spread, as {obstacle}.")
    tf_graphs.append_to_error(
        error,
        f"The Python code of '{model.name}' {code.effect}, so it is not run a second time. If it "
        f"works in plain Keras, set {shortcuts.VARIABLE}={Shortcut.RETRACE.value}.",
    )
    return error


def _statistics(target: Target) -> Statistics:
    if not target.divides_batches:
        return Statistics.AS_WRITTEN
    if target.normalizes_slices:
        return Statistics.BY_SLICE
    pools = target.policy.uses(Shortcut.POOLED_MOMENTS)
    return Statistics.POOLED if pools else Statistics.AS_WRITTEN


def _stage_ends(call: Call, target: Target, traced: Trace, sharding: Sharding) -> list[int]:
    stages, count, is_undivided = target.stages, target.layout.stages, call.spec.mode.is_undivided
    ends = stage_cuts.stage_ends(target.pipeline, traced, sharding)
    if is_undivided:  # It may call a part of the model, such as the encoder alone.
        ends += [len(traced.operations)] * (count - 1 - len(ends))
    if call.body.model is not call.template:
        return ends
    if len(ends) + 1 < count:
        raise stage_cuts.CannotCut(
            f"A stage would be empty: the `call` of '{call.template.name}' can be cut in "
            f"{len(ends) + 1}. Received: stages={stages}. Ask for fewer stages, or name "
            "layers that it calls."
        )
    # A weight that lives on one stage, or is cached there, must not be needed on another.
    follows = target.spread or is_undivided
    return stage_cuts.around_weights(ends, dict(target.weights.stages), traced) if follows else ends
