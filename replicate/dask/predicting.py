"""Predict lazily over Dask collections."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.dask import gpus
from replicate.dask.chunks import Chunks, for_keras
from replicate.dask.snapshots import Snapshot
from replicate.model import ParallelModel
from replicate.parameters import layer_traits
from replicate.util import devices, limits


def predict(
    model: keras.Model | str | os.PathLike[str],
    data: Any,
    *,
    batch_size: int = 256,
    custom_objects: dict[str, Any] | None = None,
) -> Any:
    """Return the model's predictions, lazily and in the order of the rows.

    Args:
        model: A model, a parallel model or a checkpoint's path. Its weights are taken now.
        data: A Dask array or data frame, or a list or dict of them.
        batch_size: The rows that a worker predicts at once.
        custom_objects: For a path, as in `keras.saving.load_model`.

    Returns:
        Dask arrays, in the structure of the model's outputs.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        >>> replicate.dask.predict(model, da.ones((100, 8), chunks=30)).compute().shape
        (100, 1)
    """
    limits.check_count("batch_size", batch_size)
    devices.grow_into_memory()  # this process loads the model too, and may be beside the workers
    chunks, snapshot = Chunks.of(data), _snapshot(model, custom_objects)
    outputs = _output_specs(snapshot, chunks.specs)
    specs = keras.tree.flatten(outputs)
    sent = dask.delayed(snapshot, name=f"model-{snapshot.key}", traverse=False)
    settings = dask.delayed((chunks.specs, specs, batch_size), traverse=False)
    results = [dask.delayed(_predict_chunk)(sent, settings, *chunk) for chunk in chunks.parts]

    def joined(position: int, spec: tf.TensorSpec) -> da.Array:
        shape = [math.nan if size is None else size for size in spec.shape[1:]]
        blocks = [
            da.from_delayed(result[position], (rows, *shape), spec.dtype.as_numpy_dtype)
            for result, rows in zip(results, chunks.sizes, strict=True)
        ]
        return da.concatenate(blocks, allow_unknown_chunksizes=True)

    return keras.tree.pack_sequence_as(outputs, [joined(*pair) for pair in enumerate(specs)])


def _snapshot(model: Any, custom_objects: dict[str, Any] | None) -> Snapshot:
    key = ""
    if isinstance(model, str | os.PathLike):
        path, model = model, keras.saving.load_model(model, custom_objects, compile=False)
        if os.path.isfile(path):
            key = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    if not isinstance(model, keras.Model) or not model.built:
        raise TypeError(
            f"Expected a built model, a parallel model or a checkpoint's path. Received: {model!r}"
        )
    for layer in filter(layer_traits.is_stateful_rnn, keras_graphs.layers_in(model)):
        raise ValueError(
            f"Layer '{layer.name}' is stateful, and Dask takes chunks in any order. Use "
            "`model.predict(replicate.dask.dataset(x, shuffle=False))`."
        )
    template = model.template if isinstance(model, ParallelModel) else model
    return Snapshot.of(template, compiled=False, key=key)


def _output_specs(snapshot: Snapshot, inputs: Any) -> Any:
    """Trace the copy that the workers will load, so that a model that cannot travel fails here."""
    loaded = snapshot.shared()
    with loaded.lock:
        step = tf.function(lambda x: loaded.model.predict_step((x,)), autograph=False)
        outputs = step.get_concrete_function(inputs).structured_outputs
    for output in keras.tree.flatten(outputs):
        if not isinstance(output, tf.Tensor) or not output.shape.rank:
            raise TypeError(
                f"Expected dense outputs with the batch as their first axis. Received: {output}. "
                "A Dask array can hold no others; end the model with a layer that pads."
            )
    return keras.tree.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), outputs)


def _predict_chunk(snapshot: Snapshot, settings: Any, *chunk: Any) -> list[np.ndarray]:
    gpus.take_share()
    inputs, outputs, batch_size = settings
    arrays, loaded, batches = for_keras(chunk), snapshot.shared(), []
    for start in range(0, len(arrays[0]), batch_size):
        rows = [tf.constant(array[start : start + batch_size]) for array in arrays]
        with loaded.lock:
            found = loaded.model.predict_on_batch(keras.tree.pack_sequence_as(inputs, rows))
        batches.append(keras.tree.flatten(found))
    if not batches:
        return [
            np.zeros([0, *(n or 0 for n in o.shape[1:])], o.dtype.as_numpy_dtype) for o in outputs
        ]
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
