"""Trace ops in the form that XLA compiles once for all their arguments."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from replicate._compat import tf_graphs
from replicate.util.changes import Scope


def dynamic_slices() -> Scope:
    """Give each `tf.slice` of a known size a start that XLA reads as it runs.

    Outside a compiled loop, XLA would compile the program again for each value of that start.
    """

    def rewrite(kind: str | bytes, inputs: Any, attributes: Any, outputs: Any, **_: Any) -> Any:
        if tf.compat.as_str(kind) != "Slice" or tf.executing_eagerly():
            return None
        if not outputs[0].shape.is_fully_defined() or tf.get_static_value(inputs[1]) is not None:
            return None
        sliced = xla.dynamic_slice(inputs[0], tf.cast(inputs[1], tf.int32), list(outputs[0].shape))
        sliced.set_shape(outputs[0].shape)
        return [sliced]

    return tf_graphs.rewriting_ops(rewrite)
