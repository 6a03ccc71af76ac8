"""Recognise the short batch at the end of an epoch.

It is measured against the loop's first batch. A resumed `fit` reads that one too, so it makes the
same choices as a run that was never stopped.
"""

import tensorflow as tf

from replicate.estimates.paper import specs_of
from replicate.feeding import lookahead
from replicate.tracing.tensors import Nest


def note(batch: Nest) -> Nest:
    """Return the specs of the loop's first batch, which may be this one."""
    loop = lookahead.ongoing()
    if loop.has_epochs and loop.first is None:
        loop.first = specs_of(batch)
    return loop.first


def open_specs(batch: Nest) -> Nest:
    """Return specs that leave the rows open, if the batch is like the first but has fewer."""
    usual = note(batch)
    first, own = tf.nest.flatten(usual), tf.nest.flatten(batch)
    if usual is None or len(first) != len(own):
        return None
    specs, counts = [], set()
    for spec, tensor in zip(first, own, strict=True):
        if isinstance(tensor, tf.Tensor) and spec and tensor.shape != spec.shape:
            if tensor.shape[1:] != spec.shape[1:] or not tensor.shape.rank or not spec.shape.rank:
                return None
            counts.add((tensor.shape[0], spec.shape[0]))
            spec = tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
        elif tensor is not None and not (spec and isinstance(tensor, tf.Tensor)):
            return None
        specs.append(spec)
    is_short = len(counts) == 1 and all(0 < rows < full for rows, full in counts)
    return tf.nest.pack_sequence_as(batch, specs) if is_short else None
