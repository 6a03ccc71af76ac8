"""Turn what each process was given into the one batch that all work on."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from replicate.cluster.connection import Connection
from replicate.cluster.process_group import ClusterGroup
from replicate.driver.engine import Engine
from replicate.feeding.local_rows import LocalRows
from replicate.steps.methods import is_stock_method
from replicate.tracing.tensors import leading_size, map_tensors, tensors_in

_DIFFERENT = (
    "The workers were given different batches. By default all must get the same data in the same "
    "order: give `Dataset.shuffle` and any augmentation a seed. If each has its own shard, call "
    "`join_cluster(sharded=True)`."
)


def as_tensors(batch: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, tf.experimental.Optional):
            return None
        return leaf if leaf is None or tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)

    return tf.nest.map_structure(convert, batch)


def as_one_device_takes(batch: Any) -> Any:
    """Return the batch as one device would take it, to trace a step with."""
    if isinstance(batch, tuple) and isinstance(batch[0], LocalRows):
        return batch[0].specs(), *batch[1:]
    return as_tensors(batch)


def fingerprint(batch: Any) -> Any:
    with tf.device("CPU:0"):
        parts = [tf.fingerprint(tf.reshape(tensor, [1, -1])) for tensor in tensors_in(batch)]
        return tf.bitcast(
            tf.fingerprint(tf.concat([tf.zeros([1, 1], tf.uint8), *parts], 1)), tf.int64
        )


def assert_same(group: ClusterGroup, inputs: Any) -> None:
    """Assert that all the workers gave a direct call the same inputs. This works in a graph too."""
    with tf.device("CPU:0"):
        everyones = tf.stack(group.gather([fingerprint(as_tensors(inputs))]))
        tf.debugging.assert_equal(everyones, everyones[0], _DIFFERENT)


def same_batches(connection: Connection, kind: str, given: Iterator[Any]) -> Iterator[Any]:
    while True:
        batch = next(given, None)
        mark = 0 if batch is None else int(fingerprint(as_tensors(batch))[0])
        if len(np.unique(connection.meet(f"a {kind} step", mark))) > 1:
            raise ValueError(_DIFFERENT)
        if batch is None:
            return
        yield batch


def joined_shards(group: ClusterGroup, kind: str, given: Any, engine: Engine) -> Iterator[Any]:
    """Yield every process's next batch, joined end to end, until the longest shard runs out."""
    connection = group.connection
    while True:
        batch = as_tensors(next(given, None))
        own = 0 if batch is None else int(leading_size(_leaves(batch)[0]))
        sizes = [] if batch is None else [tensor.shape[1:].as_list() for tensor in _leaves(batch)]
        found = connection.meet(
            f"a {kind} step", own, hash(tuple(n or 0 for s in sizes for n in s))
        )
        rows = found[:, 0].tolist()
        if not any(rows):
            return
        if len(np.unique(found[found[:, 0] > 0, 1])) > 1:
            raise ValueError(
                "The shards' rows must have one shape, as they make up one batch. Received on "
                f"{connection.names[connection.index]}: {sizes}. Pad every shard to the same "
                "length."
            )
        with tf.device("CPU:0"):
            if batch is not None and _can_stay(batch[0], rows, kind, engine):
                x = LocalRows(batch[0], tf.zeros([sum(rows), 0]))
                joined = (x, *_gather(group, batch[1:], batch[1:], rows))
            else:
                joined = _gather(group, batch, given.element_spec if batch is None else batch, rows)
        yield joined


def _leaves(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf)]


def _gather(group: ClusterGroup, batch: Any, like: Any, rows: list[int]) -> Any:
    leaves = tf.nest.flatten(like, expand_composites=True)
    present = [isinstance(leaf, tf.Tensor | tf.TensorSpec) for leaf in leaves]
    own = tensors_in(batch)
    if batch is None:
        specs = [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec)]
        own = [tf.zeros([0] * len(spec.shape), spec.dtype) for spec in specs]
    parts = []
    for count, tensors in zip(rows, map(iter, group.gather(own)), strict=True):
        if count:
            filled = [next(tensors) if is_present else None for is_present in present]
            parts.append(tf.nest.pack_sequence_as(like, filled, expand_composites=True))
    return map_tensors(lambda *own: _concatenate(own), *parts)


def _can_stay(x: Any, rows: list[int], kind: str, engine: Engine) -> bool:
    """Tell whether each process holds just the inputs that its devices will be given."""
    template = engine.template
    methods = f"{kind}_step", f"make_{kind}_function", "compute_loss", "compute_metrics"
    return (
        engine.target.rows_by_process(sum(rows)) == rows
        and all(engine.target.slices(sum(rows)).sizes)
        and not template.run_eagerly
        and all(is_stock_method(template, name) for name in methods)
        and all(isinstance(t, tf.Tensor) and t.dtype != tf.string for t in keras.tree.flatten(x))
    )


def _concatenate(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], tf.SparseTensor):
        return tf.concat(list(parts), 0)
    joined = tf.sparse.concat(0, list(parts))
    joined.set_shape([None, *parts[0].shape[1:]])
    return joined
