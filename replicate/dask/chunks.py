"""See any structure of Dask collections as one list of chunks of rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import keras
import numpy as np
import tensorflow as tf
from dask.delayed import Delayed

_ALIGN = "Partition them alike, or call `to_dask_array(lengths=True)` on the data frames."


@dataclasses.dataclass
class Chunks:
    specs: Any  # the structure, with a `tf.TensorSpec` for each collection
    sizes: Sequence[float]  # the rows in each chunk: NaN where Dask does not know
    parts: list[list[Delayed]]  # for each chunk, its part of each collection

    @classmethod
    def of(cls, data: Any) -> "Chunks":
        leaves = keras.tree.flatten(data)
        lazy = [leaf for leaf in leaves if dask.is_dask_collection(leaf)]
        if not lazy or not all(getattr(leaf, "ndim", 0) for leaf in leaves):
            raise TypeError(
                "Expected Dask arrays or data frames with rows, or a list or dict of them. "
                f"Received: {sorted({type(leaf).__name__ for leaf in leaves})}. Data that is in "
                "memory can go straight to Keras."
            )
        arrays = _aligned([_as_array(leaf) for leaf in leaves], _as_array(lazy[0]).chunks[0])
        columns = [array.to_delayed().ravel() for array in arrays]
        specs = [tf.TensorSpec([None, *a.shape[1:]], _keras_dtype(a.dtype)) for a in arrays]
        parts = [list(chunk) for chunk in zip(*columns, strict=True)]
        return cls(keras.tree.pack_sequence_as(data, specs), arrays[0].chunks[0], parts)

    def compute(self, indices: Sequence[int], scheduler: Any = None) -> list[list[np.ndarray]]:
        # Without the cull, each call would send the scheduler the whole collection's graph.
        wanted = [[Delayed(p.key, _graph_of(p)) for p in self.parts[i]] for i in indices]
        return [for_keras(chunk) for chunk in dask.compute(*wanted, scheduler=scheduler)]

    def without_data(self) -> "Chunks":
        return dataclasses.replace(self, parts=[])


def _graph_of(part: Delayed) -> dict[Any, Any]:
    return dict(part.dask.cull({part.key}))


def for_keras(chunk: Sequence[Any]) -> list[np.ndarray]:
    lengths = [len(part) for part in chunk]
    if len(set(lengths)) > 1:
        raise ValueError(f"Expected chunks with the same rows. Received: {lengths} rows. {_ALIGN}")
    return [np.asarray(p, _keras_dtype(p.dtype).as_numpy_dtype) for p in chunk]


def _keras_dtype(dtype: np.dtype) -> tf.DType:
    if dtype.kind in "OSUT":
        return tf.string
    return tf.as_dtype(keras.config.floatx() if dtype.kind == "f" else dtype)


def _as_array(leaf: Any) -> da.Array:
    if hasattr(leaf, "to_frame"):  # as in Keras, a series is a table with one column
        leaf = leaf.to_frame()
    if hasattr(leaf, "columns"):
        kinds = {dtype.kind for dtype in leaf.dtypes}
        if kinds & set("OSUT") and kinds & set("biuf"):
            raise TypeError(
                f"Expected a data frame of numbers or of text. Received: {dict(leaf.dtypes)}. "
                "Pass its columns as separate inputs, in a list or dict."
            )
        common = object if kinds & set("OSUT") else "float64" if "f" in kinds else "int64"
        leaf = leaf.astype(common)
    return leaf.to_dask_array() if isinstance(leaf, dd.DataFrame) else da.asarray(leaf)


def _aligned(arrays: list[da.Array], sizes: Sequence[float]) -> list[da.Array]:
    known = {array.shape[0] for array in arrays if not math.isnan(array.shape[0])}
    if len(known) > 1:
        raise ValueError(f"Expected as many rows in each collection. Received: {sorted(known)}")
    if not any(math.isnan(array.shape[0]) for array in arrays):
        arrays = [array.rechunk({0: sizes}) for array in arrays]
    counts = [array.numblocks[0] for array in arrays]
    if len(set(counts)) > 1:
        raise ValueError(
            f"Expected as many chunks in each collection. Received: {counts}. {_ALIGN}"
        )
    return [array.rechunk(dict.fromkeys(range(1, array.ndim), -1)) for array in arrays]
