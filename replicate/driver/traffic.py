"""Choose how a call's weights travel: which stay cached, and in how many sections the rest come."""

import tensorflow as tf

from replicate._compat import keras_calls
from replicate.driver import capacity
from replicate.driver.calls import Call
from replicate.driver.target import Target
from replicate.lowering.weight_uses import WeightTraffic
from replicate.plan.sections import CLUSTER_SECTIONS, SECTIONS
from replicate.tracing.trace import Trace
from replicate.util.shortcuts import Shortcut

_OF_A_SECTION = 1 / 32  # of a GPU's memory. Its gradients are held several times as they travel.


def obstacle_to_caching(call: Call, target: Target) -> str:
    if not target.policy.uses(Shortcut.WEIGHT_CACHE):
        return Shortcut.WEIGHT_CACHE.why_off
    if target.recompute:
        return "`recompute` is on"
    if keras_calls.stateless_scope() is not None:
        return "a stateless scope gives the weights other values"
    return "" if call.request.writes is not None else "a graph of your own may assign them"


def of(call: Call, target: Target, traced: Trace) -> WeightTraffic:
    inputs, policy, layout = traced.variables.inputs, target.policy, target.layout
    writes = None if obstacle_to_caching(call, target) else call.request.writes
    fixed = frozenset(
        tensor.name
        for key, (variable, tensor) in inputs.items()
        if writes is not None and key not in traced.variables.updates and writes.spare(variable)
    )
    if policy.clustered:  # whatever their devices, the processes must cut the step alike
        return WeightTraffic(fixed, CLUSTER_SECTIONS, by_time=True)
    where = {tensor.name: target.owner_of(variable) for variable, tensor in inputs.values()}
    travels = policy.packs and len({*where.values(), *layout.devices}) > 1
    # An eager call does one thing at a time, so sections could only save it memory.
    overlaps = travels and not tf.executing_eagerly()
    sections, rows = SECTIONS if overlaps else 1, None
    if travels and target.recompute:
        total = capacity.bytes_on_devices(traced, differentiated=False)[0]
        sections = max(2 * SECTIONS, total // (2 * target.capacity.block))
    elif overlaps and call.spec.rows is not None:
        # Rounded up, so that batches of much the same size share a plan.
        rows = 2 ** (target.rows_of_a_slice(call.spec.rows) - 1).bit_length()
    return WeightTraffic(
        fixed,
        sections,
        by_time=not target.recompute,
        # The next batch is split behind one section, and is sent behind another.
        fewest=1 + bool(call.request.record.prefetched),
        away=tuple((name, owner) for name, owner in where.items() if owner != layout.host),
        rows=rows,
        room=target.capacity.total * _OF_A_SECTION,
    )
