"""Make the ops of a traced function, loop or conditional again, in the graph at hand."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from replicate._compat import tf_functions, tf_gradients, tf_graphs
from replicate.tracing import ops

Remake = Callable[[tf.Operation, list[tf.Tensor]], Sequence[tf.Tensor]]
State = dict[str, tf.Tensor]
# An edit returns what takes the place of an op's outputs, or None. It may change the state.
Edit = Callable[[tf.Operation, list[tf.Tensor], State], Sequence[tf.Tensor] | None]


def replay(graph: tf.Graph, arguments: Sequence[tf.Tensor], remake: Remake) -> list[tf.Tensor]:
    """Call `remake` for each op in turn, with its new inputs, and return the new outputs."""
    values = dict(zip((tensor.name for tensor in graph.inputs), arguments, strict=True))
    for op in graph.get_operations():
        if op.type not in ("NoOp", "Placeholder"):
            made = remake(op, [values[tensor.name] for tensor in op.inputs])
            values.update(zip((tensor.name for tensor in op.outputs), made, strict=False))
    return [values[tensor.name] for tensor in graph.outputs]


def copied(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return tf_graphs.copy_of(op, inputs).outputs


def can_rebuild(op: tf.Operation, differentiated: bool) -> bool:
    """Tell whether `rebuilt` would keep all that a loop, a conditional or a call does."""
    if tf_functions.is_compiled_call(op) or tf_graphs.is_old_style(op):
        return False
    # A custom gradient's code holds the old graph's tensors.
    if differentiated and any(map(tf_gradients.replaces_gradient, ops.within([op]))):
        return False
    graphs = tf_graphs.called_graphs(op)
    # A loop's condition can hand no state on.
    if op.type in ops.LOOPS and ops.has_draws(graphs[0].get_operations()):
        return False
    inner = (each for graph in graphs for each in graph.get_operations())
    return all(can_rebuild(each, differentiated) for each in inner if _holds_draws(each))


def rebuilt(op: tf.Operation, inputs: list[tf.Tensor], edit: Edit, state: State) -> list[tf.Tensor]:
    """Make a loop or a conditional again with its ops edited, or else inline a call so.

    The state goes through each turn or branch, and is left as the last one leaves it.
    """

    def through(graph: tf.Graph, given: list[tf.Tensor], before: State) -> _Results:
        after = dict(before)
        return replay(graph, given, functools.partial(_remade, edit, after)), after

    graphs, outer = tf_graphs.called_graphs(op), tf.compat.v1.get_default_graph()
    start = outer.num_operations()
    if op.type in ops.LOOPS:
        outputs, after = _loop(op, inputs, through, state)
    elif op.type in ops.CALLS:
        outputs, after = through(graphs[0], inputs, state)
    else:
        branches = [functools.partial(through, graph, inputs[1:], state) for graph in graphs]
        if op.type.endswith("If"):
            outputs, after = tf.cond(inputs[0], *branches)
        else:
            outputs, after = tf.switch_case(inputs[0], branches)
    for made in outer.get_operations()[start:]:
        if made.type in ops.LOOPS | ops.BRANCHES:  # A draw's shape may depend on the slice's rows.
            tf_graphs.pass_constants_in(made)
    state.update(after)
    for old, new in zip(op.outputs, outputs, strict=True):
        new.set_shape(old.shape)
    return outputs


_Results = tuple[list[tf.Tensor], State]


def _holds_draws(op: tf.Operation) -> bool:
    return op.type in ops.CONTAINERS and ops.has_draws([op])


def _remade(
    edit: Edit, state: State, op: tf.Operation, inputs: list[tf.Tensor]
) -> Sequence[tf.Tensor]:
    if op.type in ops.CONTAINERS:
        has_state = any(tensor.dtype == tf.resource and tensor.name in state for tensor in inputs)
        is_edited = has_state or _holds_draws(op)
        return rebuilt(op, inputs, edit, state) if is_edited else copied(op, inputs)
    edited = edit(op, inputs, state)
    return copied(op, inputs) if edited is None else edited


def _loop(
    op: tf.Operation,
    inputs: list[tf.Tensor],
    through: Callable[[tf.Graph, list[tf.Tensor], State], _Results],
    state: State,
) -> _Results:
    condition, body = tf_graphs.called_graphs(op)
    # The others are captured, or the gradient would save a copy of each weight for every turn.
    changing = [i for i, given in enumerate(body.inputs) if given is not body.outputs[i]]

    def with_constants(values: list[tf.Tensor]) -> list[tf.Tensor]:
        by_position = dict(zip(changing, values, strict=True))
        return [by_position.get(i, tensor) for i, tensor in enumerate(inputs)]

    def turn(values: list[tf.Tensor], before: State) -> _Results:
        outputs, after = through(body, with_constants(values), before)
        return [outputs[i] for i in changing], after

    most = inputs[1]  # TensorFlow's own second variable, which is -1 where there is no limit
    values, after = tf.while_loop(
        lambda values, before: through(condition, with_constants(values), before)[0][0],
        turn,
        ([inputs[i] for i in changing], state),
        ([body.inputs[i].shape for i in changing], {k: t.shape for k, t in state.items()}),
        parallel_iterations=op.get_attr("parallel_iterations"),
        maximum_iterations=None if tf.get_static_value(most) == -1 else most,
    )
    return with_constants(values), after
