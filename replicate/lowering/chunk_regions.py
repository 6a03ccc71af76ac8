"""Find the parts of a trace that widen a sequence and narrow it again, position by position.

A head with its loss is one, and attention is another. Neither is known by its layers: a region
begins at a product with a wide result, and takes in all that reads a wide tensor.
"""

import dataclasses
import heapq
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from replicate.ir import symbolic
from replicate.ir.graph import Site
from replicate.ir.symbolic import Length
from replicate.lowering.work import Work
from replicate.sharding import positions
from replicate.sharding.op_rules import RULES
from replicate.sharding.positions import ByPosition, Positions
from replicate.sharding.strategies import Form, Sharding, Want
from replicate.tracing import ops
from replicate.tracing.trace import Trace

MEASURES = ("Shape", "Size")
_WORTHWHILE = 4  # A product must widen by more than a transformer's usual hidden layer does.
_WIDER = 2  # A wide tensor has over so many times the elements that enter its region.


class ChunkLimits(NamedTuple):
    """Which regions are to run in chunks, and how large those may be."""

    oversized: frozenset[str] = frozenset()  # Regions that hold one of these tensors do.
    chunk: int = 0  # bytes, for a chunk of the widest tensor
    weights: int = 0  # bytes. A region needs all its weights at once.
    length: int = 0  # This is assumed for an open axis.

    @classmethod
    def of(cls, trace: Trace, rows: int, length: int, most: int, memory: int) -> "ChunkLimits":
        """Mark the tensors that would take over the `most` bytes, for a slice with so many rows."""

        def size(tensor: tf.Tensor) -> int:
            lengths = list(tensor.shape) if tensor.shape.rank else []
            if None not in lengths:
                return 0
            known = math.prod(filter(None, lengths)) * length ** (lengths.count(None) - 1)
            return rows * known * tensor.dtype.size

        found = frozenset(t.name for op in trace.operations for t in op.outputs if size(t) > most)
        return cls(found, _chunk_bytes(memory), memory // 4, length) if found else cls()


def _chunk_bytes(memory: int) -> int:
    """It is a power of two, so that a little more or less free memory changes nothing."""
    return 1 << min(max(memory.bit_length() - 7, 0), 30)


@dataclasses.dataclass
class Region:
    """Ops that can run on a few positions at a time. Tensors go by their traced names."""

    members: dict[tf.Operation, ByPosition]  # in the trace's order
    sources: dict[tf.Operation, list[str]]  # the inputs of each
    outputs: list[tf.Tensor]  # These are read outside it.
    stretched: set[tuple[tf.Operation, int]]  # These inputs may turn out to have one position.
    ruler: tuple[tf.Operation, int]  # This input tells the count of positions.
    widest: tf.Tensor
    read: set[str]  # the members' results that anything reads


def find(
    trace: Trace, sharding: Sharding, kept: Collection[tf.Tensor], limits: ChunkLimits
) -> list[Region]:
    """Return the regions to run in chunks. The `kept` tensors must exist whole.

    Each region, and whatever reads it meanwhile, is moved to the position of its last op.
    """
    if not limits.oversized:
        return []
    finder, found, end = _Finder(trace, sharding, kept, limits), [], -1
    for turn, op in enumerate(trace.operations):
        if turn > end and (region := finder.starting_at(op)):
            found.append(region)
            *_, last = region.members
            end = finder.turns[last]
            for moved in [*region.members, *finder.following(region.members)]:
                trace.positions[moved.name] = trace.positions[last.name]
    return found


class _Finder:
    def __init__(
        self, trace: Trace, sharding: Sharding, kept: Collection[tf.Tensor], limits: ChunkLimits
    ) -> None:
        self._operations, self._sharding, self._limits = trace.operations, sharding, limits
        self._kept = {tensor.name for tensor in kept}
        self.turns = {op: turn for turn, op in enumerate(trace.operations)}
        self._live = {tensor.op for tensor in kept} | set(filter(ops.has_effect, trace.operations))
        for op in reversed(trace.operations):
            if op in self._live:
                self._live.update(tensor.op for tensor in op.inputs)
        shapes = {name: spec.shape for name, spec in sharding.specs.items()}
        self._work = Work(shapes, rows=1, own=1, length=limits.length)

    def _readers(self, tensor: tf.Tensor) -> list[tf.Operation]:
        return [op for op in tensor.consumers() if op in self._live and op.type not in MEASURES]

    def _in_order(self, operations: Iterable[tf.Operation]) -> list[tf.Operation]:
        return sorted(operations, key=self.turns.__getitem__)

    def starting_at(self, first: tf.Operation) -> Region | None:
        is_spread = self._sharding.strategies[first.name].site is Site.SLICES
        if not (is_spread and first in self._live and first.type.startswith(ops.PRODUCTS)):
            return None
        specs = [self._sharding.specs[tensor.name] for tensor in first.inputs]
        given = [i for i, spec in enumerate(specs) if spec.has_rows]
        entering = max((self._work.elements(first.inputs[i]) for i in given), default=0)
        if not given or self._work.elements(first.outputs[0]) <= _WORTHWHILE * entering:
            return None
        narrow = _WIDER * entering
        if (members := self._reading_wide(first, narrow)) is None:
            return None
        tensors = [tensor for op in members for tensor in op.outputs if self._readers(tensor)]
        names = {tensor.name for tensor in tensors}
        if names.isdisjoint(self._limits.oversized) or not names.isdisjoint(self._kept):
            return None
        for i, own in self._candidates(members):
            if found := self._labelled(members, i, own):
                widest = max(tensors, key=self._work.bytes)
                region = Region(found, {}, [], set(), (first, i), widest, set())
                if self._completed(region, narrow):
                    return region
        return None

    def _reading_wide(self, first: tf.Operation, narrow: int) -> list[tf.Operation] | None:
        """Return the ops that wide tensors connect, with those that lie between them."""
        members, pending = set[tf.Operation](), [first]
        while pending:
            while pending:
                if (op := pending.pop()) not in members:
                    members.add(op)
                    wide = (t for t in op.outputs if self._work.elements(t) > narrow)
                    pending += (reader for tensor in wide for reader in self._readers(tensor))
            between = self._between(members)
            # What only follows from a shape falls away, once that shape's tensor is a member's.
            next_to = (op for op in between if any(t.op in members for t in op.inputs))
            pending = list(next_to)
            if not all(op.type in RULES for op in (*members, *pending)):
                return None
        return self._in_order(members)

    def following(self, members: Collection[tf.Operation]) -> list[tf.Operation]:
        """Return the other ops that depend on the members' values, up to the last member."""
        turns = [self.turns[op] for op in members]
        reached, found = set(members), []
        for op in self._operations[min(turns) : max(turns)]:
            sources = {tensor.op for tensor in op.inputs} & reached
            is_measure = op.type in MEASURES and sources <= set(members)
            if sources and op not in reached and not is_measure:
                reached.add(op)
                found.append(op)
        return found

    def _between(self, members: Collection[tf.Operation]) -> list[tf.Operation]:
        needed, found = {tensor.op for op in members for tensor in op.inputs}, []
        for op in reversed(self.following(members)):
            if op in needed:
                needed.update(tensor.op for tensor in op.inputs)
                found.append(op)
        return found

    def _candidates(self, members: list[tf.Operation]) -> Iterator[tuple[int, Positions]]:
        """Yield the ways to cut an input of the first product, from that with most positions.

        The product may work on merged axes, which only a later reshape tells apart.
        """
        found: dict[tuple[int, Positions], int] = {}  # with their counts
        for op in (op for op in members if op is members[0] or op.type == "Reshape"):
            for axis, length in enumerate(self._sharding.specs[op.outputs[0].name].shape or ()):
                outer: Length = symbolic.ROWS if symbolic.follows_batch(length) else 1
                if (count := symbolic.divided(length, outer)) != 1:
                    size = count if isinstance(count, int) else self._limits.length
                    found |= dict.fromkeys(self._rulers(op, Positions(axis, outer), members), size)
        return iter(sorted(found, key=found.__getitem__, reverse=True))

    def _rulers(
        self, op: tf.Operation, own: Positions, members: list[tf.Operation]
    ) -> Iterator[tuple[int, Positions]]:
        """Follow the op's positions back to an input of the first product, which counts them."""
        step = positions.backward(op, self._sharding, own)
        for i, given in step.inputs.items() if step else ():
            tensor, want = op.inputs[i], self._sharding.strategies[op.name].wants[i]
            if op is not members[0]:
                if tensor.op in members:
                    yield from self._rulers(tensor.op, given, members)
                    return
            elif self._sharding.specs[tensor.name].has_rows:
                is_split = want == Want(Form.ROWS, given.axis)
                if symbolic.names_in(given.outer) == (symbolic.BATCH,) * is_split:
                    yield i, given

    def _labelled(
        self, members: list[tf.Operation], i: int, start: Positions
    ) -> dict[tf.Operation, ByPosition] | None:
        found: dict[tf.Operation, ByPosition] = {}
        for op in members:
            known = {} if found else {i: start}
            for position, tensor in enumerate(op.inputs):
                if tensor.op in found:
                    own = found[tensor.op].outputs[tensor.value_index]
                    if own is None or not self._stays(op, position):
                        return None
                    known[position] = own
            if not (step := positions.forward(op, self._sharding, known)):
                return None
            found[op] = step
        return found

    def _stays(self, op: tf.Operation, position: int) -> bool:
        """Tell whether the op takes that input as it lies, with no move."""
        want = self._sharding.strategies[op.name].wants[position]
        return want.is_met_by(self._sharding.specs[op.inputs[position].name])

    def _length(self, tensor: tf.Tensor, own: Positions) -> Length:
        return (self._sharding.specs[tensor.name].shape or ())[own.axis]

    def _completed(self, region: Region, narrow: int) -> bool:
        """Take in the makers of wide inputs, such as a dropout's mask, and note what goes out.

        Return False if the region cannot be run after all.
        """
        members = region.members
        certain = {
            self._length(tensor, own)
            for op, step in members.items()
            for tensor, own in zip(op.outputs, step.outputs, strict=True)
            if own
        }
        pending = [-self.turns[op] for op in members]
        heapq.heapify(pending)
        while pending:
            op = self._operations[-heapq.heappop(pending)]
            for i, own in members[op].inputs.items():
                tensor, length = op.inputs[i], self._length(op.inputs[i], own)
                if tensor.op in members or (op, i) == region.ruler:
                    continue
                if members[op].axes.broadcasts and length not in certain:
                    if own != Positions(own.axis):
                        return False
                    region.stretched.add((op, i))
                elif self._work.elements(tensor) > narrow:
                    if step := self._maker(tensor, own, region):
                        members[tensor.op] = step
                        heapq.heappush(pending, -self.turns[tensor.op])
        region.members = {op: members[op] for op in self._in_order(members)}
        region.sources = {op: [tensor.name for tensor in op.inputs] for op in members}
        made = [tensor for op in region.members for tensor in op.outputs if tensor.consumers()]
        region.read = {tensor.name for tensor in made}
        region.outputs = [t for t in made if not members.keys() >= set(self._readers(t))]
        given = {t.name: t for op in members for t in op.inputs if t.op not in members}
        weights = (t for name, t in given.items() if not self._sharding.specs[name].has_rows)
        fixed = (tensor for tensor in weights if tensor.shape.is_fully_defined())
        return bool(region.outputs) and sum(map(self._work.bytes, fixed)) <= self._limits.weights

    def _maker(self, tensor: tf.Tensor, own: Positions, region: Region) -> ByPosition | None:
        """Return how to make the tensor in chunks, if only the region reads it, and in one way."""
        for reader in self._readers(tensor):
            if reader not in region.members:
                return None
            for i in (i for i, given in enumerate(reader.inputs) if given is tensor):
                is_alike = own.lie_as(region.members[reader].inputs.get(i))
                if not is_alike or not self._stays(reader, i):
                    return None
        is_kept = tensor.name in self._kept
        return None if is_kept else positions.backward(tensor.op, self._sharding, own)
