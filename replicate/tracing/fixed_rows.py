"""Spread code that reads the batch's size in Python, as `x.shape[0]` does.

With the batch left open such a layer fails, or quietly does something else. It is traced at the
real size instead, as on one device, and then its ops are made again with the batch open.
"""

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.tracing import ops
from replicate.tracing.trace import Trace

# The input that is a shape, by op.
_SHAPES = {
    "BroadcastTo": 1,
    "Conv2DBackpropInput": 0,
    "Fill": 0,
    "Reshape": 1,
    "Slice": 2,
    "Tile": 1,
}


def reopen(trace: Trace, rows: int) -> None:
    """Make the ops that were traced at a fixed size again, on the inputs that are open.

    Where a shape starts with a multiple of `rows`, it is given that multiple of the open size.
    For this batch that is the same number, so a wrong guess changes no value.
    """
    replacements: dict[str, tf.Tensor] = {}
    made: dict[str, range] = {}
    size = None
    for op in trace.operations:
        start = trace.graph.num_operations()
        inputs = [replacements.get(tensor.name, tensor) for tensor in op.inputs]
        if op.name in trace.recorder.fixings:
            replacements[op.outputs[0].name] = inputs[0]
            if op.outputs[0].shape[:1] == [rows] and size is None:
                size = tf.shape(inputs[0])[0]
        elif op.type == "Const" and size is not None and trace.is_fixed(op):
            replacements.update(_open_constant(op.outputs[0], rows, size))
        elif op.name in trace.recorder.first_axes or _can_copy(op):
            position = 0 if ops.is_draw(op) else _SHAPES.get(op.type)
            if position is not None and size is not None and trace.is_fixed(op):
                inputs[position] = _with_open_rows(inputs[position], rows, size)
            if any(new is not old for new, old in zip(inputs, op.inputs, strict=True)):
                if trace.is_fixed(op) and op.name not in trace.recorder.first_axes:
                    outputs = _copy(op, inputs)
                    replacements.update(zip((t.name for t in op.outputs), outputs, strict=True))
                else:
                    for i, tensor in enumerate(inputs):
                        tf_graphs.set_input(op, i, tensor)
        made[op.name] = range(start, trace.graph.num_operations())
    trace.adopt(made, replacements)


def _can_copy(op: tf.Operation) -> bool:
    """Tell whether the op can be made again on open inputs.

    Code that an op holds has the size built in. It keeps its inputs, and so runs once.
    """
    is_plain = op.type not in ops.CONTAINERS | ops.PYTHON and not ops.has_effect(op)
    return is_plain and not tf_gradients.has_users_gradient(op)


def _with_open_rows(shape: tf.Tensor, rows: int, size: tf.Tensor) -> tf.Tensor:
    value = tf.get_static_value(shape)
    if value is None or value.ndim != 1 or not value.size or value[0] < rows or value[0] % rows:
        return shape
    return tf.stack([tf.cast(size * int(value[0] // rows), shape.dtype), *value[1:]])


def _open_constant(tensor: tf.Tensor, rows: int, size: tf.Tensor) -> dict[str, tf.Tensor]:
    """Open the batch axis of a constant whose rows are all alike.

    TensorFlow makes small tensors of zeros or ones into constants.
    """
    if tensor.shape.rank < 2 or tensor.shape[0] != rows or rows == 1:
        return {}
    value = tf.get_static_value(tensor)
    if (value != value[:1]).any():
        return {}
    return {tensor.name: tf.broadcast_to(value[:1], [size, *value.shape[1:]])}


def _copy(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    if op.type == "EnsureShape":
        return inputs
    attributes = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    dtypes = [tensor.dtype for tensor in op.outputs]
    return op.graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attributes).outputs
