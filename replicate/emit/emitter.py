"""Emit a plan's actions as TensorFlow ops. One loop does that for every kind of plan."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol

import tensorflow as tf

from replicate._compat import tf_functions, tf_graphs, tf_tapes
from replicate.emit import guards, moves, packing, streams
from replicate.emit.process_group import ProcessGroup
from replicate.emit.slices import Slices
from replicate.ir.actions import Action, Exchange, Primitive, Repack, Slot, SlotKind
from replicate.ir.graph import Subgraph, Transfer, Update
from replicate.ir.plans import Plan
from replicate.lowering.kernels import Kernel, plain_function

Values = dict[Slot, tf.Tensor]


class Computation(Protocol):
    """A computation emits the ops of a subgraph or of an update."""

    compiled: bool
    inlined: bool

    def __call__(
        self, inputs: Sequence[tf.Tensor | None], label: str
    ) -> list[tf.Tensor | None]: ...


@dataclasses.dataclass
class Executable:
    plan: Plan
    kernels: Mapping[Subgraph | Update, Computation]
    recompute: bool
    obstacles_to_xla: Sequence[str] = ()  # for each part of the model; empty if it is compiled
    recorded: bool = False  # whether open tapes see its ops

    # What each action was last given, less the values.
    specs: dict[Action, list[tf.TensorSpec | None]] = dataclasses.field(default_factory=dict)

    def run(
        self,
        values: Values,
        slices: Slices,
        process_group: ProcessGroup,
        keep: bool,
        is_outermost: bool = False,
    ) -> list[tf.Tensor]:
        """Emit the plan, and add what it computes to `values`.

        Spent values are dropped, unless `keep`. An outermost graph is one that no other calls.
        """
        last_read = {slot: action for action in self.plan.actions for slot in action.reads}
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        emitted: dict[Action, range] = {}
        results = {*self.plan.results, *self.plan.unread}
        with (
            contextlib.nullcontext() if self.recorded else tf_tapes.stop_recording(),
            # Keras's eager call runs each op as it is written.
            contextlib.nullcontext() if graph else tf_functions.without_grappler(),
        ):
            for action in self.plan.actions:
                inputs = [values[slot] for slot in action.reads]
                first = graph.num_operations() if graph else 0
                if graph and isinstance(action.work, Subgraph | Update):
                    self.specs[action] = list(map(_spec_of, inputs))
                with tf.device(action.device), tf.name_scope(self._scope(action)):
                    outputs = self.perform(action, inputs, slices, process_group)
                emitted[action] = range(first, graph.num_operations() if graph else 0)
                values.update(zip(action.writes, outputs, strict=True))
                for slot in () if keep else action.reads:
                    if last_read[slot] is action and slot not in results:
                        values.pop(slot, None)
        if graph:
            keep_running(graph, [values[slot] for slot in self.plan.unread])
            streams.keep_order(self.plan, emitted, is_outermost)
            if self.kernels:
                guards.note(self.plan, emitted)
        return [values[slot] for slot in self.plan.results]

    def perform(
        self, action: Action, inputs: list[tf.Tensor], slices: Slices, process_group: ProcessGroup
    ) -> list[tf.Tensor]:
        work = action.work
        if action.members:
            return self._perform_fused(action, inputs, process_group)
        if isinstance(work, Transfer) and work.way.scatters:
            kinds = action.device[:3], self.plan.layout.devices[0][:3]
            pin = kinds == ("CPU", "GPU") and not tf.executing_eagerly()
            parts = list(dict.fromkeys(slot.part or 0 for slot in action.writes))
            return moves.scatter(work, inputs, slices, parts, pin)
        if isinstance(work, Transfer):
            return moves.merge(work, inputs, slices, process_group)
        if isinstance(work, Exchange):
            return moves.exchange(work.transfer, inputs, process_group)
        if isinstance(work, Subgraph | Update):
            # Or the repeated forward pass would start at once, and be merged with the first.
            repeats = self.recompute and isinstance(work, Subgraph) and work.group.backward_of
            is_inlined = self.kernels[work].inlined
            with tf.control_dependencies(_when_ready(inputs) if repeats and is_inlined else []):
                return self.kernels[work](inputs, self._label(action))
        if isinstance(work, Repack) and not inputs:
            return [tf.zeros(shape, work.dtype) for shape in work.shapes]
        if isinstance(work, Repack):
            for slot, tensor in zip(action.reads, inputs, strict=True):
                # The plan knows a small value's shape, where the emitted op may have lost it.
                if small := self.plan.small_form(slot):
                    tensor.set_shape(small[0])
            cached = (action.reads[0] in slots for slots in self.plan.cached.values())
            return packing.repack(work, inputs, any(cached))
        if work is Primitive.ADD:
            return [tf.add_n(inputs[i : i + 2]) for i in range(0, len(inputs), 2)]
        if action.is_unordered and not tf.executing_eagerly():
            return inputs  # TensorFlow adds the copy itself, once Grappler has done.
        # Grappler would shorten a detour to the very link that it avoids.
        return list(map(streams.kept if action.is_detour else tf.identity, inputs))

    def _perform_fused(
        self, action: Action, inputs: list[tf.Tensor], process_group: ProcessGroup
    ) -> list[tf.Tensor]:
        """Emit the action's members as one compiled function, which equal sections share."""
        assert isinstance(action.work, Subgraph | Update)
        kernel = self.kernels[action.work]
        assert isinstance(kernel, Kernel)
        given = {slot: t for slot, t in zip(action.reads, inputs, strict=True) if t is not None}
        packed = {
            s for member in action.members if member.work is not action.work for s in member.reads
        }
        specs = [tf.TensorSpec(t.shape if s in packed else None, t.dtype) for s, t in given.items()]
        results = [slot for slot in action.writes if slot.kind is not SlotKind.CONTROL]

        def members(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            values = dict(zip(given, tensors, strict=True))
            for member in action.members:
                own = list(map(values.get, member.reads))
                made = self.perform(member, own, Slices(1, 1), process_group)
                values.update(zip(member.writes, made, strict=True))
            return [values[slot] for slot in results] or [tf.constant(0.0)]

        key = kernel.function(), tuple(specs), _wiring(action)
        make = functools.partial(plain_function, members, specs, inlined=False, compiled=True)
        made = kernel.cache.get(key, make)(*given.values())
        if tf.is_symbolic_tensor(made[0]):
            tf_functions.run_unordered(made[0].op)
        return list(map(dict(zip(results, made, strict=False)).get, action.writes))

    def _scope(self, action: Action) -> str:
        """Name the action's ops, as a profiler shows them."""
        layers = action.work.layers if isinstance(action.work, Subgraph) else ""
        scope = re.sub(r"[^\w.-]", "_", layers, flags=re.A)
        return "/".join(filter(None, [self._label(action), scope]))

    def _label(self, action: Action) -> str:
        if action.part is None:
            names = {Repack: "weights", Update: "update", Primitive: "copy"}
            return names.get(type(action.work), "whole_batch")
        replica = action.part // self.plan.layout.micro_batches
        return f"replica_{replica}_on_{action.device.replace(':', '_')}"


def keep_running(graph: tf.Graph, tensors: Iterable[tf.Tensor | None]) -> None:
    """Have the graph compute these tensors, though nothing reads them."""
    for tensor in filter(tf.is_symbolic_tensor, tensors):
        with tf.device(tensor.device):
            tf_functions.run_before_returning(graph, streams.kept(tensor).op)


def _spec_of(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    if tensor is not None and tensor.dtype == tf.resource:
        return tf_graphs.spec_behind(tensor)
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


def _wiring(action: Action) -> Hashable:
    """Return a key that is the same for fused actions that differ only in their slots' names."""
    numbers: dict[Slot, int] = {}

    def numbered(slots: list[Slot]) -> tuple[int, ...]:
        tensors = (slot for slot in slots if slot.kind is not SlotKind.CONTROL)
        return tuple(numbers.setdefault(slot, len(numbers)) for slot in tensors)

    members = tuple(
        (m.work if isinstance(m.work, Repack) else None, numbered(m.reads), numbered(m.writes))
        for m in action.members
    )
    return members, numbered(action.reads), numbered(action.writes)


def _when_ready(tensors: list[tf.Tensor]) -> list[tf.Operation]:
    """Return ops that run once all these tensors exist.

    To wait for a function call itself would be to wait only for its side effects.
    """
    if tf.executing_eagerly():
        return []
    return [tf.group([tf.identity(tensor) for tensor in tensors if tensor is not None])]
