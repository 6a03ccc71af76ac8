"""Tell whether a trace with the batch left open does what the trace at its real size does.

Each tensor is numbered by how it is computed, with the real size put in, so equal numbers mean
equal values. TensorFlow takes short cuts when it knows a shape, and the numbering sees through
those. Any that it misses only make a layer be traced at its real size.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.ir import symbolic
from replicate.ir.placements import REPLICATE, ShardingSpec
from replicate.parameters import layer_traits
from replicate.tracing import custom_gradients, ops, shape_folding
from replicate.tracing.descriptions import attributes_of
from replicate.tracing.spans import Span
from replicate.tracing.tensors import Nest, pack, tensors_in
from replicate.tracing.trace import Trace
from replicate.util.notices import logger

Shape = tuple[int | None, ...] | None
Signatures = dict[Span | None, list[Hashable]]  # what each call does. None stands for the loss.

_LARGEST_CONSTANT = 2**16  # elements. A larger one is numbered by how it is computed.
_SAME = frozenset("EnsureShape Identity PlaceholderWithDefault".split())
_RESHAPING = frozenset("ExpandDims Reshape Squeeze".split())
_REPEATING = frozenset({"BroadcastTo", "Tile"})
_REDUCING = frozenset("All Any Max Mean Min Prod Sum".split())
_FILLING = frozenset({"Fill", "OnesLike", "ZerosLike"})
_INCIDENTAL_ATTRIBUTES = frozenset("Tidx Tperm Tshape Index seed seed2 token".split())


@dataclasses.dataclass(frozen=True)
class _Numbered:
    number: int
    shape: Shape
    # Its elements, if they are known. Those of a shape may be the names of lengths.
    known: np.ndarray | None = dataclasses.field(default=None, compare=False)

    @property
    def is_constant(self) -> bool:
        return self.known is not None and shape_folding.is_constant(self.known)


class Comparison:
    """It reads the real trace first, so that shapes in an open one are known by their numbers."""

    def __init__(self, real: Trace) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._shapes: dict[int, Shape] = {}
        self._scratch = tf.Graph()
        self._real, self._real_signatures = real, self._signatures(real)

    def differing(self, opened: Trace) -> list[Span | None]:
        """Return the calls that do something else when they know the batch's size."""
        signatures = self._signatures(opened)
        pairs = [*zip(opened.recorder.spans, self._real.recorder.spans, strict=False), (None, None)]
        found = [a for a, b in pairs if signatures[a] != self._real_signatures[b]]
        # The calls that one of those makes may differ only because it does.
        return [
            span for span in found if not span or set(span.and_enclosing()[1:]).isdisjoint(found)
        ]

    def _signatures(self, trace: Trace) -> Signatures:
        arguments = enumerate(trace.stand_ins.placeholders)
        values = {tensor.name: self._value(("argument", i), tensor) for i, tensor in arguments}
        for key, (_, tensor) in trace.variables.inputs.items():
            values[tensor.name] = self._value(("variable", key), tensor)
        signatures: Signatures = collections.defaultdict(list)
        spans = trace.recorder.spans
        starts = collections.defaultdict(list)
        stops = collections.defaultdict[int, list[tuple[int, Span]]](list)
        read = {span: layer_traits.may_read_batch_size(span.layer) for span in spans} | {
            None: trace.scored
        }
        for i, span in enumerate(spans):
            starts[span.start].append(span)
            stops[span.stop].insert(0, (i, span))

        def described(structure: Nest) -> Hashable:
            leaves = tf.nest.flatten(pack(structure), expand_composites=True)
            return tuple(self._of_leaf(leaf, values) for leaf in leaves if leaf is not None)

        for position, op in enumerate([*trace.operations, None]):
            for i, span in stops[position]:
                if read[span]:
                    signatures[span].append(described(span.results))
                # What it gives is taken as given, so that no difference passes to later calls.
                for j, tensor in enumerate(tensors_in(pack(span.results))):
                    is_traced = tf.is_symbolic_tensor(tensor)
                    if is_traced and trace.positions.get(tensor.op.name, -1) >= span.start:
                        values[tensor.name] = self._value(("result", i, j), tensor)
            for span in starts[position]:
                if read[span.parent]:
                    signatures[span.parent].append((id(span.layer), described(span.arguments)))
            if op is not None and read[maker := trace.op_spans[op.name]]:
                self._number(op, values, signatures[maker])
        ends = [loss for _, loss in trace.penalties] + tensors_in([trace.outputs, trace.left])
        for tensor in ends + [value for _, value in trace.variables.updates.values()]:
            maker = trace.op_spans.get(tensor.op.name) if tf.is_symbolic_tensor(tensor) else None
            if read[maker]:
                signatures[maker].append(self._of_leaf(tensor, values))
        return signatures

    def _of_leaf(self, leaf: object, values: dict[str, _Numbered]) -> Hashable:
        if tf.is_symbolic_tensor(leaf):
            return self._given(leaf, values)
        if isinstance(leaf, int | float | np.generic):
            return self._constant(np.array(leaf, "float32" if isinstance(leaf, float) else None))
        return leaf if isinstance(leaf, str) else None

    def _given(self, tensor: tf.Tensor, values: dict[str, _Numbered]) -> _Numbered:
        """Return a tensor's number.

        One that a stock layer made along the way is not looked into.
        """
        return values.get(tensor.name) or _Numbered(self._intern("unknown"), None)

    def _intern(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _value(self, key: Hashable, tensor: tf.Tensor) -> _Numbered:
        number = self._intern(key)
        shape = self._shapes.setdefault(number, _static(tensor))
        if tensor.dtype.is_integer and shape is not None and None not in shape and len(shape) < 2:
            count = math.prod(filter(None, shape))
            if count <= shape_folding.MOST_ENTRIES and all(shape):
                names = [symbolic.named(f"{number}={i}") for i in range(count)]
                return self._constant(
                    shape_folding.as_entries(names).reshape(tensor.shape.rank * [-1])
                )
        return _Numbered(number, shape)

    def _constant(self, array: np.ndarray, shape: Shape = None) -> _Numbered:
        """Number a constant. With a `shape`, the array is the one element that fills it."""
        if array.dtype.kind in "iuO" and array.size <= shape_folding.MOST_ENTRIES:
            array = shape_folding.as_entries(array)
        first = array.reshape(-1)[:1]
        elements = first if (array == first).all() else array
        key = tuple(elements.flat) if elements.dtype.kind in "iuO" else elements.tobytes()
        number = self._intern(("constant", array.dtype.kind in "iuO" or array.dtype, key))
        if shape is None:
            return _Numbered(number, array.shape, array)
        lengths = [length for length in shape if length is not None]
        is_small = len(lengths) == len(shape) and math.prod(lengths) <= _LARGEST_CONSTANT
        return _Numbered(number, shape, np.broadcast_to(array, lengths) if is_small else None)

    def _number(
        self, op: tf.Operation, values: dict[str, _Numbered], signatures: list[Hashable]
    ) -> None:
        if ops.only_asserts(op) or (op.outputs and op.outputs[0].name in values):
            return
        given = [self._given(tensor, values) for tensor in op.inputs]
        if op.type in ops.CONTAINERS and not tf_graphs.is_old_style(op):
            found = self._of_container(op, given, signatures)
        else:
            found = self._folded(op, given) or self._rearranged(op, given) or self._plain(op, given)
            if ops.has_effect(op):
                signatures.append((op.type, tuple(given)))
        values.update(zip((tensor.name for tensor in op.outputs), found, strict=True))
        if tf_gradients.has_users_gradient(op):
            signatures.append(self._of_gradient(op, values))

    def _plain(self, op: tf.Operation, given: list[_Numbered]) -> list[_Numbered]:
        if op.type == "Placeholder":
            outer = (outer for outer, inner in op.graph.captures if inner is op.outputs[0])
            return [self._value(("captured", id(next(outer, None))), op.outputs[0])]
        if "TensorList" in op.type:  # the shape of its items is only checked
            names = (argument.name for argument in op.op_def.input_arg)
            given = [v for name, v in zip(names, given, strict=False) if name != "element_shape"]
        attributes = attributes_of(
            op, lambda name: name[0] == "_" or name in _INCIDENTAL_ATTRIBUTES
        )
        key = self._intern((op.type, attributes, tuple(given)))
        return [self._value((key, i), tensor) for i, tensor in enumerate(op.outputs)]

    def _folded(self, op: tf.Operation, given: list[_Numbered]) -> list[_Numbered] | None:
        """Number the op's outputs, if they follow from constants and shapes."""
        if op.type == "Const":
            return [self._constant(np.asarray(tf.get_static_value(op.outputs[0])))]
        if op.type in ("Rank", "Shape", "ShapeN", "Size"):
            if any(value.shape is None for value in given):
                return None
            return [self._constant(_measured(op.type, value)) for value in given]
        if op.type in _FILLING and (op.type != "Fill" or given[1].is_constant):
            dtype = op.outputs[0].dtype.as_numpy_dtype
            element = given[1].known if op.type == "Fill" else int(op.type == "OnesLike")
            shape = self._inferred(op, given) if op.type == "Fill" else given[0].shape
            is_number = op.outputs[0].dtype not in (tf.variant, tf.resource, tf.string)
            if shape is not None and is_number:
                return [self._constant(np.array(element, dtype), shape)]
        arrays = [value.known for value in given if value.known is not None]
        if not given or len(arrays) < len(given) or tf_graphs.is_stateful(op) or not op.outputs:
            return None
        if all(value.is_constant for value in given):
            found = shape_folding.evaluated(op, arrays, _LARGEST_CONSTANT)
        else:
            found = shape_folding.fold(
                op, [ShardingSpec(REPLICATE, a.shape, entries=a) for a in arrays]
            )
        return [self._constant(array) for array in found] if found else None

    def _rearranged(self, op: tf.Operation, given: list[_Numbered]) -> list[_Numbered] | None:
        """An op that leaves the elements as they are keeps their number."""
        if op.type in _SAME or op.type == "IdentityN":
            return [self._narrowed(*pair) for pair in zip(given, op.outputs, strict=True)]
        if op.type not in _RESHAPING | _REPEATING | _REDUCING | {"Transpose"}:
            return None
        source, shape = given[0], self._inferred(op, given)
        if op.type in _RESHAPING:
            return [_Numbered(source.number, shape)]
        if source.shape is None or shape is None:
            return None
        key: tuple[Hashable, ...] = ()
        if op.type in _REPEATING:
            before = (1,) * (len(shape) - len(source.shape)) + source.shape
            if op.type == "Tile" and not _only_stretches(before, given[1]):
                return None
            is_same = before == shape and (None not in shape or op.type == "BroadcastTo")
            key = () if is_same else ("repeated", before, shape)
        elif not given[1].is_constant:
            return None
        else:
            assert given[1].known is not None
            axes = [axis % len(source.shape) for axis in given[1].known.flat]
            axes = [axis for axis in axes if source.shape[axis] != 1]
            is_same = axes == sorted(axes) if op.type == "Transpose" else not axes
            ordered = axes if op.type == "Transpose" else sorted(axes)
            key = () if is_same else (op.type, source.shape, *ordered)
        return [_Numbered(self._intern((source.number, *key)) if key else source.number, shape)]

    def _narrowed(self, value: _Numbered, tensor: tf.Tensor) -> _Numbered:
        """A shape that was declared tells of the value in the other trace too."""
        shape = _static(tensor)
        if value.shape is not None and shape is not None:
            shape = tuple(
                m if m is not None else n for m, n in zip(value.shape, shape, strict=True)
            )
        if (shape := shape if shape is not None else value.shape) == value.shape or (
            value.shape is not None and None not in value.shape
        ):
            return value
        known = self._shapes.setdefault(self._intern(("declared", value)), shape)
        return dataclasses.replace(value, shape=known)

    def _inferred(self, op: tf.Operation, given: list[_Numbered]) -> Shape:
        """Return the shape of the op's output, by its own shape function."""
        if op.outputs[0].shape.is_fully_defined():
            return _static(op.outputs[0])
        with self._scratch.as_default():
            inputs = [
                shape_folding.stand_in(tensor.dtype, value.shape, value.known)
                for tensor, value in zip(op.inputs, given, strict=True)
            ]
            try:
                return _static(tf_graphs.copy_of(op, inputs).outputs[0])
            except ValueError as error:  # it does not fit the real size, and so is another op
                logger.debug("The %s op '%s' does not fit: %s", op.type, op.name, error)
                return None

    def _inside(
        self, graph: tf.Graph, given: Sequence[_Numbered], signatures: list[Hashable]
    ) -> list[_Numbered]:
        values = dict(zip((tensor.name for tensor in graph.inputs), given, strict=False))
        for op in graph.get_operations():
            self._number(op, values, signatures)
        return [self._given(tensor, values) for tensor in graph.outputs]

    def _of_container(
        self, op: tf.Operation, given: list[_Numbered], signatures: list[Hashable]
    ) -> list[_Numbered]:
        graphs = tf_graphs.called_graphs(op)
        if op.type in ops.LOOPS:
            return self._of_loop(op, given, signatures)
        if op.type not in ops.BRANCHES:
            found = self._inside(graphs[0], given, signatures)
            return [*found, *self._plain(op, given)[len(found) :]][: len(op.outputs)]
        if op.type.endswith("If") and given[0].is_constant and given[0].shape == ():
            return self._inside(graphs[not given[0].known], given[1:], signatures)
        results = [self._inside(graph, given[1:], signatures) for graph in graphs]
        return [
            self._value((given[0], *own), t) for t, *own in zip(op.outputs, *results, strict=True)
        ]

    def _of_loop(
        self, op: tf.Operation, given: list[_Numbered], signatures: list[Hashable]
    ) -> list[_Numbered]:
        """Number a loop.

        What it only reads keeps its number, wherever that comes among its inputs.
        """
        condition, body = tf_graphs.called_graphs(op)
        carried = [i for i, tensor in enumerate(body.outputs) if tensor is not body.inputs[i]]
        inside, outputs = list(given), list(given)
        for turn, i in enumerate(carried):
            inside[i] = self._value(("carried", turn, given[i]), body.inputs[i])
        results = self._inside(body, inside, signatures)
        key = self._intern(
            (*self._inside(condition, inside, signatures), *(results[i] for i in carried))
        )
        for i in carried:
            outputs[i] = self._value((key, inside[i]), op.outputs[i])
        return outputs

    def _of_gradient(self, op: tf.Operation, values: dict[str, _Numbered]) -> Hashable:
        traced = custom_gradients.traced(op)
        if traced is None:
            return None
        graph, seeds, gradients = traced
        inner = {
            s.name: _Numbered(self._intern(("seed", i)), values[op.outputs[i].name].shape)
            for i, s in enumerate(seeds)
        }
        for outer, tensor in graph.captures:
            if tf.is_symbolic_tensor(outer) and outer.graph is op.graph:
                inner[tensor.name] = self._given(outer, values)
        for each in graph.get_operations():
            self._number(each, inner, [])
        return tuple(self._of_leaf(gradient, inner) for gradient in gradients)


def _static(tensor: tf.Tensor) -> Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape)


def _measured(kind: str, value: _Numbered) -> np.ndarray:
    lengths = [
        symbolic.named(f"{value.number}{value.shape}[{axis}]") if length is None else length
        for axis, length in enumerate(value.shape or ())
    ]
    entries = {"Rank": len(lengths), "Size": symbolic.product(lengths)}.get(kind, lengths)
    return shape_folding.as_entries(entries)


def _only_stretches(shape: tuple[int | None, ...], multiples: _Numbered) -> bool:
    """Tell whether a `tile` is a broadcast."""
    counts = [None] * len(shape) if multiples.known is None else list(multiples.known)
    return all(length == 1 or count == 1 for length, count in zip(shape, counts, strict=True))
