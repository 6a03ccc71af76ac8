"""Turn the state of a trace's random generators into values, which go through its loops.

A seed that is drawn from inside a loop or a conditional is traced as a variable of the trace's own.
Code that writes a variable must run once, so it is rebuilt to hand the seed from turn to turn.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.tracing import ops, replay, tf_random
from replicate.tracing.replay import State
from replicate.tracing.trace import Trace

_TF_RANDOM = tf_random.NAME  # Any other entry of the state has the name of its handle.


def needed_directly(trace: Trace, differentiated: bool) -> set[int]:
    """Return the ids of the seeds that code draws from which cannot be rebuilt."""
    return {
        key
        for key, handle in trace.variables.seed_handles.items()
        for op in handle.consumers()
        if op.type in ops.CONTAINERS and not replay.can_rebuild(op, differentiated)
    }


def thread(trace: Trace, differentiated: bool) -> None:
    """Edit the trace, with its graph as the default one."""
    handles = {handle.name for handle in trace.variables.seed_handles.values()}
    if not handles and not any(map(tf_random.has_twin, ops.within(trace.operations))):
        return
    edit, state = functools.partial(_edited, trace, tf_random.Twins()), State()
    made: dict[str, range] = {}
    replacements: dict[str, tf.Tensor] = {}
    dropped: list[tf.Operation] = []
    for op in trace.operations:
        start, outputs = trace.graph.num_operations(), None
        has_twins = any(map(tf_random.has_twin, ops.within([op])))
        if op.type == "VarHandleOp" and op.outputs[0].name in handles:
            state[op.outputs[0].name] = tf.zeros([2], tf.int64)  # until its first assignment
            dropped.append(op)
        elif op.type not in ops.CONTAINERS:
            outputs = edit(op, list(op.inputs), state)
        elif _takes(op, handles) or (has_twins and replay.can_rebuild(op, differentiated)):
            own = {t.name: state[t.name] for t in op.inputs if t.name in handles}
            own |= {_TF_RANDOM: _tf_state(trace, state)} if has_twins else {}
            outputs = replay.rebuilt(op, list(op.inputs), edit, own)
            state |= own
        if outputs is not None:
            dropped.append(op)
            for old, new in zip(op.outputs, outputs, strict=True):
                replacements[old.name] = new
                tf_graphs.redirect_readers(old, new)
        made[op.name] = range(start, trace.graph.num_operations())
    if _TF_RANDOM in state:
        trace.variables.updates[id(tf_random.state())] = tf_random.state(), state[_TF_RANDOM]
    trace.adopt(made, replacements)
    trace.drop(dropped)


def _takes(op: tf.Operation, handles: set[str]) -> bool:
    return any(tensor.name in handles for tensor in op.inputs)


def _tf_state(trace: Trace, state: State) -> tf.Tensor:
    if _TF_RANDOM not in state:
        state[_TF_RANDOM] = trace.variables.declare(tf_random.state(), [2])
    return state[_TF_RANDOM]


def _edited(
    trace: Trace, twins: tf_random.Twins, op: tf.Operation, inputs: list[tf.Tensor], state: State
) -> Sequence[tf.Tensor] | None:
    def take_state() -> tf.Tensor:
        value = _tf_state(trace, state)
        state[_TF_RANDOM] = tf_random.advanced(value)
        return value

    if tf_random.has_twin(op):
        return [twins.of(op, inputs, take_state)]
    if not inputs or inputs[0].dtype != tf.resource or inputs[0].name not in state:
        return None
    if op.type == "AssignVariableOp":
        state[inputs[0].name] = tf.ensure_shape(inputs[1], [2])
        return []
    return [state[inputs[0].name]] if op.type == "ReadVariableOp" else inputs
