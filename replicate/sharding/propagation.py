"""Read from a trace's ops how each value lies over the slices, and where each op can run.

Where no rule is sure, an op runs once, on the whole batch. So a gap in the rules costs speed, and
never changes a result.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.ir import symbolic
from replicate.ir.graph import Site
from replicate.ir.placements import (
    DUPLICATE,
    LOCAL,
    LOCAL_SIZES,
    REPLICATE,
    Partial,
    Shard,
    ShardingSpec,
)
from replicate.ir.symbolic import Length
from replicate.sharding import containers, partials
from replicate.sharding.axis_labels import Labelled
from replicate.sharding.op_rules import axes_of
from replicate.sharding.strategies import AS_IT_IS, WHOLE, Hints, OpStrategy, on_slices
from replicate.tracing import draws, ops, shape_folding
from replicate.tracing.spans import Role
from replicate.tracing.static_shapes import shape_of


class Propagator:
    def __init__(
        self,
        given: Mapping[str, ShardingSpec],
        hints: Hints,
        once: Collection[str] = (),
        depth: int = 0,
    ) -> None:
        """The ops named in `once` are kept off the slices."""
        self.specs, self.hints, self.depth = dict(given), hints, depth
        self.strategies: dict[str, OpStrategy] = {}
        self.heavy: set[str] = set()  # repeatable ops that lead back to a product
        self.linear = False  # whether terms are followed through every linear op
        self._once = once
        self._data, self._uneven = set(hints.data), set(hints.uneven)
        self._counts: set[str] = set()  # numbers of elements that only the slices can work out
        self._slice_statistics = False

    def inside(
        self,
        op: tf.Operation,
        graph: tf.Graph,
        given: Mapping[str, ShardingSpec],
        linear: bool = False,
    ) -> "Propagator":
        """Read a graph that the op holds."""
        hints = Hints(
            differentiated=self.hints.differentiated,
            is_per_example=lambda _: self.hints.is_per_example(op),
        )
        inner = Propagator(given, hints, depth=self.depth + 1)
        inner.linear = linear
        inner.read(graph.get_operations())
        return inner

    def read(self, operations: Iterable[tf.Operation]) -> None:
        for op in operations:
            specs = [self.specs[tensor.name] for tensor in op.inputs]
            self.strategies[op.name] = strategy = self._judge(op, specs)
            if op.name in self.hints.first_axes:
                strategy.outputs[0] = self._with_first_axis(op, strategy.outputs[0])
            self.specs.update(zip((t.name for t in op.outputs), strategy.outputs, strict=True))
            if strategy.site in (None, Site.HOST):
                for derived in self._data, self._uneven:
                    measures = op.type in ("Shape", "Size") and derived is self._data
                    if any(tensor.name in derived for tensor in op.inputs) and not measures:
                        derived.update(tensor.name for tensor in op.outputs)
            if strategy.site is None:
                if ops.is_heavy(op) or any(t.op.name in self.heavy for t in op.inputs):
                    self.heavy.add(op.name)

    def can_compute(self, length: Length) -> bool:
        """Tell whether the length can be worked out here. Code inside a container cannot."""
        return not self.depth and self.hints.can_compute(length)

    def _judge(self, op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy:
        if not specs and not tf_graphs.is_stateful(op):
            return OpStrategy(None, [], [self._source(tensor) for tensor in op.outputs])
        role = self.hints.roles.get(op.name)
        if role is Role.STATISTICS and self._slice_statistics:
            if strategy := self._on_own_rows(op, specs):
                return strategy
        if role is Role.POOLED and specs[0].placement is LOCAL:
            term = ShardingSpec(Partial(), specs[0].shape)
            return OpStrategy(Site.SLICES, [AS_IT_IS], [term])
        strategy = self._of_sizes(op, specs)
        # A gradient may be taken by a result, so its readers must take the whole of it.
        if not any(t.name in self.hints.results and t.dtype.is_floating for t in op.inputs):
            strategy = strategy or partials.follow(op, specs, self._counts, self.linear)
        strategy = strategy or self._of_data(op, specs, role)
        if role is Role.ON_SLICES:
            self._slice_statistics = strategy.site is Site.SLICES
        if op.type == "Cast" and specs[0].placement in (LOCAL_SIZES, DUPLICATE):
            known = specs[0].entries
            if known is not None and not all(map(self.can_compute, known.flat)):
                self._counts.add(op.outputs[0].name)
        return strategy

    def _source(self, tensor: tf.Tensor) -> ShardingSpec:
        if tensor.name in self.specs:
            return self.specs[tensor.name]
        is_number = tensor.op.type == "Const" and shape_folding.is_small(tensor)
        entries = (
            shape_folding.as_entries(tf.get_static_value(tensor).tolist()) if is_number else None
        )
        return ShardingSpec(REPLICATE, shape_of(tensor), entries=entries)

    def _with_first_axis(self, op: tf.Operation, spec: ShardingSpec) -> ShardingSpec:
        like = self.hints.first_axes[op.name]
        length = like if isinstance(like, Length) else (self.specs[like.name].shape or (1,))[0]
        if not spec.shape or spec.has_rows or not symbolic.follows_batch(length):
            return spec
        return dataclasses.replace(spec, shape=(length, *spec.shape[1:]))

    def _on_own_rows(self, op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy | None:
        wants = [on_slices(tensor, spec)[0] for tensor, spec in zip(op.inputs, specs, strict=True)]
        outputs = [ShardingSpec(LOCAL, shape_of(tensor)) for tensor in op.outputs]
        return OpStrategy(Site.SLICES, wants, outputs) if set(wants) != {WHOLE} else None

    def _of_sizes(self, op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy | None:
        if op.type in ("Rank", "Shape", "ShapeN", "Size"):
            return self._measure(op, specs)
        sliced = any(spec.placement in (LOCAL_SIZES, DUPLICATE) for spec in specs)
        if found := shape_folding.fold(op, specs):
            outputs = [_of_entries(entries, sliced) for entries in found]
            return OpStrategy(Site.SLICES if sliced else None, [AS_IT_IS] * len(specs), outputs)
        if not any(spec.placement is LOCAL_SIZES for spec in specs):
            return None
        if op.type in ("Equal", "NotEqual") and _count_alike(*specs):
            outcome = ShardingSpec(DUPLICATE, shape_of(op.outputs[0]))
            return OpStrategy(Site.SLICES, [AS_IT_IS] * 2, [outcome])
        if all(spec.placement is not LOCAL and not spec.has_rows for spec in specs):
            if found := shape_folding.fold(op, [spec.replicated() for spec in specs]):
                return OpStrategy(
                    None, [WHOLE] * len(specs), [_of_entries(e, False) for e in found]
                )
        return None

    def _measure(self, op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy | None:
        if any(spec.shape is None for spec in specs) or op.inputs[0].dtype == tf.variant:
            return None
        wants, seen = zip(*map(on_slices, op.inputs, specs), strict=True)
        if self._unpacks(op, specs):
            wants, seen = (WHOLE,) * len(specs), tuple(specs)
        sliced, outputs = set(wants) != {WHOLE}, []
        for spec in seen:
            shape = list(spec.shape or ())
            if isinstance(spec.placement, Shard):
                shape[spec.placement.axis] = symbolic.on_slice(shape[spec.placement.axis])
            entries = {"Rank": len(shape), "Size": symbolic.product(shape)}.get(op.type, shape)
            outputs.append(_of_entries(shape_folding.as_entries(entries), sliced))
        return OpStrategy(Site.SLICES if sliced else None, list(wants), outputs)

    def _of_data(
        self, op: tf.Operation, specs: list[ShardingSpec], role: Role | None
    ) -> OpStrategy:
        if ops.only_asserts(op):
            return self._assertion(op, specs)
        axes = axes_of(op, specs)
        labelled = Labelled(op, specs, axes) if axes else None
        on_host = self._belongs_on_host(op, role)
        indexes = self._unpacks(op, specs) and not any(map(ops.is_differentiable, op.outputs))
        may_cut = not (on_host or indexes or op.name in self._once)
        if op.type in ops.CONTAINERS or op.type == "IdentityN":
            strategy, shapes = containers.read(self, op, specs)
            if strategy and may_cut and (strategy.site or not self._follows_a_device(op)):
                return strategy
            return self._whole(op, specs, shapes, on_host, doubtful=strategy is None)
        if op.type in ops.PYTHON and may_cut and self.hints.is_per_example(op):
            if strategy := containers.in_python(op, specs):
                return strategy
        if labelled and may_cut and (strategy := labelled.cut(self.can_compute)):
            return strategy
        if op.type in ("EmptyTensorList", "TensorListReserve") and may_cut:
            return containers.new_list(op, specs)
        return self._whole(op, specs, self._whole_shapes(op, specs, labelled), on_host)

    def _whole_shapes(
        self, op: tf.Operation, specs: list[ShardingSpec], labelled: Labelled | None
    ) -> list[tuple[Length, ...] | None]:
        if labelled and all(any(map(symbolic.follows_batch, s or ())) for s in labelled.shapes):
            return labelled.shapes
        inferred = shape_folding.inferred_shapes(op, [spec.replicated() for spec in specs])
        follows = any(symbolic.follows_batch(n) for shape in inferred for n in shape or ())
        return labelled.shapes if labelled and not follows else inferred

    def _belongs_on_host(self, op: tf.Operation, role: Role | None) -> bool:
        if self.depth:
            return ops.writes(op)
        if op.type in ops.CONTAINERS:
            has_text = any(t.dtype == tf.string and t.op.type != "Const" for t in op.inputs)
            return role is Role.LOOKUP or ((has_text or ops.writes(op)) and not ops.is_heavy(op))
        dtypes = {tensor.dtype for tensor in (*op.inputs, *op.outputs)}
        return role is Role.LOOKUP or bool(dtypes & {tf.string, tf.resource}) or ops.writes(op)

    def _unpacks(self, op: tf.Operation, specs: list[ShardingSpec]) -> bool:
        """Tell whether it is light work on a ragged or sparse input, which counts as a look-up."""
        uneven = any(tensor.name in self._uneven for tensor in op.inputs)
        return uneven and all(f.placement is REPLICATE for f in specs) and not ops.is_heavy(op)

    def _assertion(self, op: tf.Operation, specs: list[ShardingSpec]) -> OpStrategy:
        """Shard an assertion.

        What holds of every row holds of every slice, and its other inputs are only a message.
        """
        wants = [WHOLE if spec.placement is REPLICATE else AS_IT_IS for spec in specs]
        if isinstance(specs[0].placement, Partial) and specs[0].placement.reduction != "All":
            wants[0] = WHOLE
        sliced = AS_IT_IS in wants
        outputs = [ShardingSpec(DUPLICATE if sliced else REPLICATE, ()) for _ in op.outputs]
        return OpStrategy(
            Site.SLICES if sliced else None if self.depth else Site.HOST, wants, outputs
        )

    def _whole(
        self,
        op: tf.Operation,
        specs: list[ShardingSpec],
        shapes: list[tuple[Length, ...] | None],
        on_host: bool,
        doubtful: bool = False,
    ) -> OpStrategy:
        """An op that is not cut runs once, unless it is so plain that anyone may repeat it."""
        strategy = OpStrategy(
            None, [WHOLE] * len(specs), [ShardingSpec(REPLICATE, s) for s in shapes]
        )
        from_data = any(tensor.name in self._data for tensor in op.inputs)
        drawn = {inner.type for inner in ops.within([op]) if ops.is_draw(inner)}
        if on_host or self._unpacks(op, specs):
            strategy.site = Site.HOST
        elif doubtful or any(spec.has_rows for spec in specs) or (from_data and ops.is_heavy(op)):
            strategy.site, strategy.why = Site.DEVICE, op.type
        elif any(spec.placement is LOCAL for spec in specs) and not drawn:
            return self._on_own_rows(op, specs) or strategy
        # A GPU draws other categories from a seed than the CPU does.
        elif op.name in self._once or self._follows_a_device(op) or draws.CATEGORICAL in drawn:
            strategy.site = Site.DEVICE
        elif drawn or op.type in ops.PYTHON or ops.has_effect(op) or self._reads_table(op):
            strategy.site = Site.DEVICE if ops.is_heavy(op) else Site.HOST
            if self.depth and drawn <= draws.ALIKE_ON_ANY_DEVICE:
                strategy.site = None
        return strategy

    def _follows_a_device(self, op: tf.Operation) -> bool:
        """Tell whether it reads what one GPU made. If it were repeated, all that would travel."""
        sources = (self.strategies.get(tensor.op.name) for tensor in op.inputs)
        return any(source and source.site is Site.DEVICE for source in sources)

    def _reads_table(self, op: tf.Operation) -> bool:
        """Tell whether the op looks rows up in a table.

        If it were repeated, it would list a row of the sparse gradient again, and so change Adam's
        step.
        """
        if op.type not in ("GatherNd", "GatherV2") or not op.outputs[0].dtype.is_floating:
            return False
        table = op.inputs[0].op
        while table.type in ("Cast", "Identity"):
            table = table.inputs[0].op
        return table.type in ("Placeholder", "ReadVariableOp")

    def stays_on_slices(self, graph: tf.Graph) -> bool:
        """Tell whether all that was read runs on a slice as it is, with no move."""
        for op in graph.get_operations():
            strategy = self.strategies[op.name]
            specs = [self.specs[tensor.name] for tensor in op.inputs]
            if strategy.site in (Site.HOST, Site.DEVICE) or (
                op.type == "EagerPyFunc" and not self.linear
            ):
                return False
            pairs = zip(strategy.wants, specs, strict=True)
            if not all(want.is_met_by(spec) for want, spec in pairs):
                return False
            if ops.advances_a_stream(op.type):  # Each slice would draw from a stream of its own.
                return False
        return True


def _of_entries(entries: np.ndarray, sliced: bool) -> ShardingSpec:
    local = any(map(symbolic.is_local, entries.flat))
    placement = LOCAL_SIZES if local else DUPLICATE if sliced else REPLICATE
    return ShardingSpec(placement, entries.shape, entries=entries)


def _count_alike(a: ShardingSpec, b: ShardingSpec) -> bool:
    """Tell whether comparing a slice's sizes tells what comparing the batch's would."""
    if a.entries is None or b.entries is None or a.entries.shape != b.entries.shape:
        return False
    powers = [
        [symbolic.names_in(n).count(symbolic.SLICE) for n in f.flat] for f in (a.entries, b.entries)
    ]
    return powers[0] == powers[1]
