"""Shard the ops that hold other code: loops, conditionals, functions, gradients and Python.

Nothing can move between devices inside one. So either all of it works on a slice as it is, or
all of it runs once.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.ir import symbolic
from replicate.ir.graph import Site
from replicate.ir.placements import (
    DUPLICATE,
    LOCAL,
    LOCAL_SIZES,
    REPLICATE,
    Partial,
    Placement,
    Shard,
    ShardingSpec,
)
from replicate.ir.symbolic import Shape
from replicate.sharding.strategies import WHOLE, Form, Hints, OpStrategy, Want, on_slices
from replicate.tracing import custom_gradients, ops, replay
from replicate.tracing.static_shapes import is_open, new_length, shape_of


class Propagation(Protocol):
    """What a container needs from the propagation that has come to it."""

    hints: Hints
    specs: dict[str, ShardingSpec]
    strategies: dict[str, OpStrategy]

    def inside(
        self,
        op: tf.Operation,
        graph: tf.Graph,
        given: Mapping[str, ShardingSpec],
        linear: bool = False,
    ) -> "Propagation": ...

    def stays_on_slices(self, graph: tf.Graph) -> bool: ...


_ALIKE: tuple[Placement, ...] = (REPLICATE, DUPLICATE, LOCAL)  # each may turn into a later one


def read(
    propagator: Propagation, op: tf.Operation, specs: list[ShardingSpec]
) -> tuple[OpStrategy | None, list[Shape | None]]:
    """Return the op's strategy, or None if it must run once, and its outputs' shapes either way."""
    if tf_graphs.is_old_style(op):
        return None, list(map(shape_of, op.outputs))
    wants, given = (list(each) for each in zip(*map(on_slices, op.inputs, specs), strict=True))
    inners: list[tuple[Propagation, tf.Graph]] = []

    def through(graph: tf.Graph, arguments: list[ShardingSpec]) -> list[ShardingSpec]:
        names = (tensor.name for tensor in graph.inputs)
        known = dict(zip(names, arguments, strict=False))
        inners.append((propagator.inside(op, graph, known), graph))
        return [inners[-1][0].specs[tensor.name] for tensor in graph.outputs]

    if op.type == "IdentityN":
        outputs, fits = given, _gradient_keeps_rows(propagator, op, given)
    elif op.type in ops.LOOPS:
        condition, body = tf_graphs.called_graphs(op)
        outputs, fits, settled = given, True, False
        while not settled:
            inners.clear()
            joined, agree = _joined(op, outputs, through(body, outputs))
            settled = all(map(_same, joined, outputs))
            outputs, fits = joined, fits and agree
        fits &= through(condition, outputs)[0].placement in _ALIKE[:2]
    else:
        chooses = op.type in ops.BRANCHES
        first, *others = (through(graph, given[chooses:]) for graph in tf_graphs.called_graphs(op))
        outputs, fits = first, not chooses or given[0].placement in _ALIKE[:2]
        for other in others:
            outputs, agree = _joined(op, outputs, other)
            fits &= agree
    shapes = [shape_of(t, spec.shape) for t, spec in zip(op.outputs, outputs, strict=False)]
    fits &= all(inner.stays_on_slices(graph) for inner, graph in inners)
    fits &= len(shapes) == len(op.outputs) and all(map(_can_leave, op.outputs, outputs))
    draws = {key: own for inner, graph in inners for key, own in _divided_draws(inner, graph)}
    # To divide them it is rebuilt, and one function's ops may serve several calls.
    differentiated = propagator.hints.differentiated
    if draws and (op.type in ops.CALLS or not replay.can_rebuild(op, differentiated)):
        fits = False
    if set(wants) == {WHOLE} and not ops.has_effect(op) and fits:
        return OpStrategy(None, wants, [ShardingSpec(REPLICATE, shape) for shape in shapes]), shapes
    if not fits:
        return None, shapes
    leaving = list(map(_leaving, op.outputs, outputs, shapes))
    return OpStrategy(Site.SLICES, wants, leaving, draws=draws), shapes


def _divided_draws(
    inner: Propagation, graph: tf.Graph
) -> Iterator[tuple[tf.Operation, OpStrategy]]:
    for op in graph.get_operations():
        strategy = inner.strategies[op.name]
        yield from strategy.draws.items()
        if ops.is_draw(op) and isinstance(strategy.outputs[0].placement, Shard):
            yield op, strategy


def _can_leave(tensor: tf.Tensor, spec: ShardingSpec) -> bool:
    if isinstance(spec.placement, Shard):
        return is_open(tensor, spec.placement.axis)
    return not isinstance(spec.placement, Partial)


def _leaving(tensor: tf.Tensor, spec: ShardingSpec, shape: Shape | None) -> ShardingSpec:
    """Return the spec of a container's output.

    Every slice has computed a whole value. If it has a gradient, each must get its share.
    """
    placement: Placement = spec.placement
    if placement in _ALIKE[:2]:
        placement = LOCAL if ops.is_differentiable(tensor) else DUPLICATE
    return dataclasses.replace(spec, placement=placement, shape=shape)


def _joined(
    op: tf.Operation, some: list[ShardingSpec], others: list[ShardingSpec]
) -> tuple[list[ShardingSpec], bool]:
    """Return what holds of both lists of specs, and whether their placements agree."""
    joined, agree = [], True
    for tensor, a, b in zip(op.outputs, some, others, strict=False):
        if a.blank or b.blank:
            joined.append(b if a.blank else a)
            continue
        are_equal = np.array_equal(np.asarray(a.entries), np.asarray(b.entries))
        entries = a.entries if are_equal else None
        spec = dataclasses.replace(a, shape=_common_shape(tensor, a, b), entries=entries)
        if a.placement in _ALIKE and b.placement in _ALIKE:
            spec = spec.placed(max(a.placement, b.placement, key=_ALIKE.index))
        elif (
            a.placement != b.placement
            or (a.placement is LOCAL_SIZES and entries is None)
            or (isinstance(a.placement, Shard) and spec.shape is None)
        ):
            spec, agree = ShardingSpec(REPLICATE, spec.shape), False
        joined.append(spec)
    return joined, agree


def _common_shape(tensor: tf.Tensor, a: ShardingSpec, b: ShardingSpec) -> Shape | None:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return None
    shape = []
    for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
        other = new_length(tensor, axis)
        by_row = symbolic.follows_batch(m) and symbolic.follows_batch(n)
        shape.append(m if m == n else symbolic.times(symbolic.ROWS, other) if by_row else other)
    return tuple(shape)


def _same(a: ShardingSpec, b: ShardingSpec) -> bool:
    key = [(f.placement, f.shape, f.blank, f.entries is None) for f in (a, b)]
    return key[0] == key[1]


def new_list(op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy:
    """Shard a new tensor list.

    It has rows if its items' shape does, or else its first item will tell.
    """
    entries = specs[0].entries
    item = list(entries) if entries is not None and entries.ndim else []
    local = [axis for axis, length in enumerate(item) if symbolic.is_local(length)]
    if not local:
        return OpStrategy(None, [WHOLE] * len(specs), [ShardingSpec(REPLICATE, None, blank=True)])
    known = [None, *(None if length == -1 else symbolic.on_one_device(length) for length in item)]
    spec = ShardingSpec(Shard(local[0] + 1), shape_of(op.outputs[0], known))
    return OpStrategy(Site.SLICES, [Want(Form.SIZES, local[0]), WHOLE], [spec])


def _gradient_keeps_rows(
    propagator: Propagation, op: tf.Operation, given: list[ShardingSpec]
) -> bool:
    """Read a custom gradient as well: each row must get its own, and each weight a term."""
    if not propagator.hints.differentiated or not tf_gradients.has_custom_gradient(op):
        return True
    # TensorFlow's own are true gradients, so they keep rows apart if their function did.
    if not tf_gradients.has_users_gradient(op) and (
        tf_gradients.is_recomputation(op) or not _runs_once_inside(propagator, op)
    ):
        return True
    if (traced := custom_gradients.traced(op)) is None:
        return False
    graph, seeds, gradients = traced
    known = {
        seed.name: spec
        if isinstance(spec.placement, Shard)
        else ShardingSpec(Partial(), spec.shape)
        for seed, spec in zip(seeds, given, strict=True)
    }
    for outer, inner in graph.captures:
        if tf.is_symbolic_tensor(outer) and outer.graph is op.graph:
            known[inner.name] = on_slices(outer, propagator.specs[outer.name])[1]
    backward = propagator.inside(op, graph, known, linear=True)
    for gradient, spec in zip(gradients, given, strict=False):
        if gradient is not None and not custom_gradients.is_zero(gradient):
            found = backward.specs[gradient.name]
            expected = spec.placement if isinstance(spec.placement, Shard) else Partial()
            if found.placement != expected:
                return False
    return backward.stays_on_slices(graph) and not any(_divided_draws(backward, graph))


def _runs_once_inside(propagator: Propagation, op: tf.Operation) -> bool:
    """Tell whether any op between a custom gradient's arguments and its results runs once."""
    count = tf_gradients.custom_gradient_results(op)
    seen, pending = {tensor.name for tensor in op.inputs[count:]}, list(op.inputs[:count])
    while pending:
        tensor = pending.pop()
        if tensor.name not in seen:
            strategy = propagator.strategies.get(tensor.op.name)
            if strategy and strategy.site is Site.DEVICE:
                return True
            seen.add(tensor.name)
            pending += tensor.op.inputs
    return False


def in_python(op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy | None:
    """Shard a Python callback that is said to keep examples apart.

    What it returns has rows if it is declared with an open axis.
    """
    wants, given = zip(*map(on_slices, op.inputs, specs), strict=True) if specs else ((), ())
    rows = [spec for spec in given if isinstance(spec.placement, Shard)]
    if not rows or any(spec.placement != Shard() for spec in rows):
        return None
    outputs = []
    for tensor in op.outputs:
        declared = _declared_shape(tensor)
        if declared.rank is None or (None in list(declared)[1:] and declared[0] is not None):
            return None
        if declared.rank and declared[0] is None:
            length = symbolic.times(symbolic.ROWS, new_length(tensor, 0))
            outputs.append(ShardingSpec(Shard(), shape_of(tensor, [length, *declared[1:]])))
        else:
            outputs.append(ShardingSpec(LOCAL, shape_of(tensor)))
    return OpStrategy(Site.SLICES, list(wants), outputs)


def _declared_shape(tensor: tf.Tensor) -> tf.TensorShape:
    readers = [op for op in tensor.consumers() if op.type in ("EnsureShape", "Identity", "Reshape")]
    if tensor.shape.rank is None and readers:
        return _declared_shape(readers[0].outputs[0])
    return tensor.shape
