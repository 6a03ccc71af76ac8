"""Hold a traced call's weights, and its largest activations, against the memory of a GPU."""

import dataclasses

from replicate._compat import tf_devices
from replicate.driver.calls import Call
from replicate.driver.target import Target
from replicate.emit.errors import OutOfMemory
from replicate.emit.process_group import ProcessGroup
from replicate.ir.layout import Layout
from replicate.ir.parameters import item_size
from replicate.lowering.chunk_regions import ChunkLimits
from replicate.lowering.program import Program
from replicate.lowering.work import UNKNOWN_LENGTH
from replicate.parameters.owners import bytes_of
from replicate.parameters.wide_layers import UNLIMITED, Capacity
from replicate.tracing.spans import Role
from replicate.tracing.trace import Trace
from replicate.util import units
from replicate.util.shortcuts import Shortcut

_LONG = 2**15  # positions
FULL = 0.75  # Weights that take so much of a GPU leave too little for anything else.


def of(layout: Layout, group: ProcessGroup) -> Capacity:
    """Return the memory of the smallest GPU. Every process must cut its weights alike."""
    limits = tf_devices.memory_limits()
    own = min(limits.get(device, UNLIMITED.total) for device in layout.devices)
    return Capacity(-group.largest("to_multi_gpu", -own))


def bytes_on_devices(trace: Trace, differentiated: bool) -> tuple[int, int]:
    """Return the size of the weights that the devices read, and of the largest that is in blocks.

    Both count the gradients, and neither is less than an int8 layer's size in floats, for XLA may
    convert all of its blocks at once.
    """
    blocks = trace.recorder.blocks
    cut, total, largest = {block.of for block in blocks.found.values()}, 0, blocks.largest
    for variable, tensor in trace.variables.inputs.values():
        size = bytes_of(variable) * (1 + (differentiated and variable.trainable))
        roles = {trace.roles.get(op.name) for op in tensor.consumers()}
        total += size if tensor.name in cut or roles - {Role.LOOKUP} else 0
        largest = max(largest, size * (tensor.name in cut))
    return max(total, largest), largest


def with_room_for(call: Call, target: Target, trace: Trace) -> tuple[Target, str]:
    """Turn `recompute` on if one layer is too wide for a GPU, and then give the reason too.

    Generation, and inference under "auto", do so for any model that is too large.
    """
    mode, limit = call.spec.mode, target.capacity.total
    total, widest = bytes_on_devices(trace, mode.differentiated)
    is_free = mode.is_undivided or (
        (target.auto or target.auto_micro_batches) and not mode.differentiated
    )
    needed = total if is_free else widest
    if needed <= FULL * limit or target.layout.stages > 1 or target.recompute:
        return target, ""
    return dataclasses.replace(target, recompute=True), (
        f"{'The model' if is_free else 'A layer of'} '{call.template.name}' needs "
        f"{units.size(needed)}, and a GPU has {units.size(limit)}."
    )


def chunk_limits(call: Call, target: Target, trace: Trace) -> ChunkLimits:
    """Say which tensors are too large to be made whole.

    With `recompute` memory is short, so smaller ones count, and an open length may be any.
    """
    capacity, request = target.capacity, call.request
    if capacity.total == UNLIMITED.total or not target.policy.uses(Shortcut.CHUNKS):
        return ChunkLimits()
    rows = target.rows_of_a_slice(call.spec.rows or request.usual_rows or request.most_rows)
    if target.recompute:
        return ChunkLimits.of(trace, rows, _LONG, capacity.block // 2, capacity.total)
    return ChunkLimits.of(trace, rows, UNKNOWN_LENGTH, capacity.largest_whole, capacity.total)


def check_each_weight_fits(program: Program, capacity: Capacity, differentiated: bool) -> None:
    """Refuse a weight that no setting could bring onto a GPU."""
    for variable, tensor in program.trace.variables.inputs.values():
        if tensor.name in program.sections:
            parameter = program.parameters[tensor.name]
            trains = differentiated and variable.trainable
            size = parameter.elements * item_size(parameter.wire)
            if size * (1 + trains) > capacity.total:
                message = (
                    f"The weight '{variable.path}' takes {units.size(size)}"
                    f"{', and as much again for its gradient' * trains}, but a GPU has "
                    f"{units.size(capacity.total)}. Only Dense, EinsumDense and embedding layers "
                    "can be cut into blocks, in floats or int8, and with no method overridden. Use "
                    "one of those, or divide this layer into several smaller ones."
                )
                raise OutOfMemory(None, None, message)
