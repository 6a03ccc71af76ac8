"""Move TensorFlow's variables, and read from a graph which of them it writes."""

import ctypes
import functools

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

_WORD = ctypes.sizeof(ctypes.c_void_p)


def move(variable: tf.Variable, label: str, empties: bool) -> None:
    """Move a variable to the current device. TensorFlow's errors will call it `label`.

    Every Python reference follows, since the variable and its handle stay the same objects, and a
    traced function looks into the handles that it has captured at each call. A dataset holds the
    old storage itself. With `empties` it then fails, and does not go on with old values.
    """
    other = tf.raw_ops.VarHandleOp(
        dtype=variable.dtype,
        shape=variable.shape,
        shared_name=context.anonymous_name(),
        debug_name=label,
    )
    tf.raw_ops.AssignVariableOp(resource=other, value=variable.read_value())
    own, new = _contents(variable.handle), _contents(other)
    own.value, new.value = new.value, own.value
    if empties:
        with tf.device(other.device):
            tf.raw_ops.AssignVariableOp(resource=other, value=tf.zeros([0], variable.dtype))


def _contents(tensor: tf.Tensor) -> ctypes.c_void_p:
    """Return the field in which an eager tensor points to TensorFlow's own record of it."""
    return ctypes.c_void_p.from_address(id(tensor) + _contents_offset())


@functools.cache
def _contents_offset() -> int:
    """Find that field, which comes just before the tensor's serial number. This only reads."""
    with tf.device("CPU:0"):
        tensors = [tf.identity(0.0) for _ in range(3)]
    found = [
        offset - _WORD
        for offset in range(object.__basicsize__ + _WORD, type(tensors[0]).__basicsize__, _WORD)
        if all(ctypes.c_int64.from_address(id(t) + offset).value == t._id for t in tensors)
    ]
    if len(found) != 1:
        raise RuntimeError(
            f"replicate cannot move variables in TensorFlow {tf.__version__}. Install "
            "keras-replicate again, so that pip chooses a version that it supports."
        )
    return found[0]


def mark_as_scratch(variable: tf.Variable) -> tf.Variable:
    """Note that a variable is one of this library's own, and holds none of the user's state."""
    variable.handle._is_scratch = True
    return variable


def state_in(graph: tf.Graph) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Return the user's resources that a function's graph has captured, from the oldest.

    Each is a handle, with the placeholder that stands for it.
    """
    found = [
        (handle, placeholder)
        for handle, placeholder in graph.captures
        if placeholder.dtype == tf.resource and not hasattr(handle, "_is_scratch")
    ]
    return sorted(found, key=lambda pair: pair[0]._id)


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """Return the handles that the op may write through. When in doubt, TensorFlow says it may."""
    return list(get_read_write_resource_inputs(op)[1])


def writers(handle: tf.Tensor) -> list[tf.Operation]:
    return [op for op in handle.consumers() if any(own is handle for own in written_by(op))]


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """Return the type of the variable behind an eager handle, or None for any other resource."""
    data = handle._handle_data
    with tf.device(handle.device):
        is_variable = (
            data and data.shape_and_type and tf.raw_ops.VarIsInitializedOp(resource=handle)
        )
    return tf.as_dtype(data.shape_and_type[0].dtype) if is_variable else None
