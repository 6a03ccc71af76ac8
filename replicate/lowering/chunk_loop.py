"""Run a function of sequences on a few positions at a time, and its gradient likewise.

The gradient repeats the function on each chunk, so nothing of the chunks is kept between the two.
It is a loop of the same kind, and so can be differentiated again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from replicate._compat import tf_functions, tf_graphs
from replicate.sharding.positions import Positions
from replicate.tracing import ops
from replicate.tracing.tensors import Gradient

Count: TypeAlias = int | tf.Tensor


class Chunk(NamedTuple):
    """Which of the positions a turn of the loop takes."""

    start: tf.Tensor
    size: tf.Tensor
    total: tf.Tensor


@dataclasses.dataclass(eq=False)
class ChunkLoop:
    """A tensor that has no `Positions` goes whole into each turn, or is the sum of the turns'."""

    body: Callable[[Chunk, list[tf.Tensor]], list[tf.Tensor]]
    inputs: list[Positions | None]
    outputs: list[Positions | None]
    stands_for: Sequence[tf.Operation]  # the traced ops
    widest: tf.Tensor  # of those ops' results
    order: int = 0  # of the derivative
    shaped: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # by its op's results
    _function: object = None  # Its op needs this alive.

    def call(self, total: tf.Tensor, size: tf.Tensor, given: list[tf.Tensor]) -> tf.Operation:
        """Add the loop to the graph at hand, as one op. Its results have no known shapes."""
        op, self._function = tf_functions.call_apart(self._run, [total, size, *given])
        return op

    def with_shape(self, result: tf.Tensor, lengths: list[Count], dtype: tf.DType) -> tf.Tensor:
        """Give a result its type, and a shape that TensorFlow can follow."""
        shape = tf.stack(lengths) if lengths else []
        self.shaped[result.name] = tf.reshape(tf.cast(result, dtype), shape)
        return self.shaped[result.name]

    def _run(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        total, size, *given = tensors
        turns = tf.maximum(total - 1, 0) // size

        def on(chunk: Chunk) -> list[tf.Tensor]:
            parts = [_part(t, own, chunk) for t, own in zip(given, self.inputs, strict=True)]
            pairs = zip(self.body(chunk, parts), self.outputs, strict=True)
            return [tensor if own else _widened(tensor) for tensor, own in pairs]

        def turn(i: tf.Tensor, held: list[tf.Tensor]) -> list[tf.Tensor]:
            parts = zip(held, on(Chunk(i * size, size, total)), self.outputs, strict=True)
            return [_with(h, i, part, own, size) for h, part, own in parts]

        # The last chunk may be shorter than the others. It goes first, and shows their shapes.
        tail = Chunk(turns * size, total - turns * size, total)
        parts = list(zip(on(tail), self.outputs, strict=True))
        with tf.control_dependencies([part for part, _ in parts]):
            start = [_room(part, own, tail, size, turns) for part, own in parts]
        pairs = zip(repeated(turn, turns, start), parts, strict=True)
        return [_joined(h, p, own, tail, size) if own else h for h, (p, own) in pairs]

    def gradient(
        self, op: tf.Operation, seeds: Sequence[Gradient | None], wanted: Sequence[bool]
    ) -> tuple["ChunkLoop", tf.Operation, list[Gradient | None]]:
        """Add the gradient of a call. Return its loop, its op, and a term for each wanted input."""
        total, size, *given = op.inputs
        sources = [i for i, is_wanted in enumerate(wanted[2:]) if is_wanted]
        seeded = [i for i, seed in enumerate(seeds) if seed is not None]
        reached: set[int] = set()

        def body(chunk: Chunk, parts: list[tf.Tensor]) -> list[tf.Tensor]:
            own, slopes = list(map(tf.identity, parts[: len(given)])), parts[len(given) :]
            with tf.name_scope("gradients"):  # The forward pass has made its checks already.
                results = self.body(chunk, own)
            outputs = [results[i] for i in seeded]
            slopes = [tf.cast(s, output.dtype) for s, output in zip(slopes, outputs, strict=True)]
            found = dict(
                zip(sources, tf.gradients(outputs, [own[i] for i in sources], slopes), strict=True)
            )
            reached.update(i for i, term in found.items() if term is not None)
            return [
                tf.convert_to_tensor(found[i]) if i in reached else tf.zeros_like(own[i])
                for i in sources
            ]

        loop = dataclasses.replace(
            self,
            body=body,
            inputs=self.inputs + [self.outputs[i] for i in seeded],
            outputs=[self.inputs[i] for i in sources],
            order=self.order + 1,
            shaped={},
        )
        made = loop.call(total, size, given + [tf.convert_to_tensor(seeds[i]) for i in seeded])
        terms = {
            i: loop.with_shape(term, lengths_of(given[i]), given[i].dtype)
            for i, term in zip(sources, made.outputs, strict=True)
            if i in reached
        }
        return loop, made, [None, None, *map(terms.get, range(len(given)))]


def lengths_of(tensor: tf.Tensor) -> list[Count]:
    shape = functools.cache(functools.partial(tf.shape, tensor))
    return [shape()[axis] if n is None else n for axis, n in enumerate(tensor.shape)]


def repeated(
    turn: Callable[[tf.Tensor, list[tf.Tensor]], list[tf.Tensor]],
    count: tf.Tensor,
    start: list[tf.Tensor],
) -> list[tf.Tensor]:
    """Take so many turns, one after another, in a loop for which the host never waits for a GPU."""

    def goes_on(i: tf.Tensor, _: object) -> tf.Tensor:
        # XLA knows the count only if a shape needs it. Otherwise it fetches each turn's condition.
        return i < tf.shape(tf.zeros([count, 0]))[0]

    def body(i: tf.Tensor, held: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return i + 1, turn(i, held)

    graph = tf.compat.v1.get_default_graph()
    first = graph.num_operations()
    _, end = tf.while_loop(goes_on, body, (0, start), parallel_iterations=1)
    for op in graph.get_operations()[first:]:
        if op.type in ops.LOOPS:
            tf_graphs.pass_constants_in(op)
    return end


def _widened(term: tf.Tensor) -> tf.Tensor:
    """One device would round only the whole sum to 16 bits."""
    return tf.cast(term, tf.float32) if term.dtype in (tf.float16, tf.bfloat16) else term


def _in_three_axes(tensor: tf.Tensor, own: Positions, count: tf.Tensor) -> list[Count]:
    """Return the lengths before the positions, of the positions, and behind them."""
    lengths, before, behind = lengths_of(tensor), 1, own.inner
    for length in lengths[: own.axis]:
        before *= length
    for length in lengths[own.axis + 1 :]:
        behind *= length
    return [before * (lengths[own.axis] // tf.maximum(count * own.inner, 1)), count, behind]


def _with_count(tensor: tf.Tensor, own: Positions, old: tf.Tensor, new: tf.Tensor) -> list[Count]:
    lengths = lengths_of(tensor)
    lengths[own.axis] = lengths[own.axis] // tf.maximum(old, 1) * new
    return lengths


def _part(tensor: tf.Tensor, own: Positions | None, chunk: Chunk) -> tf.Tensor:
    if own is None:
        return tensor
    before, _, behind = lengths = _in_three_axes(tensor, own, chunk.total)
    part = tf.slice(tf.reshape(tensor, lengths), [0, chunk.start, 0], [before, chunk.size, behind])
    return tf.reshape(part, _with_count(tensor, own, chunk.total, chunk.size))


def _room(
    part: tf.Tensor, own: Positions | None, tail: Chunk, size: tf.Tensor, turns: tf.Tensor
) -> tf.Tensor:
    """Return a list for the turns' results, or the sum so far. XLA takes no empty list."""
    if own is None:
        return tf.identity(part)
    before, _, behind = _in_three_axes(part, own, tail.size)
    return tf.raw_ops.TensorListReserve(
        element_shape=tf.stack([before, size, behind]),
        num_elements=tf.maximum(turns, 1),
        element_dtype=part.dtype,
    )


def _with(
    held: tf.Tensor, turn: tf.Tensor, part: tf.Tensor, own: Positions | None, size: tf.Tensor
) -> tf.Tensor:
    if own is None:
        return tf.ensure_shape(held + part, held.shape)
    item = tf.reshape(part, _in_three_axes(part, own, size))
    return tf.raw_ops.TensorListSetItem(input_handle=held, index=turn, item=item)


def _joined(
    held: tf.Tensor, part: tf.Tensor, own: Positions, tail: Chunk, size: tf.Tensor
) -> tf.Tensor:
    before, _, behind = lengths = _in_three_axes(part, own, tail.size)
    shape = tf.stack([before, size, behind])
    stack = tf.raw_ops.TensorListStack(
        input_handle=held, element_shape=shape, element_dtype=part.dtype
    )
    earlier = tf.transpose(stack[: tail.start // size], [1, 0, 2, 3])
    earlier = tf.reshape(earlier, [before, tail.start, behind])
    whole = tf.concat([earlier, tf.reshape(part, lengths)], 1)
    return tf.reshape(whole, _with_count(part, own, tail.size, tail.total))
