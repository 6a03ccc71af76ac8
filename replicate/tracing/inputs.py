"""Tell which of a call's arguments have rows, and make the placeholders that stand for them."""

import collections
import enum
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.ir import symbolic
from replicate.ir.placements import REPLICATE, ShardingSpec
from replicate.ir.symbolic import Length
from replicate.tracing.static_shapes import new_length, shape_of
from replicate.tracing.tensors import Nest, leading_size, pack, tensors_in, unpack

Measure = tuple[tf.Tensor, int, bool]  # an axis of a placeholder, and whether to count it by row


class Rows(enum.Enum):
    """What to take a first axis of unknown length for."""

    SOME_EACH = enum.auto()  # the same number of entries for each row
    ONE_EACH = enum.auto()
    NONE = enum.auto()


class Inputs:
    def __init__(self, arguments: Nest, told: Mapping[int, Rows]) -> None:
        """`told` is keyed by the ids of tensors among the arguments."""
        self._packed = pack(arguments)
        self._leaves = tf.nest.flatten(self._packed)
        self.tensors = tensors_in(self._packed)
        ranked = [t for t in self._leaves if tf.is_tensor(t) and t.shape.rank]
        batched = [t for t in ranked if told.get(id(t)) is not Rows.NONE]
        common = collections.Counter(t.shape[0] for t in batched)
        size = None if None in common else max(common, key=common.__getitem__, default=1)
        first = next((t for t in batched if t.shape[0] == size), None)
        self.rows: int | tf.Tensor = 1 if first is None else leading_size(first)
        self._kinds = {id(t): self._kind(t, t is first, told.get(id(t))) for t in ranked if batched}
        self.has_rows = bool(batched)
        # With the batch left open, a mismatch among these would not show.
        self.differ_in_length = any(kind not in (1, *Rows) for kind in self._kinds.values())
        self._paired = [t for t in ranked if told.get(id(t)) is Rows.ONE_EACH and not t.shape[0]]
        hollow = tf.nest.map_structure(self._describe, self._packed)
        self.key = repr(hollow)  # the same for arguments that one trace can serve

    def checked(self, rows: int | tf.Tensor) -> int | tf.Tensor:
        """Return the rows, after a check that the targets match.

        A slice would quote its own sizes.
        """
        if isinstance(rows, int) or not self._paired:
            return rows
        problem = "Expected a target and a weight for each row. Received: targets, rows"
        lengths = map(leading_size, self._paired)
        with tf.control_dependencies([tf.Assert(n == rows, [problem, n, rows]) for n in lengths]):
            return tf.identity(rows)

    def _kind(self, tensor: tf.Tensor, is_first: bool, told: Rows | None) -> Rows | int:
        length = tensor.shape[0]
        if is_first or length is None:
            return 1 if is_first or told is Rows.ONE_EACH else told or Rows.SOME_EACH
        if not isinstance(self.rows, int):
            return Rows.NONE
        if length == self.rows:
            return 1
        whole_times = self.rows > 1 and length and not length % self.rows and told is not Rows.NONE
        return length // self.rows if whole_times else Rows.NONE

    def _describe(self, leaf: Nest) -> object:
        if not tf.is_tensor(leaf):
            return leaf
        kind = self._kinds.get(id(leaf), Rows.NONE)
        shape = leaf.shape if kind is Rows.NONE else leaf.shape[1:]
        return f"{type(leaf).__name__} {leaf.dtype.name} {kind} {shape}"

    def stand_ins(self, fixed: bool = False) -> "StandIns":
        """Make the placeholders in the graph at hand.

        Unless they are `fixed`, the rows are left open.
        """
        made = StandIns()
        leaves = [
            made.add(leaf, Rows.NONE if fixed else self._kinds.get(id(leaf), Rows.NONE))
            if tf.is_tensor(leaf)
            else leaf
            for leaf in self._leaves
        ]
        made.packed = tf.nest.pack_sequence_as(self._packed, leaves)
        return made


class StandIns:
    def __init__(self) -> None:
        self.packed: Nest = None
        self.placeholders: list[tf.Tensor] = []  # in the order of `Inputs.tensors`
        self.specs: dict[str, ShardingSpec] = {}
        self.uneven: set[str] = set()
        self.measures: dict[str, Measure] = {}

    @property
    def arguments(self) -> Nest:
        return unpack(self.packed)

    def add(self, leaf: Nest, kind: Rows | int) -> Nest:
        if isinstance(leaf, tf.Tensor):
            return self._dense(leaf, kind)
        parts = [self._loose(part) for part in tf.nest.flatten(leaf, expand_composites=True)]
        self.uneven.update(part.name for part in parts)
        if isinstance(leaf, tf.SparseTensor):
            return self._sparse(leaf, parts, kind == 1)
        if not isinstance(leaf, tf.RaggedTensor) or kind != 1:
            return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)
        layout = leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype
        spec = tf.RaggedTensorSpec([None, *leaf.shape[1:]], *layout)
        made = tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
        self.specs[made.row_splits.name] = ShardingSpec(REPLICATE, (symbolic.ROW_SPLITS,))
        return made

    def _placeholder(self, dtype: tf.DType, shape: tf.TensorShape | list[int | None]) -> tf.Tensor:
        self.placeholders.append(tf.compat.v1.placeholder(dtype, shape, "argument"))
        return self.placeholders[-1]

    def _loose(self, part: tf.Tensor) -> tf.Tensor:
        return self._placeholder(part.dtype, [None, *part.shape[1:]] if part.shape.rank else [])

    def _sparse(
        self, leaf: tf.SparseTensor, parts: list[tf.Tensor], by_row: bool
    ) -> tf.SparseTensor:
        shape = parts[-1]
        shape.set_shape([leaf.shape.rank])
        lengths: list[Length] = [n or new_length(shape, f"={i}") for i, n in enumerate(leaf.shape)]
        lengths[0] = symbolic.ROWS if by_row else new_length(shape, "=0")
        self.specs[shape.name] = ShardingSpec(
            REPLICATE, shape_of(shape), entries=np.array(lengths, object)
        )
        made = tf.SparseTensor(*parts)
        made.set_shape([None, *leaf.shape[1:]])
        return made

    def _dense(self, leaf: tf.Tensor, kind: Rows | int) -> tf.Tensor:
        has_rows = kind is not Rows.NONE
        tensor = self._placeholder(leaf.dtype, [None, *leaf.shape[1:]] if has_rows else leaf.shape)
        shape = list(shape_of(tensor) or ())
        for axis, length in enumerate(shape):
            for name in symbolic.names_in(length):
                self.measures[name] = tensor, axis, has_rows and not axis
        if has_rows:
            shape[0] = symbolic.times(symbolic.ROWS, kind if isinstance(kind, int) else shape[0])
        self.specs[tensor.name] = ShardingSpec(REPLICATE, shape_of(tensor, shape))
        if tensor.shape.rank is None:
            del self.specs[tensor.name]
        return tensor


def shared_inputs(model: keras.Layer, arguments: Sequence[Nest]) -> dict[int, Rows]:
    """Mark the inputs that a graph declares with a first axis of their own, which have no rows."""
    graph = keras_graphs.functional_of(model)
    declared = [tensor.shape[:1] for tensor in graph.inputs] if graph else []
    batch = (None,) if (None,) in declared else next(iter(declared), None)
    pairs = zip(keras.tree.flatten(arguments[0]), declared, strict=False)
    return {id(tensor): Rows.NONE for tensor, first in pairs if first != batch}
