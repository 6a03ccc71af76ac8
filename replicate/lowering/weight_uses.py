"""Find where the devices first need each weight of a trace, and in which type."""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from replicate.ir.graph import Node, Site, Value
from replicate.ir.parameters import ParameterInfo
from replicate.parameters import layer_traits
from replicate.plan import sections
from replicate.tracing.spans import Role
from replicate.tracing.trace import Trace

_NARROW = (tf.float16, tf.bfloat16)


class WeightTraffic(NamedTuple):
    """How a trace's weights travel. They go by the names of their placeholders."""

    fixed: frozenset[str] = frozenset()  # the step does not change them
    sections: int = 1  # at most
    by_time: bool = False  # they are to take equal time, as well as to hold equal weights
    fewest: int = 1  # sections
    away: tuple[tuple[str, str], ...] = ()  # those that do not live on the host, and their owners
    rows: int | None = None  # of a slice. If they are known, there may be fewer sections.
    room: float = math.inf  # bytes, for the weights of one of those


@dataclasses.dataclass
class Uses:
    """`nodes` are the live ones, in order, and `sites` has those that run in one place alone."""

    trace: Trace
    nodes: Sequence[Node]
    sites: Mapping[str, Site]

    def __post_init__(self) -> None:
        given = [tensor for _, tensor in self.trace.variables.inputs.values()]
        given += map(self.trace.graph.get_tensor_by_name, self.trace.recorder.blocks.found)
        self._weights = {t.name: t for t in given if layer_traits.is_packable(t.dtype, t.shape)}
        self._readers: dict[str, list[tf.Operation]] = collections.defaultdict(list)
        self._on_devices = on_devices = set[Value]()
        for node in reversed(self.nodes):
            site = self.sites.get(node.name)
            needed = site is not Site.HOST if site else not on_devices.isdisjoint(node.outputs)
            if needed and not node.move:
                on_devices.update(node.inputs)
                for name in self._weights.keys() & {value.name for value in node.inputs}:
                    self._readers[name].append(self.trace.graph.get_operation_by_name(node.name))

    def parameters(self, fixed: Collection[str]) -> dict[str, ParameterInfo]:
        """Describe each weight.

        One that the devices only ever cast to 16 bits is cast before the link.
        """
        found = {}
        for name, weight in self._weights.items():
            read_as = {
                op.outputs[0].dtype if op.type == "Cast" else weight.dtype
                for op in self._readers.get(name, [])
            }
            block, is_fixed = self.trace.recorder.blocks.found.get(name), self._is_in(name, fixed)
            narrows = len(read_as) == 1 and weight.dtype == tf.float32 and read_as <= {*_NARROW}
            # A cached weight is used as it lies. In 16 bits it would be unpacked into a copy.
            wire = read_as.pop() if narrows and not is_fixed else weight.dtype
            shape = tuple(weight.shape)
            found[name] = ParameterInfo(name, shape, weight.dtype.name, wire.name, is_fixed, block)
        return found

    def _is_in(self, name: str, variables: Collection[str]) -> bool:
        block = self.trace.recorder.blocks.found.get(name)
        return (block.of if block else name) in variables

    def first_reads(self) -> dict[str, tf.Operation]:
        """Return the first op on the devices that reads each weight, in the order of the trace."""
        firsts = {name: min(ops, key=self.position) for name, ops in self._readers.items()}
        return dict(sorted(firsts.items(), key=lambda pair: (self.position(pair[1]), pair[0])))

    def position(self, op: tf.Operation) -> int:
        return self.trace.positions.get(op.name, 0)

    def section_starts(
        self, traffic: WeightTraffic, seconds: Callable[..., Mapping[str, float]]
    ) -> list[int]:
        """Return the positions at which sections begin.

        Each is where a layer with a matrix begins, or where a matrix is read. `seconds` estimates
        each op's time, for the given rows or else for a usual number.
        """
        if traffic.sections == 1:
            return []
        sizes, start, previous, uncut = {0: 0}, 0, 0, self._before_batch_norms()
        for i, (name, op) in enumerate(self.first_reads().items()):
            weight, span = self._weights[name], self.trace.op_spans.get(op.name)
            begins = span.start if span and span.start > previous else self.position(op)
            if i and weight.shape.rank > 1 and begins not in uncut:
                start = begins
            previous = self.position(op)
            size = weight.shape.num_elements() * weight.dtype.size
            sizes[start] = sizes.get(start, 0) + size * (not self._is_in(name, traffic.fixed))
        starts, times = list(sizes), [0.0] * len(sizes)
        if traffic.by_time:
            for name, own in seconds().items():
                times[bisect.bisect_right(starts, self.trace.positions.get(name, 0)) - 1] += own
        most = traffic.sections
        if traffic.rows:
            forward = sum(seconds(traffic.rows).values())
            most = sections.worthwhile(most, sum(sizes.values()), forward, traffic.room)
        chosen = sections.starts(
            list(sizes.values()), times, traffic.fewest, max(most, traffic.fewest)
        )
        cuts = {starts[i] for i in chosen}
        return sorted(cuts | self._around_fixed_blocks(sizes) if traffic.by_time else cuts)

    def _around_fixed_blocks(self, changing: Mapping[int, int]) -> set[int]:
        """Return the ends of each residual block whose weights do not change.

        Such a cut costs no copy. Equal blocks then share one compiled program, and so do the
        frozen blocks of training and the same blocks of validation.
        """
        starts, ends = list(changing), set[int]()
        for op in self.trace.operations:
            if op.type == "AddV2" and all(t.op.name in self.sites for t in op.inputs):
                earlier, later = sorted(self.position(tensor.op) for tensor in op.inputs)
                if bisect.bisect(starts, earlier) < bisect.bisect(starts, later):
                    ends.add(bisect.bisect(starts, self.position(op)))
        bounds = itertools.pairwise(sorted({0, *ends, len(starts)}))
        fixed = (pair for pair in bounds if not any(map(changing.get, starts[slice(*pair)])))
        return {starts[i] for pair in fixed for i in pair if 0 < i < len(starts)}

    def _before_batch_norms(self) -> set[int]:
        """Return the positions between a batch norm and the op that it follows, which XLA fuses."""
        found: set[int] = set()
        for op in self.trace.operations:
            span = self.trace.op_spans[op.name]
            if span and layer_traits.is_batch_norm(span.layer):
                for source in (t.op for t in op.inputs if t.op.name in self.sites):
                    found.update(range(self.position(source) + 1, span.start + 1))
        return found

    def lookups(self) -> dict[str, str]:
        """Map each op that looks rows up in a table, or casts them, to that table."""
        tables, found = {name: name for name, t in self._weights.items() if t.shape.rank == 2}, {}
        for node in self.nodes:
            own = [tables[value.name] for value in node.inputs if value.name in tables]
            if own and self.trace.roles.get(node.name) is Role.LOOKUP and node.name in self.sites:
                found[node.name] = own[0]
                tables.update(dict.fromkeys((value.name for value in node.outputs), own[0]))
        return found

    def penalties(self) -> dict[str, str]:
        """Map each op that reduces one weight to a number, as a regulariser does, to it."""
        alone: dict[str, set[str]] = {name: {name} for name in self._weights}
        found = {}
        for node in self.nodes:
            is_placed = node.move or node.name in self.sites
            if is_placed or not self._on_devices.isdisjoint(node.outputs):
                continue
            weights = set().union(*(alone.get(value.name, {"", "?"}) for value in node.inputs))
            op = self.trace.graph.get_operation_by_name(node.name)
            is_total = op.type in ("L2Loss", "Mean", "Sum") and not op.outputs[0].shape.rank
            if is_total and len(weights) == 1:
                (found[node.name],) = weights
            elif len(weights) < 2:
                alone.update(dict.fromkeys((value.name for value in node.outputs), weights))
        return found
