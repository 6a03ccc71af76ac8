"""Make a graph keep its plan's order, through Grappler and onto the GPUs' streams.

Three things stand in the way. No op can wait for a copy that TensorFlow adds by itself, so a copy
becomes a send and a receive of our own. A control edge between devices is an empty copy, which
drains the GPU's queue, so devices signal each other with int32 tokens, which stay in the host's
memory. And Grappler would turn a token back into such an edge, so it is told to keep each one.

All this only adds waits for earlier actions, so no order can change a result or deadlock.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping

import tensorflow as tf

from replicate._compat import tf_functions, tf_graphs, tf_tapes, tf_transfers
from replicate.ir.actions import Action, Primitive, Repack
from replicate.ir.graph import Site, Subgraph
from replicate.ir.layout import is_gpu
from replicate.ir.plans import Plan
from replicate.tracing import ops
from replicate.util import devices

_NOT_ON_STREAMS = (tf.int32, tf.resource, tf.string, tf.variant)
_serials = itertools.count()


def keep_order(plan: Plan, emitted: Mapping[Action, range], is_outermost: bool) -> None:
    """Add the waits that keep the plan's order.

    `emitted` has the positions of each action's ops, in the graph that is being traced. It waits
    until that trace has ended, if it can. Only then is it known which results are read, and to
    order an action that nothing reads would be to run it.
    """
    graph = tf.compat.v1.get_default_graph()

    def order(effects: Collection[tf.Operation] | None) -> None:
        every = graph.get_operations()
        live = None if effects is None else live_ops(graph, effects)
        # Sends find their receives by name, so two calls of the graph must never run at once.
        # TensorFlow sees to that for a graph that assigns a variable.
        takes_turns = effects is not None and (is_outermost or any(map(_assigns, effects)))
        emitter = _Order(plan, takes_turns and plan.own_sends, is_outermost)
        with tf_tapes.stop_recording(), tf.name_scope("order"):
            for action, positions in emitted.items():
                own = every[positions.start : positions.stop]
                emitter.add(action, [op for op in own if live is None or op in live])
            emitter.finish(graph)

    if any(action.after for action in plan.actions):
        tf_functions.after_tracing(graph, order)


def live_ops(graph: tf.Graph, effects: Collection[tf.Operation]) -> set[tf.Operation]:
    """Return the ops that a call of a finished function runs."""
    roots = [*effects, *graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
    found = set(roots)
    while roots:
        op = roots.pop()
        for earlier in itertools.chain((tensor.op for tensor in op.inputs), op.control_inputs):
            if earlier not in found:
                found.add(earlier)
                roots.append(earlier)
    return found


def _assigns(op: tf.Operation) -> bool:
    return any(inner.type.startswith(("Assign", "ResourceApply")) for inner in ops.within([op]))


class _Order:
    def __init__(self, plan: Plan, takes_turns: bool, is_outermost: bool) -> None:
        self._plan, self._takes_turns, self._is_outermost = plan, takes_turns, is_outermost
        self._ends: dict[Action, list[tf.Operation]] = {}  # on its issuer
        self._stands_for: dict[Action, list[Action]] = {}  # itself, or else what it came after
        self._subgraphs: dict[str, list[Action]] = collections.defaultdict(list)  # by device
        self._tokens: dict[frozenset[Action], tf.Tensor] = {}
        self._heard: dict[tuple[frozenset[Action], str], tf.Operation] = {}
        self._transfers: dict[str, list[tf.Operation]] = collections.defaultdict(list)

    def add(self, action: Action, operations: list[tf.Operation]) -> None:
        earlier = list(dict.fromkeys(e for each in action.after for e in self._stands_for[each]))
        if action.work is Primitive.COPY and self._is_small(action):
            operations = [landing for landing in operations if not _is_free(landing.outputs[0])]
        self._stands_for[action] = [action] if operations else earlier
        if not operations:
            return
        waits = self._waits(earlier, action.issuer)
        if action.work is Primitive.COPY:
            self._ends[action] = [self._issue(action, landing, waits) for landing in operations]
            return
        own, read = set(operations), {tensor.op for op in operations for tensor in op.inputs}
        for op in operations:
            if _is_blank(action) or any(tensor.op not in own for tensor in op.inputs):
                for wait in waits:
                    tf_graphs.add_control_input(op, wait)
        self._ends[action] = [op for op in operations if op not in read]
        if isinstance(action.work, Subgraph) and action.work.group.site is not Site.HOST:
            self._subgraphs[action.device].append(action)

    def _is_small(self, copy: Action) -> bool:
        return all(map(self._plan.small_form, copy.reads))

    def _issue(
        self, copy: Action, landing: tf.Operation, waits: list[tf.Operation]
    ) -> tf.Operation:
        """Return the op that issues the copy, or else the one just before TensorFlow's own send."""
        (tensor,), source, target = landing.inputs, copy.issuer, copy.device
        # In a branch that is not taken, the host's pinning receive would wait for ever.
        is_own = self._takes_turns and (is_gpu(target) or (is_gpu(source) and self._is_outermost))
        is_on_a_stream = tensor.dtype not in _NOT_ON_STREAMS
        # A seed or a scale lies in its variable's own memory, which is not pinned. Nor are ids,
        # since they have no send of our own.
        is_pageable = tensor.dtype == tf.int32 or (is_on_a_stream and self._is_small(copy))
        pins = is_pageable and is_gpu(target) and not is_gpu(source)
        if pins or not (is_own and is_on_a_stream):
            with tf.device(source), tf.control_dependencies(waits):
                tensor = kept(tensor, _snapshot if pins else tf.identity)
        if not (is_own and is_on_a_stream):
            tf_graphs.set_input(landing, 0, tensor)
            return tensor.op
        key = f"replicate_{next(_serials)}", devices.full_name(source), devices.full_name(target)
        with tf.device(source), tf.control_dependencies(waits):
            send = tf_transfers.send(tensor, *key, pins=not is_gpu(source))
        # It is posted a subgraph early, so that the send issues the copy. To post them all at once
        # would hold up the start of the step.
        earlier = [op for subgraph in self._subgraphs[target][-2:-1] for op in self._ends[subgraph]]
        with tf.device(target), tf.control_dependencies(earlier):
            received = tf_transfers.receive(tensor.dtype, *key, pins=not is_gpu(target))
            # Grappler lays a convolution out anew only if it knows the shapes.
            shaped = tf.ensure_shape(received, tensor.shape) if _has_layout(tensor) else received
        tf_graphs.set_input(landing, 0, shaped)
        self._transfers[source].append(send)
        self._transfers[target].append(received.op)
        return send

    def _waits(self, earlier: list[Action], device: str) -> list[tf.Operation]:
        # When all send to all, they share one token, and do not each hear from all the others.
        shared = [a for a in earlier if a.work is Primitive.COPY and a.stream.to_peers]
        groups = [[action] for action in earlier if action not in shared or len(shared) < 3]
        groups += [shared] if len(shared) >= 3 else []
        return [op for group in groups for op in self._on(device, group)]

    def _on(self, device: str, actions: list[Action]) -> list[tf.Operation]:
        """Return ops on that device which run when all the actions have been issued."""
        key = frozenset(actions)
        if all(action.issuer == device for action in actions):
            return [op for action in actions for op in self._ends[action]]
        if key not in self._tokens:
            hub = self._plan.layout.host if actions[1:] else actions[0].issuer
            self._tokens[key] = token(hub, (op for a in actions for op in self._on(hub, [a])))
        if (key, device) not in self._heard:
            with tf.device(device):
                self._heard[key, device] = kept(self._tokens[key]).op
        return [self._heard[key, device]]

    def finish(self, graph: tf.Graph) -> None:
        """Make the sends and receives run.

        No op reads a send, so it would be pruned, and leave its receive waiting.
        """
        for device, transfers in self._transfers.items():
            with tf.device(device), tf.control_dependencies(transfers):
                tf_functions.run_before_returning(graph, tf.no_op())


def _is_free(small: tf.Tensor) -> bool:
    """Tell whether its copy needs no place in the order.

    A count of rows waits for no stream, and Grappler folds a constant into what reads it.
    """
    return small.dtype == tf.int32 or tf.get_static_value(small) is not None


def _is_blank(action: Action) -> bool:
    return isinstance(action.work, Repack) and not action.reads


def _has_layout(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and (tensor.shape.rank or 0) > 1


def token(device: str, waits: Iterable[tf.Operation]) -> tf.Tensor:
    """Return a tensor that exists once these ops have run, and that travels on no stream."""
    waits = list(waits)
    with tf.device(device):
        zero = tf.constant(0, tf.int32)
        with tf.control_dependencies(waits):
            return kept(zero)


def _snapshot(tensor: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.Snapshot(input=tensor)


def kept(tensor: tf.Tensor, copy: Callable[[tf.Tensor], tf.Tensor] = tf.identity) -> tf.Tensor:
    """Return a copy on the device at hand, which Grappler will not remove."""
    same = copy(tensor)
    if tf.is_symbolic_tensor(same):
        tf_transfers.keep_from_grappler(same.op)
    return same
