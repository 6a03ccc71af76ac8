"""Add a backward pass to a trace: a subgraph for each subgraph, and the opposite of each move."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.ir.graph import Group, Move, Site, Step, Subgraph, Transfer, Value, Way
from replicate.ir.placements import Shard
from replicate.lowering.partitioner import gathered
from replicate.lowering.program import Program
from replicate.lowering.wide_terms import WideTerms, cast
from replicate.sharding.strategies import WHOLE, on_slices
from replicate.tracing import ops
from replicate.tracing.tensors import Gradient, tensors_in

_MOST_TILED = 7  # axes
_REARRANGE = frozenset({"Cast", "ExpandDims", "Identity", "Reshape", "Transpose"})

Terms = dict[str, list[Gradient]]  # by the name of the tensor that they are the gradient of


@dataclasses.dataclass
class Derivative:
    """A backward pass that has been added to a program."""

    seeds: list[tf.Tensor]  # There is a placeholder for each output.
    terms: Terms

    @property
    def tensors(self) -> list[tf.Tensor]:
        return tensors_in(list(self.terms.values()))


def differentiate(
    program: Program,
    outputs: Sequence[tf.Tensor],
    sources: Sequence[str],
    for_xla: Collection[Group],
    splits: Callable[[Subgraph], bool],
) -> Derivative:
    """Add the gradient of the outputs by the sources. XLA will compile the groups in `for_xla`.

    A subgraph that it `splits` can send its inputs' gradients on before it computes its weights'.
    """
    shapes = program.partitioner.shapes
    with program.trace.graph.as_default(), tf.device(None):
        seeds = [tf.compat.v1.placeholder(t.dtype, t.shape, "seed") for t in outputs]
        for seed, output in zip(seeds, outputs, strict=True):
            shapes[seed.name] = shapes.get(output.name)
        backward = Backward(program, program.steps(outputs), sources, splits)
        return Derivative(seeds, backward.terms(zip(outputs, seeds, strict=True), for_xla))


def add_up(terms: Sequence[Gradient]) -> Gradient | None:
    """Add the terms of a gradient.

    Sparse ones stay sparse, with each row listed as often as one device would list it.
    """
    if len(terms) < 2:
        return terms[0] if terms else None
    if any(term.dtype == tf.float32 for term in terms):
        terms = [tf.cast(term, tf.float32) if term.dtype == tf.float16 else term for term in terms]
    if not all(isinstance(term, tf.IndexedSlices) for term in terms):
        return tf.add_n([tf.convert_to_tensor(term) for term in terms])
    return tf.IndexedSlices(
        tf.concat([term.values for term in terms], 0),
        tf.concat([tf.cast(term.indices, terms[0].indices.dtype) for term in terms], 0),
        terms[0].dense_shape,
    )


def _of_reduction(op: tf.Operation, seed: Gradient) -> tf.Tensor | None:
    """Return a sum's or a mean's gradient, in the form that TensorFlow gives it for known shapes.

    Its form for open ones works shapes out on the GPU, and keeps Grappler from changing a layout.
    """
    operand, axes = op.inputs[0], tf.get_static_value(op.inputs[1])
    rank = operand.shape.rank
    if axes is None or not rank or rank > _MOST_TILED or tf_gradients.is_overridden(op):
        return None
    axes, shape = sorted({int(axis) % rank for axis in axes.flat}), tf.shape(operand)
    lengths = {a: shape[a] if operand.shape[a] is None else operand.shape[a] for a in axes}
    seed = tf.convert_to_tensor(seed)
    if op.type == "Mean":
        seed /= tf.cast(functools.reduce(operator.mul, lengths.values(), 1), seed.dtype)
    for axis in [] if op.get_attr("keep_dims") else axes:
        seed = tf.expand_dims(seed, axis)
    return tf.tile(seed, [lengths.get(axis, 1) for axis in range(rank)])


def _products_of(weight: tf.Tensor, among: Collection[tf.Operation]) -> set[tf.Operation]:
    """Return the products that read the weight, or none if its gradient has another source too."""
    products, pending = set(), [weight]
    while pending:
        for op in pending.pop().consumers():
            if op not in among or op.type == "Shape":
                continue
            if tf_gradients.is_overridden(op):
                return set()
            if op.type in _REARRANGE:
                pending += op.outputs
            elif op.type.startswith(ops.PRODUCTS) and len(op.outputs) == 1:
                products.add(op)
            else:
                return set()
    return products


class Backward:
    """One backward pass. Call its methods with the trace's graph as the default one."""

    def __init__(
        self,
        program: Program,
        steps: Sequence[Step],
        sources: Collection[str],
        splits: Callable[[Subgraph], bool] = lambda _: False,
    ) -> None:
        self._program, self._steps, self._graph = program, steps, program.trace.graph
        self._sources, self._splits = sources, splits
        self._reached = set(sources)
        self._wide = WideTerms(program)
        self._passed: Terms = collections.defaultdict(list)  # of sources that the program computes
        for node in (node for step in steps for node in step.nodes):
            if any(value.name in self._reached for value in node.inputs):
                op = self._graph.get_operation_by_name(node.name)
                if op.type != "StopGradient":
                    self._reached.update(t.name for t in op.outputs if ops.is_differentiable(t))
        # A weight that several sections share has its gradient added up before it is sent.
        self._earlier: dict[tuple[Value, Subgraph], Subgraph | None] = {}
        self._carried: dict[tuple[Value, Subgraph], list[Gradient]] = {}
        last: dict[tuple[Value, int], Subgraph] = {}
        for subgraph in steps:
            if isinstance(subgraph, Subgraph) and subgraph.group.site is Site.SLICES:
                for value in subgraph.inputs:
                    if value.parameter and value.parameter.weight == value.name:
                        self._earlier[value, subgraph] = last.get((value, subgraph.group.stage))
                        last[value, subgraph.group.stage] = subgraph

    def terms(
        self, seeds: Iterable[tuple[tf.Tensor, tf.Tensor]], for_xla: Collection[Group]
    ) -> Terms:
        """Return the terms of each source's gradient, as whole values."""
        terms: Terms = collections.defaultdict(list)
        for output, seed in seeds:
            terms[output.name].append(seed)
        first = self._graph.num_operations()
        for step in reversed(self._steps):
            if isinstance(step, Transfer):
                self._move_back(step, terms)
            else:
                xla = step.group in for_xla
                with tf_graphs.as_for_xla(self._graph) if xla else contextlib.nullcontext():
                    self._go_back(step, terms)
        # Or the forward pass would have to hand over whole tensors, only to have them measured.
        for op in self._graph.get_operations()[first:]:
            if op.type in ("Shape", "ShapeN", "Size"):
                self._program.partitioner.measure_by_rows(op, self._wide.originals)
        return {name: terms[name] + self._passed[name] for name in self._sources}

    def _move_back(self, transfer: Transfer, terms: Terms) -> None:
        for node in transfer.nodes:
            assert node.move
            opposite, move = node.move.opposite(), self._program.partitioner.move
            for term in terms.pop(node.outputs[0].name, []):
                if node.outputs[0].name in self._sources:
                    self._passed[node.outputs[0].name].append(term)
                if opposite and term.op.name in self._program.partitioner.moves:
                    term = self._program.pin(term, Group(Site.HOST), node.outputs[0].name)
                terms[node.inputs[0].name].append(move(opposite, term) if opposite else term)

    def _go_back(self, subgraph: Subgraph, terms: Terms) -> None:
        group = dataclasses.replace(subgraph.group, backward_of=subgraph.group, for_weights=False)
        late_group, late = dataclasses.replace(group, for_weights=True), self._late(subgraph)
        products = set[tf.Operation]().union(*late.values())
        inner: Terms = collections.defaultdict(list)
        inner.update({value.name: terms.pop(value.name, []) for value in subgraph.outputs})
        for value in subgraph.inputs:
            inner[value.name] += self._carried.pop((value, subgraph), [])
        self._wide.enter(subgraph)
        gradient_of = functools.partial(self.of_op, group=group)
        for node in reversed(subgraph.nodes):
            op = self._graph.get_operation_by_name(node.name)
            seeds = [add_up(inner.pop(tensor.name, [])) for tensor in op.outputs]
            if op in products and isinstance(seeds[0], tf.Tensor):  # Both groups read it.
                seeds = [self._program.pin(seeds[0], group, op.outputs[0].name)]
            inputs = list(op.inputs)
            for tensor, seed in zip(op.outputs, seeds, strict=True):
                if seed is not None and tensor.name in self._sources:
                    self._passed[tensor.name].append(self._whole(seed, tensor, group))
            wanted = [tensor.name in self._reached for tensor in inputs]
            if any(seed is not None for seed in seeds) and any(wanted):
                found = self._wide.of_op(op, seeds, wanted, gradient_of)
                for tensor, term in zip(inputs, found, strict=False):
                    if term is not None and tensor.name in self._reached:
                        if isinstance(term, tf.Tensor) and tensor.dtype != tf.resource:
                            term.set_shape(tensor.shape)
                        inner[tensor.name].append(term)
        for value in subgraph.inputs:
            term, earlier = add_up(inner[value.name]), self._earlier.get((value, subgraph))
            if earlier and isinstance(term, tf.Tensor):
                self._carried[value, earlier] = [self._program.pin(term, group, value.name)]
            elif term is not None:
                own = late_group if value in late else group
                terms[value.name].append(self._exported(term, value.name, value.sliced, own))

    def _late(self, subgraph: Subgraph) -> dict[Value, set[tf.Operation]]:
        """Return the weights whose gradients can wait, each with the products that read it."""
        group = subgraph.group
        if group.site is not Site.SLICES or group.backward_of or not self._splits(subgraph):
            return {}
        operations, found = set(self._program.operations(subgraph)), {}
        for value in subgraph.inputs:
            if value.parameter and value.name in self._reached:
                products = _products_of(self._graph.get_tensor_by_name(value.name), operations)
                if products and not self._earlier.get((value, subgraph)):
                    found[value] = products
                    self._program.split_backward.add(group)
        return found

    def _whole(self, term: Gradient, source: tf.Tensor, group: Group) -> Gradient:
        """Return a term for a source that a subgraph computes, as the caller can take it."""
        program, spec = self._program, self._program.specs.get(source.name)
        if group.site is not Site.SLICES or not spec or not isinstance(spec.placement, Shard):
            return self._exported(term, source.name, False, group)

        def gather(move: Move, part: tf.Tensor) -> tf.Tensor:
            return program.partitioner.move(move, program.pin(part, group))

        return program.pin(
            gathered(tf.convert_to_tensor(term), spec.placement, gather), Group(Site.HOST)
        )

    def of_op(
        self, op: tf.Operation, seeds: list[Gradient | None], group: Group
    ) -> list[Gradient | None]:
        if loop := self._program.chunk_loops.get(op.name):
            wanted = [tensor.name in self._reached for tensor in op.inputs]
            backward, made, terms = loop.gradient(op, seeds, wanted)
            self._program.chunk_loops[made.name] = backward
            return terms
        if op.type in ("Mean", "Sum") and (spread := _of_reduction(op, seeds[0])) is not None:
            return [spread, None]
        if op.type != "IdentityN" or not tf_gradients.has_custom_gradient(op):
            return tf_gradients.gradient_of(op, seeds)
        if tf_gradients.is_recomputation(op) and self._spans_slices(op):
            return seeds  # to run that code again on one slice would give other values
        first = self._graph.num_operations()
        found = tf_gradients.gradient_of(op, seeds)
        # A custom gradient reads the forward pass's tensors as it remembers them.
        specs, sliced = self._program.specs, group.site is Site.SLICES
        for new in self._graph.get_operations()[first:]:
            for i, tensor in enumerate(list(new.inputs)):
                if tensor.name in specs and tensor.op is not op:
                    want = on_slices(tensor, specs[tensor.name])[0] if sliced else WHOLE
                    tf_graphs.set_input(
                        new, i, self._program.partitioner.convert(tensor, want, sliced)
                    )
        return found

    def _spans_slices(self, op: tf.Operation) -> bool:
        """Tell whether a custom gradient's function holds a move, or a slice's part of a draw."""
        count = tf_gradients.custom_gradient_results(op)
        seen, pending = {tensor.name for tensor in op.inputs[count:]}, list(op.inputs[:count])
        while pending:
            tensor = pending.pop()
            move = self._program.partitioner.moves.get(tensor.op.name)
            if tensor.name not in seen:
                is_merged = move and move[0].way is not Way.SPLIT
                if is_merged or tensor is self._program.trace.first_row:
                    return True
                seen.add(tensor.name)
                pending += [move[1]] if move else tensor.op.inputs
        return False

    def _exported(self, term: Gradient, name: str, sliced: bool, group: Group) -> Gradient:
        """Hand a term out of its group. What the slices give for a whole value is their sum."""
        program, merges = self._program, group.site is Site.SLICES and not sliced
        narrow = group.site is not Site.HOST

        def exported(tensor: tf.Tensor, way: Way, like: str = "") -> tf.Tensor:
            if merges and way is Way.SUM and program.has_users_gradients:
                # A slice that borrowed its row has seeds of zero, which these may turn to anything.
                tensor = tf.where(program.trace.share > 0, tensor, tf.zeros((), tensor.dtype))
            pinned = program.pin(tensor, group, like)
            moved = program.partitioner.move(Move(way), pinned) if merges else pinned
            if parameter := program.parameters.get(like):
                # The host's own term, such as a regulariser's, was not made in 16 bits.
                made_in = parameter.wire if narrow else parameter.dtype
                wire = parameter.dtype if name in self._wide.names else made_in
                parameter = parameter._replace(
                    fixed=False, wire=wire, overflows=made_in == "float16"
                )
                program.parameters.update({pinned.name: parameter, moved.name: parameter})
            rounded = cast(moved, self._graph.get_tensor_by_name(name).dtype) if like else moved
            return moved if rounded is moved else program.pin(rounded, Group(Site.HOST))

        is_moved = name.partition(":")[0] in program.partitioner.moves
        if not isinstance(term, tf.IndexedSlices) or is_moved or sliced:
            return exported(tf.convert_to_tensor(term), Way.SUM, name)
        values = exported(cast(term.values, self._graph.get_tensor_by_name(name).dtype), Way.GATHER)
        if group.site is Site.HOST:  # The ids are known from the start, and an update can use that.
            indices = program.pin(term.indices, Group(Site.HOST, owner=group.owner))
        else:
            indices = exported(term.indices, Way.GATHER)
        shape = tf.get_static_value(term.dense_shape)
        shape = term.dense_shape if shape is None else tf.constant(shape)
        return tf.IndexedSlices(values, indices, program.pin(shape, Group(Site.HOST)))
