"""Pack many tensors into a few flat ones, and unpack them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from replicate.ir.actions import Repack
from replicate.lowering.kernels import placed, plain_function

_MOST_INLINED = 32  # tensors. Every device would have its own copy of an inlined function's ops.


def repack(work: Repack, tensors: Sequence[tf.Tensor], from_cache: bool = False) -> list[tf.Tensor]:
    """Emit the packing. What comes `from_cache` waits for no copy, so it need not be inlined."""
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    # TensorFlow pins a result's memory only if it sees the copy that follows.
    is_small = len(shapes) + len(work.shapes) <= _MOST_INLINED
    inlined = work.sends or (is_small and not from_cache)
    return placed(_function(work, shapes, tensors[0].dtype, inlined)(*tensors))


@functools.lru_cache(maxsize=1024)
def _function(
    work: Repack, shapes: tuple[tuple[int, ...], ...], dtype: tf.DType, inlined: bool
) -> Callable[..., Sequence[tf.Tensor]]:
    specs = [tf.TensorSpec(shape, dtype) for shape in shapes]
    return plain_function(functools.partial(_repacked, work), specs, inlined)


def _repacked(work: Repack, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    # A copy loses its shape, and Grappler lays a layer out anew only if it knows its weights'.
    is_flat = not work.adds and all(tensor.shape.rank == 1 for tensor in tensors)
    tensors = [tf.ensure_shape(t, t.shape) for t in tensors] if is_flat else tensors
    if work.adds:
        # A sum is rounded once. Two terms need no wider type for that, which saves three passes.
        wide = tf.float32 if tensors[0].dtype.size < 4 and tensors[2:] else tensors[0].dtype
        tensors = [tf.add_n([tf.cast(tensor, wide) for tensor in tensors])]
    bounds = [0, *itertools.accumulate(map(math.prod, work.shapes))]
    # The result of a concat is pinned, and a view of a variable is not. So each has two parts.
    cuts = sorted({*bounds, *((a + b) // 2 for a, b in itertools.pairwise(bounds) if work.sends)})
    parts, start = dict[int, tf.Tensor](), 0
    for tensor in tensors:
        stop = start + tensor.shape.num_elements()
        own = [start, *(cut for cut in cuts if start < cut < stop), stop]
        parts.update(zip(own, _split(_shaped(tensor, [stop - start]), own), strict=False))
        start = stop
    outputs = []
    for (low, high), shape in zip(itertools.pairwise(bounds), work.shapes, strict=True):
        own_parts = [part for at, part in parts.items() if low <= at < high]
        joined = tf.concat(own_parts, 0) if own_parts[1:] else own_parts[0]
        outputs.append(_shaped(tf.cast(joined, work.dtype), shape))
    return outputs


def _shaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tensor if tensor.shape == list(shape) else tf.reshape(tensor, shape)


def _split(flat: tf.Tensor, bounds: list[int]) -> list[tf.Tensor]:
    pairs = [(low - bounds[0], high - bounds[0]) for low, high in itertools.pairwise(bounds)]
    if len(pairs) == 1:
        return [flat]
    if not flat.dtype.is_floating:  # a GPU cannot split bytes
        return [tf.slice(flat, [low], [high - low]) for low, high in pairs]
    return tf.split(flat, [high - low for low, high in pairs])
