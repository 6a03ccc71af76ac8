"""Change a trace so that each op gets its inputs in the form that it wants.

Every change of placement becomes a placeholder, noted as a move. What is left between the moves
is ordinary ops, which can be differentiated and made into functions as they are.
"""

import functools
from collections.abc import Callable, Hashable, Mapping

import numpy as np
import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.ir import symbolic
from replicate.ir.graph import Move, Site, Way
from replicate.ir.placements import DUPLICATE, LOCAL, LOCAL_SIZES, Partial, Shard, ShardingSpec
from replicate.ir.symbolic import Length, Shape
from replicate.lowering import draw_parts
from replicate.sharding.strategies import AS_IT_IS, WHOLE, Form, OpStrategy, Sharding, Want
from replicate.tracing import ops, replay
from replicate.tracing.draws import Numbers
from replicate.tracing.trace import Trace

_REDUCERS = {
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
}


class Partitioner:
    """Call its methods with the trace's graph as the default one. Ops go by their names."""

    def __init__(self, trace: Trace, sharding: Sharding, numbers: Numbers) -> None:
        self._trace, self._sharding, self._numbers = trace, sharding, numbers
        self.strategies = dict(sharding.strategies)  # An op that replaces another takes its entry.
        self.places: dict[str, tuple[Site, int]] = {}  # with a position in the trace
        self.pinned: dict[str, str] = {}  # ops that a move or the caller reads, and for which op
        self.moves: dict[str, tuple[Move, tf.Tensor]] = {}
        self.shapes: dict[str, Shape | None] = {n: f.shape for n, f in sharding.specs.items()}
        self._replaced: dict[str, tf.Tensor] = {}
        self._rebuilt: dict[str, list[tf.Operation]] = {}  # the new ops, for some containers
        self._converted: dict[tuple[str, Want], tf.Tensor] = {}
        self._slice_shapes: dict[Hashable, tf.Tensor | None] = {}
        self._lengths: dict[str, tf.Tensor] = {
            symbolic.BATCH: trace.total,
            symbolic.SLICE: trace.rows,
        }

    def partition(self) -> None:
        for op in self._trace.operations:
            strategy = self.strategies[op.name]
            sliced = strategy.site is Site.SLICES
            if op.type in ("Shape", "Size") and sliced and self._replace_measure(op):
                continue
            for i, (tensor, want) in enumerate(zip(list(op.inputs), strategy.wants, strict=True)):
                converted = self.convert(tensor, want, sliced)
                if converted is not tensor:
                    tf_graphs.set_input(op, i, converted)
            if strategy.site:
                self._place(op, strategy.site, op)
            if ops.has_draws([op]):
                self._draw_as_one_device(op, strategy)
            elif op.type == "EagerPyFunc" and sliced:
                self._replace(op, _with_a_tape_for_each_slice(op, self._trace))

    def _place(self, op: tf.Operation, site: Site, like: tf.Operation) -> None:
        self.places[op.name] = site, self._trace.positions.get(like.name, 0)

    def _replace(self, op: tf.Operation, outputs: list[tf.Tensor]) -> None:
        for old, new in zip(op.outputs, outputs, strict=True):
            self._replace_tensor(old, new)

    def substitute(self, old: tf.Tensor, new: tf.Tensor) -> None:
        """Put a tensor in the place of a traced one, after the partition."""
        self._replace_tensor(old, new)
        tf_graphs.redirect_readers(old, new)

    def _replace_tensor(self, old: tf.Tensor, new: tf.Tensor) -> None:
        new.set_shape(old.shape)
        self._replaced[old.name], self.shapes[new.name] = new, self.shapes[old.name]
        self.take_over(new.op, old.op)

    def take_over(self, new: tf.Operation, old: tf.Operation) -> None:
        self._trace.positions[new.name] = self._trace.positions[old.name]
        if old.name in self.places:
            self.places[new.name] = self.places[old.name]
        self.strategies[new.name] = self.strategies[old.name]
        self._trace.op_spans[new.name] = self._trace.op_spans[old.name]

    def origin(self, tensor_name: str) -> str:
        """Return the traced op whose result a move takes."""
        name = tensor_name.partition(":")[0]
        return self.pinned.get(name, name)

    def current(self, op: tf.Operation) -> list[tf.Operation]:
        """Return the ops that now do a traced one's work."""
        replaced = self._replaced.get(op.outputs[0].name, op.outputs[0]).op if op.outputs else op
        return self._rebuilt.get(op.name, [replaced])

    def _draw_as_one_device(self, op: tf.Operation, strategy: OpStrategy) -> None:
        """Make a draw again, or a loop, a conditional or a call that holds some."""
        trace, is_container = self._trace, op.type in ops.CONTAINERS
        rows = draw_parts.Window(trace.first_row, trace.rows, trace.total)
        divided = strategy.draws if is_container else {op: strategy}

        def edit(own: tf.Operation, inputs: list[tf.Tensor], _: object) -> list[tf.Tensor] | None:
            if not ops.is_draw(own) or tf_graphs.is_stateful(own):
                return None
            return [draw_parts.made(own, inputs, divided.get(own), rows, self._numbers)]

        if not is_container:
            if outputs := edit(op, list(op.inputs), None):
                self._replace(op, outputs)
            return
        is_right = not divided and self._numbers is Numbers.PLAIN
        if is_right or not replay.can_rebuild(op, self._sharding.hints.differentiated):
            return
        start = trace.graph.num_operations()
        outputs = list(map(tf.identity, replay.rebuilt(op, list(op.inputs), edit, {})))
        made = trace.graph.get_operations()[start:]
        for new in made:
            if new.inputs:  # Any subgraph may repeat a constant.
                self.take_over(new, op)
        self._rebuilt[op.name] = made
        self._replace(op, outputs)

    def _replace_measure(self, op: tf.Operation) -> bool:
        """Compute a shape from the count of rows, if possible.

        A whole value need not be split only to be measured, nor a slice be kept for that.
        """
        specs, (output,) = self._sharding.specs, op.outputs
        if isinstance(specs[op.inputs[0].name].placement, Shard):
            computed = self._measured(op.type, op.inputs[0], output.dtype)
        else:
            computed = self._computed(specs[output.name].entries, output.dtype)
        if computed is not None:
            self._replaced[output.name] = computed
        return computed is not None

    def measure_by_rows(self, op: tf.Operation, originals: Mapping[str, tf.Tensor]) -> None:
        """Have the readers of a gradient's shape op take the lengths from the count of rows.

        `originals` has the traced tensors that some of the gradient's own are casts of.
        """
        for measured, output in zip(op.inputs, op.outputs, strict=True):
            tensor = originals.get(measured.name, measured)
            if (computed := self._measured(op.type, tensor, output.dtype)) is not None:
                tf_graphs.redirect_readers(output, computed)

    def _measured(self, kind: str, tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor | None:
        """Return the shape or size of a slice, if its rows are its only open length."""
        spec, move = self._sharding.specs.get(tensor.name), self.moves.get(tensor.op.name)
        shard = spec.placement if spec and isinstance(spec.placement, Shard) else None
        is_slice = move[0].way is Way.SPLIT if move else shard
        shape = self.shapes.get(tensor.name)
        if not is_slice or not shape or tensor.dtype == tf.variant:
            return None
        axis = move[0].axis if move else shard.axis if shard else 0
        if [symbolic.names_in(n) for n in shape if not isinstance(n, int)] != [(symbolic.BATCH,)]:
            return None
        if not symbolic.follows_batch(shape[axis]):
            return None
        own = [symbolic.on_slice(n) if i == axis else n for i, n in enumerate(shape)]
        key = "Size" if kind == "Size" else "Shape", tuple(own), dtype
        if key not in self._slice_shapes:
            entries = np.array(symbolic.product(own) if kind == "Size" else own, object)
            self._slice_shapes[key] = self._computed(entries, dtype)
        return self._slice_shapes[key]

    def free_sizes(self) -> None:
        """Let each subgraph work out lengths for itself.

        To hand an int32 on would drain a stream.
        """
        for op in self._trace.operations:
            strategy, sources = self.strategies[op.name], [t.op.name for t in op.inputs]
            if strategy.site is Site.SLICES and strategy.outputs and not tf_graphs.is_stateful(op):
                are_sizes = all(spec.entries is not None for spec in strategy.outputs)
                sites = {self.places[name][0] for name in sources if name in self.places}
                if are_sizes and sites <= {Site.HOST} and self.moves.keys().isdisjoint(sources):
                    self.places.pop(op.name, None)

    def convert(self, tensor: tf.Tensor, want: Want, sliced: bool) -> tf.Tensor:
        spec = self._sharding.specs[tensor.name]
        unbound = want is WHOLE and spec.placement is DUPLICATE and not sliced
        if want.is_met_by(spec) and not unbound:
            return self._replaced.get(tensor.name, tensor)
        if (tensor.name, want) not in self._converted:
            if want.form is Form.ROWS:
                made = self._split(tensor, want)
            elif spec.placement in (LOCAL_SIZES, DUPLICATE):
                made = self._sizes(tensor, spec, want)
            else:
                made = self._merged(tensor, spec)
            self._converted[tensor.name, want] = made
        return self._converted[tensor.name, want]

    def as_it_is_read(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the form of a traced tensor that all its readers lead back to."""
        is_term = isinstance(self._sharding.specs[tensor.name].placement, Partial)
        return self.convert(tensor, WHOLE if is_term else AS_IT_IS, True)

    def result(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return one device's value of the tensor, where the caller can take it."""
        whole = self.convert(tensor, WHOLE, False)
        return whole if whole.op.name in self.moves else self._held(whole, tensor)

    def _held(self, whole: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Make sure that some subgraph computes the value. The host is given no matrix products."""
        site = self.places.get(whole.op.name, (Site.SLICES, 0))[0]
        if site is not Site.SLICES or whole.name in self._sharding.hints.data:
            return whole
        return self._pin(
            whole, Site.DEVICE if like.op.name in self._sharding.heavy else Site.HOST, like
        )

    def _pin(self, tensor: tf.Tensor, site: Site, like: tf.Tensor) -> tf.Tensor:
        pinned = tf.identity(tensor)
        self._place(pinned.op, site, like.op)
        self.pinned[pinned.op.name] = like.op.name
        self.shapes[pinned.name] = self.shapes.get(like.name)
        return pinned

    def move(self, move: Move, source: tf.Tensor) -> tf.Tensor:
        shape = source.shape
        if not move.way.keeps_shape and shape.rank:
            shape = [None if axis == move.axis else size for axis, size in enumerate(shape)]
        moved = tf.compat.v1.placeholder(source.dtype, shape, move.way.name.lower())
        self.moves[moved.op.name] = move, source
        self.shapes[moved.name] = self.shapes.get(source.name)
        return moved

    def _split(self, tensor: tf.Tensor, want: Want) -> tf.Tensor:
        whole = self.convert(tensor, WHOLE, False)
        if want.stretch is not None:
            shape = tf.unstack(tf.shape(whole))
            shape[want.axis] = self._length(want.stretch)
            whole = tf.ensure_shape(tf.broadcast_to(whole, shape), whole.shape)
        return self.move(Shard(want.axis).from_replicate(), self._held(whole, tensor))

    def _merged(self, original: tf.Tensor, spec: ShardingSpec) -> tf.Tensor:
        tensor, share = self._replaced.get(original.name, original), self._trace.share

        def moved(move: Move, part: tf.Tensor) -> tf.Tensor:
            return self.move(move, self._pin(part, Site.SLICES, original))

        placement = spec.placement
        if isinstance(placement, Shard):
            return gathered(tensor, placement, moved)
        if isinstance(placement, Partial) and placement.to_replicate().way is Way.STACK:
            stack = placement.to_replicate()
            return _reduced(tensor, placement.reduction, lambda part: moved(stack, part[None]))
        if placement is LOCAL and not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            return tensor
        if isinstance(placement, Partial) and tensor.dtype in (tf.float16, tf.bfloat16):
            tensor = self._in_float32(tensor)
        if placement in (LOCAL, Partial("Mean")):
            tensor *= tf.cast(share, tensor.dtype)
        # A slice that only borrowed its row adds nothing.
        total = moved(Move(Way.SUM), tf.where(share > 0, tensor, tf.zeros((), tensor.dtype)))
        rounded = tf.cast(total, original.dtype)
        self.shapes[rounded.name] = self.shapes.get(original.name)
        return rounded

    def _in_float32(self, term: tf.Tensor) -> tf.Tensor:
        """Compute a slice's term of a 16-bit sum again, in float32.

        One device rounds only the whole sum, which may be finite though its terms overflow.
        """
        op, specs = term.op, self._sharding.specs
        if op.type in ops.CONTAINERS or op.type in ("Cast", "IdentityN") or op.outputs[1:]:
            return tf.cast(term, tf.float32)

        def widened(given: tf.Tensor) -> tf.Tensor:
            if given.dtype != term.dtype:
                return given
            is_term = given.name in specs and isinstance(specs[given.name].placement, Partial)
            return self._in_float32(given) if is_term else tf.cast(given, tf.float32)

        made = tf_graphs.retyped(op, list(map(widened, op.inputs)), term.dtype, tf.float32)
        self._place(made.op, Site.SLICES, op)
        self.shapes[made.name] = self.shapes.get(term.name)
        self._trace.op_spans[made.op.name] = self._trace.op_spans.get(op.name)
        return made

    def _sizes(self, original: tf.Tensor, spec: ShardingSpec, want: Want) -> tf.Tensor:
        """Put the batch's rows in place of the slice's, except in an entry that is to stay."""
        tensor, entries = self._replaced.get(original.name, original), spec.replicated().entries
        if entries is None or spec.entries is None:
            return tensor
        if want.form is Form.SIZES:
            entries[want.axis] = spec.entries[want.axis]
        computed = self._computed(entries, tensor.dtype)
        if computed is not None:
            return computed
        count = np.vectorize(lambda length: symbolic.names_in(length).count(symbolic.SLICE), [int])
        powers = count(spec.entries) - count(entries)
        rows, total = (tf.cast(n, tensor.dtype) for n in (self._trace.rows, self._trace.total))
        for power in range(np.max(powers, initial=0)):
            tensor = tf.where(powers > power, tensor // tf.maximum(rows, 1) * total, tensor)
        return tensor

    def _computed(self, entries: np.ndarray | None, dtype: tf.DType) -> tf.Tensor | None:
        """Compute these lengths from the call's arguments, or return None if those do not tell."""
        if entries is None or not all(map(self._sharding.hints.can_compute, entries.flat)):
            return None
        if all(isinstance(entry, int) for entry in entries.flat):
            return tf.constant(entries.tolist(), dtype)
        lengths = [tf.cast(self._length(entry), dtype) for entry in entries.flat]
        return tf.reshape(tf.stack(lengths), entries.shape) if entries.ndim else lengths[0]

    def _length(self, length: Length) -> tf.Tensor:
        if isinstance(length, int):
            return tf.constant(length)
        for name in set(length.names) - self._lengths.keys():
            tensor, axis, by_row = self._trace.stand_ins.measures[name]
            size = tf.shape(tensor)[axis] // (tf.maximum(self._trace.total, 1) if by_row else 1)
            self._lengths[name] = self._pin(size, Site.HOST, size)
        return functools.reduce(
            tf.multiply, [self._lengths[n] for n in length.names], length.factor
        )


def gathered(
    tensor: tf.Tensor, shard: Shard, gather: Callable[[Move, tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Return the whole of a sharded tensor. `gather` applies the move that joins the slices."""
    if shard.blocks == 1:
        return gather(shard.to_replicate(), tensor)

    def reshaped(value: tf.Tensor, old: int, new: list[int]) -> tf.Tensor:
        shape, axis = tf.shape(value), shard.axis
        return tf.reshape(value, tf.concat([shape[:axis], new, shape[axis + old :]], 0))

    whole = gather(shard.to_replicate(), reshaped(tensor, 1, [shard.blocks, -1]))
    return tf.ensure_shape(reshaped(whole, 2, [-1]), tensor.shape)


def _reduced(
    tensor: tf.Tensor, reduction: str, stack: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    reduce, parts = _REDUCERS[reduction], stack(tensor)
    result = reduce(parts, 0)
    if reduction not in ("Max", "Min") or not tensor.dtype.is_floating:
        return result
    # One device shares the gradient among the elements that tie, and not among the slices.
    operand, axes = tensor.op.inputs
    ties = tf.cast(tf.equal(operand, reduce(operand, axes, keepdims=True)), tf.float32)
    counts = stack(tf.reduce_sum(ties, axes, keepdims=tensor.op.get_attr("keep_dims")))
    counts *= tf.cast(tf.equal(parts, result), tf.float32)
    weights = tf.cast(tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 0)), parts.dtype)
    zeros = tf.where(
        tf.math.is_finite(parts), parts - tf.stop_gradient(parts), tf.zeros_like(parts)
    )
    return tf.stop_gradient(result) + tf.reduce_sum(tf.stop_gradient(weights) * zeros, 0)


def _with_a_tape_for_each_slice(op: tf.Operation, trace: Trace) -> list[tf.Tensor]:
    """`tf.py_function` keeps one tape for its op, which the slices would take from each other."""
    function, tapes = tf_graphs.python_function(op), {}
    # The slices that borrow a row all compute the same, so they may share a tape.
    which = tf.where(trace.share > 0, trace.first_row, -1)
    inputs, dtypes = list(op.inputs), [tensor.dtype for tensor in op.outputs]
    slopes = [i for i, tensor in enumerate(inputs) if ops.is_differentiable(tensor)]

    def forward(key: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([given[i] for i in slopes])
            outputs = list(map(tf.convert_to_tensor, tf.nest.flatten(function(*given)), dtypes))
        tapes[int(key)] = tape, outputs, [given[i] for i in slopes]
        return outputs

    def backward(key: tf.Tensor, *seeds: tf.Tensor) -> list[tf.Tensor]:
        tape, outputs, sources = tapes[int(key)]
        return tape.gradient(outputs, sources, list(seeds[: len(outputs)]), "zero")

    def gradient(new: tf.Operation, *seeds: tf.Tensor | None) -> list[tf.Tensor | None]:
        pairs = zip(seeds, new.outputs, strict=True)
        given = [tf.zeros_like(output) if seed is None else seed for seed, output in pairs]
        found = tf.py_function(
            backward, [which, *given, *new.outputs], [inputs[i].dtype for i in slopes]
        )
        by_position = dict(zip(slopes, found, strict=True))
        return [None, *map(by_position.get, range(len(inputs)))]

    if not op.outputs:
        return []
    outputs = tf.py_function(forward, [which, *inputs], dtypes)
    tf_gradients.set_gradient(outputs[0].op, gradient)
    return outputs
