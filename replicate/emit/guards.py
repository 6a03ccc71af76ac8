"""Have a step's writes wait for its checks, so that a batch which is refused changes nothing.

Both are read from the finished graph. Each write waits for the checks that come before it in the
program, so nothing waits for a later op, and the updates still overlap the backward pass.
"""

import collections
import weakref
from collections.abc import Collection, Mapping

import tensorflow as tf

from replicate._compat import tf_functions, tf_graphs, tf_tapes, tf_variables
from replicate.emit import streams
from replicate.ir.actions import Action
from replicate.ir.graph import Subgraph, Transfer
from replicate.ir.plans import Plan
from replicate.tracing import ops

_HUB = "CPU:0"  # All the devices' tokens meet here.

# While a graph is traced: whether each op that calls a plan's function is a check, by position.
_planned: weakref.WeakKeyDictionary[tf.Graph, dict[int, bool]] = weakref.WeakKeyDictionary()


def note(plan: Plan, emitted: Mapping[Action, range]) -> None:
    """Note a plan's checks. `emitted` has the positions of its ops, in the graph at hand."""
    graph = tf.compat.v1.get_default_graph()
    is_first = graph not in _planned
    known = _planned.setdefault(graph, {})
    for action, positions in emitted.items():
        if not isinstance(action.work, Transfer):  # A split's own assertions are plain to see.
            is_check = isinstance(action.work, Subgraph) and action.work in plan.checks
            known.update(dict.fromkeys(positions, is_check))
    if is_first:
        tf_functions.after_tracing(graph, lambda effects: _guard(graph, effects))


def _guard(graph: tf.Graph, effects: Collection[tf.Operation] | None) -> None:
    known = _planned.pop(graph)
    writers = {op for _, own in tf_variables.state_in(graph) for op in tf_variables.writers(own)}
    if effects is None or not writers:
        return
    live, gate = streams.live_ops(graph, effects), _Gate()
    with tf_tapes.stop_recording(), tf.name_scope("guard"):
        for position, op in enumerate(graph.get_operations()):
            if op in writers:
                gate.hold(op)
            if op in live and (known[position] if position in known else ops.may_refuse(op)):
                gate.add(op)


class _Gate:
    """This opens once all the checks that were added have passed."""

    def __init__(self) -> None:
        self._checks: dict[str, list[tf.Operation]] = collections.defaultdict(list)  # by device
        self._passed: list[tf.Operation] = []  # on the hub, for the checks before those
        self._heard: dict[str, tf.Operation] = {}

    def add(self, check: tf.Operation) -> None:
        self._checks[check.device].append(check)

    def hold(self, writer: tf.Operation) -> None:
        if self._checks:
            tokens = [streams.token(device, own) for device, own in self._checks.items()]
            with tf.device(_HUB):
                waits = [*self._passed, *(streams.kept(each).op for each in tokens)]
            self._passed, self._heard = [streams.token(_HUB, waits).op], {}
            self._checks.clear()
        if self._passed:
            if writer.device not in self._heard:
                with tf.device(writer.device):
                    self._heard[writer.device] = streams.kept(self._passed[0].outputs[0]).op
            tf_graphs.add_control_input(writer, self._heard[writer.device])
