"""Put a loop over chunks in the place of each region, once the trace has been partitioned."""

import collections
import functools
import operator
from collections.abc import Hashable, Iterable

import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.ir import symbolic
from replicate.ir.placements import Shard, ShardingSpec
from replicate.lowering import draw_parts
from replicate.lowering.chunk_loop import Chunk, ChunkLoop, Count, lengths_of
from replicate.lowering.chunk_regions import MEASURES, Region
from replicate.lowering.partitioner import Partitioner
from replicate.sharding.positions import ByPosition, Positions, counts_positions
from replicate.sharding.strategies import Sharding
from replicate.tracing import ops, shape_folding
from replicate.tracing.draws import Numbers
from replicate.tracing.trace import Trace


class ChunkedRegion:
    """Make it with the trace's graph as the default one."""

    def __init__(self, region: Region, trace: Trace, sharding: Sharding, numbers: Numbers) -> None:
        self._region, self._specs, self._numbers = region, sharding.specs, numbers
        self._lengths: dict[str, list[Count]] = {}  # of the members' results, were they whole
        first, i = region.ruler
        own = region.members[first].inputs[i]
        length = tf.convert_to_tensor(lengths_of(first.inputs[i])[own.axis])
        if isinstance(own.outer, int):
            self._total = length // (own.outer * own.inner)
        else:
            self._total = length // tf.maximum(trace.rows * own.outer.factor * own.inner, 1)
        has_draws = ops.has_draws(region.members)
        # The loop's inputs. Each member has, for each of its own, a name, an index or a constant.
        self._given: dict[tuple[str, Positions | None], tf.Tensor] = {
            (t.name, None): t for t in (trace.first_row, trace.rows, trace.total) if has_draws
        }
        self._reads: dict[tf.Operation, list[str | int | tf.Tensor]] = {}
        for op, step in region.members.items():
            self._take_in(op, step)

    def replace(self, partitioner: Partitioner, most_bytes: int) -> tuple[tf.Operation, ChunkLoop]:
        """Have the region's readers read a loop, whose widest tensor takes at most so much."""
        region, widest = self._region, self._region.widest
        lengths = self._lengths[widest.name]
        axis = (self._positions(widest) or Positions(0)).axis
        each = _product([*lengths[:axis], *lengths[axis + 1 :]])
        each *= lengths[axis] // tf.maximum(self._total, 1)
        size = most_bytes // widest.dtype.size // tf.maximum(each, 1)
        size = tf.maximum(tf.minimum(size, self._total), 1)
        inputs, outputs = (
            [own for _, own in self._given],
            list(map(self._positions, region.outputs)),
        )
        loop = ChunkLoop(self._on_chunk, inputs, outputs, list(region.members), widest)
        op = loop.call(self._total, size, list(self._given.values()))
        first, _ = region.ruler
        partitioner.take_over(op, first)
        for tensor in (tensor for member in region.members for tensor in member.outputs):
            for reader in tensor.consumers():
                if reader.type in MEASURES and reader.name in partitioner.places:
                    partitioner.substitute(reader.outputs[0], self._measured(reader, tensor))
        for old, result in zip(region.outputs, op.outputs, strict=True):
            partitioner.substitute(old, loop.with_shape(result, self._lengths[old.name], old.dtype))
        return op, loop

    def _positions(self, tensor: tf.Tensor) -> Positions | None:
        return self._region.members[tensor.op].outputs[tensor.value_index]

    def _measured(self, op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
        lengths = [tf.cast(length, op.outputs[0].dtype) for length in self._lengths[tensor.name]]
        return tf.identity(tf.stack(lengths) if op.type == "Shape" else _product(lengths))

    def _take_in(self, op: tf.Operation, step: ByPosition) -> None:
        reads: list[str | int | tf.Tensor] = []
        seen: list[list[Count]] = []
        for i, (name, tensor) in enumerate(zip(self._region.sources[op], op.inputs, strict=True)):
            if name in self._lengths:
                reads.append(name)
                seen.append(self._lengths[name])
                continue
            own = step.inputs.get(i)
            if own and (op, i) in self._region.stretched:
                lengths = lengths_of(tensor)
                lengths[own.axis] = self._total
                tensor = tf.broadcast_to(tensor, lengths)
            seen.append(lengths_of(tensor) if tensor.shape.rank else [])
            if not own and _is_a_small_constant(tensor):
                reads.append(tensor)
            else:
                self._given.setdefault((tensor.name, own), tensor)
                reads.append(list(self._given).index((tensor.name, own)))
        self._reads[op] = reads
        self._lengths |= self._whole_lengths(op, step, seen)

    def _whole_lengths(
        self, op: tf.Operation, step: ByPosition, seen: list[list[Count]]
    ) -> dict[str, list[Count]]:
        """Work out the results' shapes from the inputs', since those results will never exist."""
        if op.type == "Reshape":
            return {op.outputs[0].name: self._of_reshape(op, seen[0])}
        known: dict[Hashable, list[Count]] = collections.defaultdict(list)
        for i, labels in step.axes.inputs.items():
            names = _on_a_slice(self._specs[self._region.sources[op][i]])
            for label, name, length in zip(labels, names, seen[i], strict=False):
                known["label", label].append(length)
                known["length", name] = [length]
        for i, labels in step.axes.entries.items():
            for j, label in enumerate(labels):
                known["label", label].append(tf.cast(op.inputs[i][j], tf.int32))

        def length_of(label: Hashable, name: symbolic.Length) -> Count:
            if isinstance(name, int):
                return name
            # One that is 1 is broadcast, and one that is -1 is left for the op to work out.
            found = [n for n in known["label", label] if tf.is_tensor(n) or n != 1]
            is_labelled = label is not None and found
            return functools.reduce(tf.maximum, found if is_labelled else known["length", name])

        return {
            tensor.name: list(map(length_of, labels, _on_a_slice(self._specs[tensor.name])))
            for tensor, labels in zip(op.outputs, step.axes.outputs, strict=True)
            if tensor.name in self._region.read
        }

    def _of_reshape(self, op: tf.Operation, source: list[Count]) -> list[Count]:
        """Equal lengths cancel, since the whole size may be too large for an int32."""
        before, given = (self._specs[name] for name in self._region.sources[op])
        names, lengths = _on_a_slice(before), list[Count]()
        entries = [] if given.entries is None else list(given.entries.flat)
        source, divisors = list(source), []
        for j, entry in enumerate(entries):
            lengths.append(entry if isinstance(entry, int) else tf.cast(op.inputs[1][j], tf.int32))
            if entry in names:
                del source[names.index(entry)], names[names.index(entry)]
            elif entry != -1:
                divisors.append(lengths[-1])
        if -1 in entries:
            lengths[entries.index(-1)] = _product(source) // tf.maximum(_product(divisors), 1)
        static = op.outputs[0].shape if op.outputs[0].shape.rank else [None] * len(lengths)
        return [found if n is None else n for n, found in zip(static, lengths, strict=True)]

    def _on_chunk(self, chunk: Chunk, given: list[tf.Tensor]) -> list[tf.Tensor]:
        values: dict[str, tf.Tensor] = {}

        def value(read: str | int | tf.Tensor) -> tf.Tensor:
            if isinstance(read, str | int):
                return values[read] if isinstance(read, str) else given[read]
            return tf.constant(tf.get_static_value(read), read.dtype)

        for op, step in self._region.members.items():
            made = self._remade(op, step, list(map(value, self._reads[op])), chunk, given)
            for old, new, own in zip(op.outputs, made, step.outputs, strict=True):
                if old.name in self._lengths:
                    lengths, cut = enumerate(self._lengths[old.name]), own.axis if own else None
                    new.set_shape([None if a == cut or tf.is_tensor(n) else n for a, n in lengths])
                    values[old.name] = new
        return [values[tensor.name] for tensor in self._region.outputs]

    def _remade(
        self,
        op: tf.Operation,
        step: ByPosition,
        inputs: list[tf.Tensor],
        chunk: Chunk,
        given: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        own = step.outputs[0]
        if own and ops.is_draw(op):
            rows = draw_parts.Window(*given[:3])
            return [draw_parts.of_chunk(op, inputs, own, chunk, rows, self._numbers)]
        if own and counts_positions(op, own):
            return [_counted(op, inputs, chunk)]
        if op.type in ("EnsureShape", "PlaceholderWithDefault"):  # Their shapes are the whole's.
            return [tf.identity(inputs[0])]
        for i, j in step.entries.items():
            entries = tf.unstack(inputs[i], len(step.axes.entries.get(i) or step.axes.outputs[0]))
            size, total = (tf.cast(n, inputs[i].dtype) for n in (chunk.size, chunk.total))
            # An entry of -1 stays.
            entries[j] = tf.maximum(entries[j] // tf.maximum(total, 1) * size, -1)
            inputs[i] = tf.stack(entries)
        made = tf_graphs.remade(op, inputs).outputs
        if own is None and step.axes.reduction == "Mean":
            dtype = made[0].dtype
            return [made[0] * tf.cast(chunk.size / tf.maximum(chunk.total, 1), dtype)]
        return list(made)


def _counted(op: tf.Operation, inputs: list[tf.Tensor], chunk: Chunk) -> tf.Tensor:
    part = inputs[0]
    if op.type == "Cumsum":
        return tf_graphs.remade(op, inputs).outputs[0] + part * tf.cast(chunk.start, part.dtype)
    below, above = (tf.cast(count, tf.int64) for count in inputs[1:])
    *_, rows, columns = lengths_of(part)
    own = tf.cast(tf.range(rows) + chunk.start, tf.int64)[:, None]
    every = tf.cast(tf.range(columns), tf.int64)
    is_inside = ((below < 0) | (every >= own - below)) & ((above < 0) | (every <= own + above))
    return tf.where(is_inside, part, tf.zeros((), part.dtype))


def _is_a_small_constant(tensor: tf.Tensor) -> bool:
    is_small = tensor.shape.rank == 0 or shape_folding.is_small(tensor)
    return is_small and tf.get_static_value(tensor) is not None


def _product(lengths: Iterable[Count]) -> Count:
    return functools.reduce(operator.mul, lengths, 1)


def _on_a_slice(spec: ShardingSpec) -> list[symbolic.Length]:
    lengths = list(spec.shape or ())
    if isinstance(spec.placement, Shard):
        lengths[spec.placement.axis] = symbolic.on_slice(lengths[spec.placement.axis])
    return lengths
