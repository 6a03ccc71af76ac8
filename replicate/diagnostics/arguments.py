"""Check and convert the arguments that the diagnostics share."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from replicate.model import ParallelModel


def check_parallel(parallel: object) -> None:
    if not isinstance(parallel, ParallelModel):
        raise TypeError(
            "Expected the model that `replicate.to_multi_gpu` returned, not its template. "
            f"Received: parallel={parallel!r}"
        )


def one_batch(caller: str, *parts: Any) -> Any:
    """Return the inputs, targets and sample weights as a step takes them, in the host's memory."""
    with tf.device("CPU:0"):
        return keras.utils.pack_x_y_sample_weight(*(_as_tensors(caller, part) for part in parts))


def _as_tensors(caller: str, data: Any) -> Any:
    if isinstance(data, tf.data.Dataset | keras.utils.PyDataset) or hasattr(data, "__next__"):
        raise TypeError(
            f"Expected one batch. Received: {type(data).__name__}. Take a batch from it, as in "
            f"`{caller}(parallel, *next(iter(dataset)))`."
        )

    def convert(leaf: Any) -> Any:
        if leaf is None or tf.is_tensor(leaf):
            return leaf
        array = np.asarray(leaf)
        return tf.constant(array, keras.config.floatx() if array.dtype == "float64" else None)

    is_numbers = isinstance(data, list) and all(map(np.isscalar, tf.nest.flatten(data)))
    return convert(data) if is_numbers else tf.nest.map_structure(convert, data)
