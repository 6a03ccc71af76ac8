"""Propagate placements to a fixed point, then adjust each op in the light of what reads it."""

import functools

import tensorflow as tf

from replicate.ir.graph import Site
from replicate.ir.placements import LOCAL, Shard
from replicate.parameters import layer_traits
from replicate.sharding.propagation import Propagator
from replicate.sharding.strategies import WHOLE, Form, Hints, OpStrategy, Sharding
from replicate.tracing import ops
from replicate.tracing.spans import Role
from replicate.tracing.trace import Trace

_MEASURES = ("Shape", "Size")


def propagate(trace: Trace, results: list[tf.Tensor], differentiated: bool) -> Sharding:
    """Decide how each tensor of the trace lies over the slices, and where each op runs."""
    given, once = trace.stand_ins, _sharing_what_is_written(trace.operations)
    once |= {name for name, role in trace.roles.items() if role is Role.ON_DEVICE}
    hints = Hints(
        roles=trace.roles,
        first_axes=trace.recorder.first_axes,
        data={placeholder.name for placeholder in given.placeholders},
        uneven=given.uneven,
        measured=given.measures,
        differentiated=differentiated,
        results={tensor.name for tensor in results},
        is_per_example=functools.partial(_is_per_example, trace),
    )
    while True:
        propagator = Propagator(trace.specs, hints, once)
        propagator.read(trace.operations)
        if not (more := _lists_to_gather(trace.operations, propagator) - once):
            break
        once |= more
    _skip_needless_splits(trace.operations, propagator)
    return Sharding(results, propagator.specs, propagator.strategies, propagator.heavy, hints)


def _is_per_example(trace: Trace, op: tf.Operation) -> bool:
    span = trace.op_spans.get(op.name)
    return any(layer_traits.is_per_example(s.layer) for s in (span.and_enclosing() if span else []))


def _sharing_what_is_written(operations: list[tf.Operation]) -> set[str]:
    """Return the ops that use a variable which is written.

    They must keep their turn among the writes, and work on the slices has no such turn.
    """
    handles = (
        t for op in operations if ops.writes(op) for t in op.inputs if t.dtype == tf.resource
    )
    return {op.name for handle in handles for op in handle.consumers()}


def _lists_to_gather(operations: list[tf.Operation], propagator: Propagator) -> set[str]:
    """Return the ops that make a tensor list which would have to be moved.

    No move takes a tensor list, so whatever makes one runs once if its reader does.
    """
    return {
        tensor.op.name
        for op in operations
        for tensor, want in zip(op.inputs, propagator.strategies[op.name].wants, strict=True)
        if tensor.dtype == tf.variant and not want.is_met_by(propagator.specs[tensor.name])
    }


def _skip_needless_splits(operations: list[tf.Operation], propagator: Propagator) -> None:
    """Light work on a whole value stays where that is, if its results would only come back.

    So a draw that only feeds work on the whole batch is made once, as one device would make it.
    """
    strategies, results = propagator.strategies, propagator.hints.results
    free_sites: dict[str, set[Site]] = {}  # where else each op could run at no cost
    for op in operations:
        strategy = strategies[op.name]
        if strategy.site is Site.SLICES and _is_light(op, strategy, propagator):
            free_sites[op.name] = {Site.HOST, Site.DEVICE}
            for tensor, want in zip(op.inputs, strategy.wants, strict=True):
                if want.form is Form.ROWS:
                    source = tensor.op.name
                    of_source = free_sites.get(source, {strategies[source].site or Site.HOST})
                    free_sites[op.name] &= of_source - {Site.SLICES}
    for op in reversed(operations):
        if free_sites.get(op.name) and not any(tensor.name in results for tensor in op.outputs):
            readers = (each for tensor in op.outputs for each in tensor.consumers())
            sites = {strategies[r.name].site for r in readers if r.type not in _MEASURES}
            if len(sites) == 1 and sites <= free_sites[op.name]:
                outputs = [spec.replicated() for spec in strategies[op.name].outputs]
                strategies[op.name] = OpStrategy(sites.pop(), [WHOLE] * len(op.inputs), outputs)
                propagator.specs.update(zip((t.name for t in op.outputs), outputs, strict=True))


def _is_light(op: tf.Operation, strategy: OpStrategy, propagator: Propagator) -> bool:
    specs = [propagator.specs[tensor.name] for tensor in op.inputs]
    return (
        all(
            isinstance(spec.placement, Shard) and spec.placement.blocks == 1
            for spec in strategy.outputs
        )
        and all(spec.placement is not LOCAL for spec in specs)
        and propagator.hints.roles.get(op.name) is not Role.ON_SLICES
        and not (ops.is_heavy(op) or op.type in ops.CONTAINERS | ops.PYTHON)
    )
