"""Hold a partitioned trace, and cut from it the steps that give any of its tensors."""

import bisect
import collections
import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Sequence, Set

import keras
import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.ir import symbolic
from replicate.ir.graph import Group, Move, Node, Site, Step, Subgraph, Value, Way
from replicate.ir.parameters import ParameterInfo
from replicate.lowering import chunk_regions
from replicate.lowering.chunk_loop import ChunkLoop
from replicate.lowering.chunk_regions import ChunkLimits
from replicate.lowering.chunks import ChunkedRegion
from replicate.lowering.partitioner import Partitioner
from replicate.lowering.weight_uses import Uses, WeightTraffic
from replicate.lowering.work import Work
from replicate.plan import cost, rematerialization
from replicate.plan.subgraphs import Place, assign_groups, first_sections, make_steps
from replicate.sharding.strategies import Sharding
from replicate.tracing import ops
from replicate.tracing.draws import Numbers
from replicate.tracing.spans import Role, Span
from replicate.tracing.tensors import small_form
from replicate.tracing.trace import Trace

_USUAL_ROWS = 32  # of a slice. A plan serves every size of batch, and every process alike.


class Program:
    """A program is a trace in which every change of placement has become an explicit move."""

    def __init__(
        self,
        trace: Trace,
        sharding: Sharding,
        stage_ends: Sequence[int],
        traffic: WeightTraffic,
        numbers: Numbers,
        chunk_limits: ChunkLimits,
    ) -> None:
        """`stage_ends` are positions in the trace. The trace's graph is edited in place."""
        self.trace, self.stage_ends, given = trace, stage_ends, sharding.results
        self.numbers, self.partitioner = numbers, Partitioner(trace, sharding, numbers)
        self.specs, self.strategies = sharding.specs, self.partitioner.strategies
        origins, earlier = _lineage(trace, given)
        regions = chunk_regions.find(trace, sharding, [*given, *origins.values()], chunk_limits)
        self.chunk_limits, self.chunk_loops = chunk_limits, dict[str, ChunkLoop]()  # by their ops
        with trace.graph.as_default(), tf.device(None):
            self.partitioner.partition()
            for region in regions:
                chunked = ChunkedRegion(region, trace, sharding, numbers)
                op, loop = chunked.replace(self.partitioner, chunk_limits.chunk)
                self.chunk_loops[op.name] = loop
            results = {tensor.name: self.partitioner.result(tensor) for tensor in given}
            self.results = [results[tensor.name] for tensor in given]
            read = {t.name: self.partitioner.as_it_is_read(t).name for t in origins.values()}
        self._sources = {
            result.name: (read[origins[tensor.name].name], {read[n] for n in earlier[tensor.name]})
            for tensor, result in zip(given, self.results, strict=True)
        }
        self.partitioner.free_sizes()
        operations = [new for op in trace.operations for new in self.partitioner.current(op)]
        self._effects = list(filter(ops.has_effect, operations))
        self._turns = _turns(operations)
        self._values: dict[str, Value] = {}
        self._groups: dict[str, Group | None] = {}
        self._sliced = {tensor.op.name for tensor in (trace.rows, trace.share, trace.first_row)}
        # This describes the weights, and the terms of their gradients.
        self.parameters: dict[str, ParameterInfo] = {}
        self.split_backward: set[Group] = set()  # Their weights' gradients have a group apart.
        self._section_starts: list[int] = []
        self._forward: list[str] = []  # the live ops that run on the devices
        self._assign_groups(traffic)

    def _assign_groups(self, traffic: WeightTraffic) -> None:
        nodes = self._nodes(self.results, (), True)
        shapes = ((name, spec.shape) for name, spec in self.trace.stand_ins.specs.items())
        by_row = {name for name, shape in shapes if shape and shape[0] == symbolic.ROWS}
        sites = {name: site for name, (site, _) in self.partitioner.places.items()}
        self._forward = [n.name for n in nodes if sites.get(n.name, Site.HOST) is not Site.HOST]
        splits = (n for n in nodes if n.move == Move(Way.SPLIT) and n.inputs[0].name in by_row)
        # The arguments that are split as they come, and their slices.
        self.split_arguments = {n.inputs[0].name: n.outputs[0].name for n in splits}
        uses, away = Uses(self.trace, nodes, sites), dict(traffic.away)
        self._section_starts = uses.section_starts(traffic, self._estimate_seconds)
        self.parameters = uses.parameters(traffic.fixed)
        places = {node: self._place(node.name) for node in nodes if node.name in sites}
        on_owners = uses.penalties() | uses.lookups()
        self._traffic, self._read_on_owners = traffic, set(on_owners.values())
        for node in nodes:
            if on_owners.get(node.name, "") in away:
                places[node] = Site.HOST, 0, 0, away[on_owners[node.name]]
        # The end of a batch norm, after its exchange, goes with the product that follows it.
        pooled = places if self.trace.recorder.has_pooled else ()
        operation = self.trace.graph.get_operation_by_name
        assign_groups(nodes, places, {n for n in pooled if not ops.is_heavy(operation(n.name))})
        self._groups = {node.name: node.group for node in places}
        firsts = first_sections(nodes)
        self.sections = {name: firsts.get(name, 0) for name in uses.first_reads()}
        self._values.clear()

    def suits(self, traffic: WeightTraffic, chunk_limits: ChunkLimits) -> bool:
        """Tell whether it would be cut in the same way for that traffic, and those limits."""

        def what_matters(own: WeightTraffic) -> WeightTraffic:
            away = tuple(pair for pair in own.away if pair[0] in self._read_on_owners)
            fewest = max(own.fewest, len(self._section_starts) + 1)
            return own._replace(away=away, fewest=fewest, rows=None)

        is_chunked_alike = chunk_limits == self.chunk_limits
        return is_chunked_alike and what_matters(traffic) == what_matters(self._traffic)

    def _place(self, name: str) -> Place:
        site, position = self.partitioner.places[name]
        position = -1 if site is Site.HOST else position
        stage = bisect.bisect_right(self.stage_ends, position)
        return site, stage, bisect.bisect_right(self._section_starts, position), ""

    @functools.cached_property
    def _seconds(self) -> dict[str, float]:
        return self._estimate_seconds()

    def _estimate_seconds(self, rows: int = _USUAL_ROWS) -> dict[str, float]:
        """Estimate a rough time for each op on the devices."""
        work, found = Work(self.partitioner.shapes, rows, rows), {}
        for op in map(self.trace.graph.get_operation_by_name, self._forward):
            own = self.chunk_loops[op.name].stands_for if op.name in self.chunk_loops else [op]
            products = sum(map(work.multiply_adds, own))
            made = sum(work.bytes(tensor) for each in own for tensor in each.outputs)
            found[op.name] = cost.seconds(products, made) + cost.LAUNCH * bool(products)
        return found

    @functools.cached_property
    def _group_seconds(self) -> dict[Group | None, float]:
        totals: dict[Group | None, float] = collections.defaultdict(float)
        for name, seconds in self._seconds.items():
            totals[self._groups.get(name)] += seconds
        return totals

    def seconds(self, subgraph: Subgraph) -> float:
        """Estimate the subgraph's time. Going back takes twice as long as going forward."""
        group, passes = subgraph.group, 3 if subgraph.includes_backward else 1
        while group.backward_of:
            group, passes = group.backward_of, 2 * passes
        passes -= group in self.split_backward and passes > 1
        return passes * self._group_seconds[group] + cost.LAUNCH / 100

    def is_pooled(self, value: Value) -> bool:
        """Tell whether it is the sum of the slices' batch norm statistics."""
        _, term = self.partitioner.moves.get(value.name.partition(":")[0], (None, None))
        origin = None if term is None else self.partitioner.origin(term.name)
        return self.trace.roles.get(origin or "") is Role.POOLED

    def sources_of(self, result: tf.Tensor) -> tuple[str, set[str]]:
        """Return the result's name as a source, and those of the results that it comes from."""
        return self._sources[result.name]

    def in_order(self, results: Sequence[tf.Tensor]) -> list[int]:
        """Return the results' positions, each after those of the results that it comes from."""
        return sorted(range(len(results)), key=lambda i: len(self.sources_of(results[i])[1]))

    @functools.cached_property
    def has_users_gradients(self) -> bool:
        return any(map(ops.has_users_gradient, ops.within(self.trace.operations)))

    @property
    def has_sections(self) -> bool:
        return bool(self._section_starts)

    def _group(self, name: str) -> Group | None:
        """Return the op's group.

        An op that no result needs may yet be read by a custom gradient.
        """
        if name not in self._groups and name in self.partitioner.places:
            place = self._place(name)
            alone = place[0] is not Site.SLICES or name in self.partitioner.pinned
            self._groups[name] = Group(*place) if alone else None
        return self._groups.get(name)

    def value(self, tensor: tf.Tensor) -> Value:
        if tensor.name not in self._values:
            name = tensor.op.name
            group, move = self._group(name), self.partitioner.moves.get(name)
            sliced = move[0].way.scatters if move else bool(group and group.site is Site.SLICES)
            travels = tensor.dtype not in (tf.resource, tf.string) or sliced
            sliced, parameter = sliced or name in self._sliced, self.parameters.get(tensor.name)
            self._values[tensor.name] = Value(
                tensor.name, sliced, travels, parameter, small_form(tensor)
            )
        return self._values[tensor.name]

    def _turn(self, op: tf.Operation) -> Value:
        return self._values.setdefault(op.name, Value.control(op.name))

    def _nodes(
        self, wanted: Iterable[tf.Tensor], known: Collection[str], effects: bool
    ) -> list[Node]:
        """Return the ops that lead from what is `known` to what is `wanted`, in order."""
        moves, turns = self.partitioner.moves, self._turns if effects else {}
        nodes: dict[str, Node] = {}
        roots = [t.op for t in wanted if t.name not in known] + (self._effects if effects else [])
        stack = [(op, False) for op in reversed(roots)]
        while stack:
            op, ready = stack.pop()
            move = moves.get(op.name)
            if op.name in nodes or (op.type == "Placeholder" and not move):
                continue
            inputs = [move[1]] if move else list(op.inputs)
            earlier = turns.get(op.name, [])
            if not ready:
                sources = [tensor.op for tensor in inputs if tensor.name not in known] + earlier
                stack += [(op, True), *((source, False) for source in reversed(sources))]
                continue
            nodes[op.name] = Node(
                op.name,
                [*map(self.value, inputs), *map(self._turn, earlier)],
                [*map(self.value, op.outputs), *([self._turn(op)] if op.name in turns else [])],
                self._group(op.name),
                move[0] if move else None,
                ops.is_repeatable(op),
            )
        return list(nodes.values())

    def steps(
        self,
        wanted: Sequence[tf.Tensor],
        known: Collection[str] = (),
        *,
        effects: bool = False,
        recompute: bool = False,
        repeated: Collection[str] = (),
        fuse: bool = False,
    ) -> list[Step]:
        nodes = self._nodes(wanted, known, effects)
        names = {op.name for op in self._effects} if effects else set()
        roots = {node for node in nodes if node.name in names}
        values = [self.value(tensor) for tensor in wanted]
        steps = make_steps(nodes, values, roots, recompute=recompute, repeated=repeated, fuse=fuse)
        for step in steps:
            if isinstance(step, Subgraph):
                step.layers = self._name_of(step.group)
        return steps

    def _name_of(self, group: Group) -> str:
        if group.backward_of:
            return f"{self._name_of(group.backward_of)} backward".strip()
        names = self._layers_by_group.get(group, [])
        return " to ".join(dict.fromkeys(names[:1] + names[-1:]))

    @functools.cached_property
    def _layers_by_group(self) -> dict[Group | None, list[str]]:
        spans = collections.defaultdict(list)
        for name, group in self._groups.items():
            if (span := self.span_of(name)) and isinstance(span.layer, keras.Layer) and span.parent:
                spans[group].append(span)
        start = operator.attrgetter("start")
        return {group: [s.path for s in sorted(own, key=start)] for group, own in spans.items()}

    def worth_repeating(self, steps: Sequence[Step], compiled: Collection[Group]) -> set[str]:
        """Return the ops of those groups that their backward subgraphs should compute again."""
        graph, work = self.trace.graph, Work(self.partitioner.shapes, _USUAL_ROWS, _USUAL_ROWS)

        def is_cheap(node: Node, subgraph: Subgraph) -> bool:
            op = graph.get_operation_by_name(node.name)
            is_own = op.type in ops.ELEMENTWISE and node.group is subgraph.group
            return subgraph.group in compiled and (is_own or not node.group)

        def size(value: Value) -> int:
            return work.bytes(graph.get_tensor_by_name(value.name)) if value.sliced else 0

        return rematerialization.worth_repeating(steps, is_cheap, size)

    def pin(self, tensor: tf.Tensor, group: Group, like: str = "") -> tf.Tensor:
        """Have `group` compute the tensor, and all that leads to it and has no group."""
        pinned = tf.identity(tensor)
        self._groups[pinned.op.name] = group
        self.partitioner.shapes[pinned.name] = self.partitioner.shapes.get(like)
        return pinned

    def operations(self, subgraph: Subgraph) -> list[tf.Operation]:
        return [self.trace.graph.get_operation_by_name(node.name) for node in subgraph.nodes]

    def span_of(self, name: str) -> Span | None:
        return self.trace.op_spans.get(name)

    def layers_of(self, op: tf.Operation) -> list[keras.Operation]:
        span = self.span_of(op.name)
        return [each.layer for each in span.and_enclosing()] if span else []


def _lineage(
    trace: Trace, results: Sequence[tf.Tensor]
) -> tuple[dict[str, tf.Tensor], dict[str, frozenset[str]]]:
    """Return each result as its layer made it, and the other such tensors that lead to it.

    The layer's own penalties read that tensor, so a gradient by the result must count them.
    """
    origins = {tensor.name: trace.recorder.as_the_layer_made_it(tensor) for tensor in results}
    upstream = _upstream(trace.operations, {tensor.name for tensor in origins.values()})
    earlier = {name: upstream[origin.op.name] for name, origin in origins.items()}
    opened = {origin.name for name, origin in origins.items() if name != origin.name}
    for name in opened & origins.keys():  # A layer has both returned it and kept it.
        earlier[name] |= {name}
    return origins, earlier


def _upstream(operations: list[tf.Operation], among: Set[str]) -> dict[str, frozenset[str]]:
    """Return, for each op, the tensors among these that lead to it."""
    found: dict[str, frozenset[str]] = {}
    for op in operations:
        own = frozenset(tensor.name for tensor in op.inputs if tensor.name in among)
        found[op.name] = own.union(*(found.get(tensor.op.name, ()) for tensor in op.inputs))
    return found


def _turns(operations: list[tf.Operation]) -> dict[str, list[tf.Operation]]:
    """Ops that change something keep their order, among themselves and with those that read it."""
    writers = [op for op in operations if ops.writes(op)]
    handles = (tensor for op in writers for tensor in op.inputs if tensor.dtype == tf.resource)
    names = {op.name for op in writers} | {op.name for t in handles for op in t.consumers()}
    ordered = [op for op in operations if op.name in names]
    for earlier, later in itertools.pairwise(ordered):
        tf_graphs.add_control_input(later, earlier)
    return {op.name: ordered[i - 1 : i] if i else [] for i, op in enumerate(ordered)}
