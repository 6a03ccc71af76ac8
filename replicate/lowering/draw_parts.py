"""Have each slice make its own part of the draw that one device would have made.

Philox turns a counter into four words, so a part of a draw begins at a later count. Where a draw is
laid out in another way, each slice makes all of it, and takes its own rows.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from replicate.ir import symbolic
from replicate.ir.placements import Shard
from replicate.lowering.chunk_loop import Chunk, repeated
from replicate.sharding.positions import Positions
from replicate.sharding.strategies import Form, OpStrategy
from replicate.tracing import draws
from replicate.tracing.draws import Draw, Numbers

_WORDS = 4  # of 32 bits, for each count
_IN_ORDER = frozenset({draws.BITS, draws.INTEGERS, draws.UNIFORM})  # one word or two for a number


class Window(NamedTuple):
    """Which of the batch's rows a slice has."""

    # XLA takes an int32 for a constant, and would compile a program for each slice.
    first: tf.Tensor  # int64
    own: tf.Tensor
    total: tf.Tensor


def made(
    op: tf.Operation,
    inputs: list[tf.Tensor],
    strategy: OpStrategy | None,
    rows: Window,
    numbers: Numbers,
) -> tf.Tensor:
    """Make the op's draw, or a slice's part of it if the strategy divides it."""
    draw, (output,) = Draw.of(op, inputs), op.outputs
    shard = strategy and strategy.outputs[0].placement
    if not strategy or not isinstance(shard, Shard):
        return tf.ensure_shape(draw.made(numbers), output.shape)
    shape, is_xla = strategy.outputs[0].shape or (), numbers is Numbers.XLA
    is_a_range = draw.uses_philox and symbolic.product(shape[: shard.axis]) == 1
    if is_a_range and draw.kind in {*_IN_ORDER, draws.TRUNCATED if is_xla else draws.NORMAL}:
        each = symbolic.divided(symbolic.product(shape), symbolic.ROWS)
        part = _of_elements(draw, output.dtype, each, rows, numbers)
    elif is_a_range and draw.kind == draws.NORMAL and not shard.axis:
        part = _of_paired_rows(draw, output, rows)
    else:
        part = _of_the_whole(draw, shard, strategy, rows, numbers)
    return tf.ensure_shape(part, output.shape)


def of_chunk(
    op: tf.Operation,
    inputs: list[tf.Tensor],
    own: Positions,
    chunk: Chunk,
    rows: Window,
    numbers: Numbers,
) -> tf.Tensor:
    """Make a chunk of a slice's part of a draw whose numbers come in order.

    It is a range of those for each index before the positions, such as each head of each row.
    """
    draw, static, dtype = Draw.of(op, inputs), op.outputs[0].shape, op.outputs[0].dtype
    lengths = tf.unstack(tf.cast(draw.arguments["shape"], tf.int32), static.rank)
    passes = lengths[own.axis] // tf.maximum(chunk.total * own.inner, 1)
    before = math.prod(lengths[: own.axis], start=passes)
    behind = math.prod(lengths[own.axis + 1 :], start=tf.constant(own.inner))
    first = rows.first * _for_each_row(before, rows)
    fills_counts = not own.inner * math.prod(filter(None, static[own.axis + 1 :])) % _WORDS
    size, step = chunk.size * behind, tf.cast(behind, tf.int64)
    whole, offset = (tf.cast(n, tf.int64) * step for n in (chunk.total, chunk.start))

    def with_a_range(index: tf.Tensor, held: list[tf.Tensor]) -> list[tf.Tensor]:
        start = (first + tf.cast(index, tf.int64)) * whole + offset
        if fills_counts:
            part = _skipping(draw, start, dtype).but(shape=tf.stack([size])).made(numbers)
        else:
            part = _of_range(draw, start, size, dtype, numbers)
        return [tf.raw_ops.TensorListSetItem(input_handle=held[0], index=index, item=part)]

    form = {"element_shape": tf.stack([size]), "element_dtype": dtype}
    room = tf.raw_ops.TensorListReserve(num_elements=before, **form)
    (held,) = repeated(with_a_range, before, [room])
    ranges = tf.raw_ops.TensorListStack(input_handle=held, **form)
    lengths[own.axis] = passes * chunk.size * own.inner
    return tf.reshape(ranges, lengths)


def _of_range(
    draw: Draw, start: tf.Tensor, size: tf.Tensor, dtype: tf.DType, numbers: Numbers
) -> tf.Tensor:
    lead = start % _WORDS
    longer = _skipping(draw, start - lead, dtype).but(shape=tf.stack([size + _WORDS - 1]))
    drawn = longer.made(numbers)
    # The lead is on the GPU, so to cut by it would make the host wait.
    part = drawn[:size]
    for skipped in range(1, _WORDS):
        part = tf.where(tf.equal(lead, skipped), drawn[skipped : skipped + size], part)
    return part


def _skipping(draw: Draw, elements: tf.Tensor, dtype: tf.DType) -> Draw:
    """Return the draw that begins so many elements on. They must fill whole counts."""
    counts = elements // (_WORDS // 2 if dtype.size == 8 else _WORDS)
    counter = tf.bitcast(draw.arguments["counter"], tf.int64)
    return draw.but(counter=tf.bitcast(counter + counts * tf.constant([1, 0], tf.int64), tf.uint64))


def _for_each_row(length: tf.Tensor, rows: Window) -> tf.Tensor:
    return tf.cast(length, tf.int64) // tf.cast(tf.maximum(rows.own, 1), tf.int64)


def _from(tensor: tf.Tensor, start: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Take a part by gathering it, since XLA would take a slice's start for a constant."""
    return tf.gather(tensor, start + tf.range(tf.cast(length, tf.int64)))


def _of_elements(
    draw: Draw, dtype: tf.DType, each: symbolic.Length | None, rows: Window, numbers: Numbers
) -> tf.Tensor:
    """Draw a range of the elements. Every row has `each` of them."""
    shape = draw.arguments["shape"]
    size = tf.reduce_prod(shape)
    start = rows.first * (each if isinstance(each, int) else _for_each_row(size, rows))
    if each is not None and symbolic.divided(each, _WORDS) is not None:
        return _skipping(draw, start, dtype).made(numbers)
    return tf.reshape(_of_range(draw, start, size, dtype, numbers), shape)


def _of_paired_rows(draw: Draw, output: tf.Tensor, rows: Window) -> tf.Tensor:
    """Draw a range of rows from XLA's normal, which pairs neighbours along the first even axis.

    So the range begins on a pair, and its length is even just if the whole one's is. With no even
    axis XLA pads the longest, and then only the whole draw will do.
    """
    shape = tf.cast(draw.arguments["shape"], tf.int64)
    own, inner, each = shape[0], shape[1:], _for_each_row(shape[0], rows)
    whole, start = each * tf.cast(rows.total, tf.int64), each * rows.first
    known = math.prod(length or 1 for length in output.shape[1:])
    step = _WORDS if known % 2 else _WORDS // 2  # rows that fill whole counts
    length = own + step - 1
    length += (length + whole) % 2
    is_odd = (whole * tf.reduce_prod(inner)) % 2  # 1 or 0
    length, begin = length + is_odd * (whole - length), (1 - is_odd) * (start - start % step)
    longer = _skipping(draw, begin * tf.reduce_prod(inner), output.dtype)
    longer = longer.but(shape=tf.concat([[length], inner], 0))
    return _from(longer.made(Numbers.XLA), start - begin, own)


def _of_the_whole(
    draw: Draw, shard: Shard, strategy: OpStrategy, rows: Window, numbers: Numbers
) -> tf.Tensor:
    """Make the whole draw, and take the slice's rows of it.

    What is drawn for a row does not depend on the other rows' parameters, so any will do there.
    """
    given, axis = dict(draw.arguments), shard.axis
    own = given["shape"][axis] if "shape" in given else tf.shape(given["logits"])[0]
    each = _for_each_row(own // shard.blocks, rows)
    block = each * tf.cast(rows.total, tf.int64)
    starts = block * tf.range(shard.blocks, dtype=tf.int64) + each * rows.first
    positions = starts[:, None] + tf.range(tf.cast(own // shard.blocks, tf.int64))
    positions, whole = tf.reshape(positions, [-1]), block * shard.blocks
    if "shape" in given:
        shape = tf.cast(given["shape"], tf.int64)
        given["shape"] = tf.concat([shape[:axis], [whole], shape[axis + 1 :]], 0)
    for name, want in zip(draw.arguments, strategy.wants, strict=False):
        if want.form is Form.ROWS:
            every, length = tf.range(whole), tf.cast(own // shard.blocks, tf.int64)
            inside = tf.maximum(tf.minimum(every % block - each * rows.first, length - 1), 0)
            sources = every // block * length + inside
            given[name] = tf.gather(given[name], sources, axis=want.axis)
    return tf.gather(Draw(draw.kind, given).made(numbers), positions, axis=axis)
