"""Take one batch through a program: feed it, run it, and assign what it changed."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_variables, tf_graphs, tf_tapes
from replicate.driver import explain, plain_ops
from replicate.driver.lowered import Lowered
from replicate.emit.emitter import Executable, Values
from replicate.emit.slices import Slices
from replicate.feeding.prefetch import SOURCE, Prefetched
from replicate.feeding.weight_cache import WeightCache
from replicate.ir import symbolic
from replicate.ir.actions import Slot, SlotKind
from replicate.ir.layout import Layout
from replicate.lowering.autodiff import Derivative, add_up
from replicate.parameters import owners
from replicate.tracing import ops, tf_random
from replicate.tracing.tensors import (
    Gradient,
    Nest,
    filled,
    leading_size,
    local,
    tensors_in,
    unpack,
)
from replicate.update.apply import OptimizerApply, tensors_of
from replicate.update.traced_update import TracedUpdate
from replicate.util import devices
from replicate.util.notices import Notices, OnOneDevice


class Forward(NamedTuple):
    """What a forward pass gave, with all that a backward pass would need."""

    traced: list[tf.Tensor]  # These are the results as the program has them.
    results: list[tf.Tensor]
    by_products: int  # So many results, at the end, are tensors that the call left on objects.
    values: Values
    sources: dict[str, tf.Tensor]


@dataclasses.dataclass
class StepRecord:
    """What one trace of a step shares with its calls, and gathers from them."""

    outermost: tf.Graph | None = None  # the step's graph, if Python alone calls it
    prefetched: dict[int, Prefetched] = dataclasses.field(default_factory=dict)  # by tensors' ids
    obstacle_to_prefetch: str = "the next batch is not known"
    called: set[str] = dataclasses.field(default_factory=set)  # the layers, by name
    runs: list["BatchRun"] = dataclasses.field(default_factory=list)
    of_weights: set[tf.Operation] = dataclasses.field(default_factory=set)  # gradients, and on


class BatchRun:
    """Call its methods under the host's device scope."""

    def __init__(
        self, lowered: Lowered, notices: Notices, weight_cache: WeightCache, record: StepRecord
    ) -> None:
        self.lowered, self.planner, self.target = lowered, lowered.planner, lowered.target
        self._trace = trace = lowered.trace
        self._program, self._slices = lowered.planner.program, lowered.slices
        self._notices, self._weight_cache, self._record = notices, weight_cache, record
        self._variables = {tensor.name: v for v, tensor in trace.variables.inputs.values()}
        self.executable: Executable | None = None  # of its first plan
        given = lowered.inputs.tensors
        # A conditional or a function in the step may not run, and would leave nothing for the next.
        is_sure = all(tf_graphs.is_tracing(t.graph) for t in given if id(t) in record.prefetched)
        self._prefetched = record.prefetched if is_sure else {}
        self.given: Values = {}  # what the first plan starts from
        scope = keras_calls.stateless_scope()
        self.frozen = {
            name: keras_variables.storage(variable).handle
            for name, variable in self._variables.items()
            if not variable.trainable and (not scope or scope.get_current_value(variable) is None)
        }
        _check_rnn_rows(trace.rnn_states, self._slices.rows)
        self._fed = dict(zip((t.name for t in trace.stand_ins.placeholders), given, strict=True))
        lying = {name: devices.short_name(t.device) for name, t in self._fed.items() if t.device}
        self.places = {name: on for name, on in lying.items() if on in self.target.layout.devices}
        self.places |= {name: owners.of(variable) for name, variable in self._variables.items()}
        self._fed |= {name: _read(variable) for name, variable in self._variables.items()}
        self._fed |= {inner.name: outer for outer, inner in trace.graph.captures}
        tf_tapes.note_variables_of(trace.graph)
        if not tf.executing_eagerly():
            record.runs.append(self)

    def forward(self, differentiable: bool, assigns: bool) -> Forward:
        """Run the call. Unless it `assigns`, the variables that it changes are left alone."""
        results = self._program.results
        count, updates = len(tensors_in(self._trace.outputs)), len(self._trace.variables.updates)
        given = results[:count] + results[count + updates :]
        sources = {
            n: t for n, t in self._fed.items() if differentiable and ops.is_differentiable(t)
        }
        learning = {name: tensor for name, tensor in sources.items() if name not in self.frozen}
        watched = [name for name, tensor in learning.items() if tf_tapes.is_recorded([tensor])]
        with_slopes = list(filter(ops.is_differentiable, given))
        goes_back = watched and with_slopes
        later = self.planner.derivative(self.target, with_slopes, watched) if goes_back else None
        values = self._values()
        self.given = dict(values)
        keep = not tf.executing_eagerly() or tf_tapes.is_followed(list(learning.values()))
        found = self._first(results, values, keep, later, assigns=assigns)
        values |= self.given
        found = list(map(self._with_known_rows, found[:count] + found[count + updates :], given))
        left = len(tensors_in(self._trace.left))
        return Forward(given, found, left, values, sources)

    def deliver(self, found: list[tf.Tensor]) -> Nest:
        """Hand the results of `forward` to the layers and objects that expect them.

        Return the call's outputs, in their structure.
        """
        count, left = len(tensors_in(self._trace.outputs)), len(tensors_in(self._trace.left))
        for (layer, _), loss in zip(self._trace.penalties, found[count:], strict=False):
            keras.Layer.add_loss(layer, loss)
        self._trace.bring_to_life(unpack(filled(self._trace.left, found[len(found) - left :])))
        return unpack(filled(self._trace.outputs, found[:count]))

    def in_this_graph(self) -> "BatchRun":
        """Return the same run, with all that it started from captured by the graph at hand."""
        run = copy.copy(self)
        run.given = {slot: local(tensor) for slot, tensor in self.given.items()}
        if not isinstance(self._slices.rows, int):
            run._slices = self._slices.of(local(self._slices.rows))
        return run

    def gradients(
        self, weights: Sequence[keras.Variable], seed: tf.Tensor
    ) -> list[Gradient | None]:
        """Run the forward and backward passes as one plan, and return the gradients.

        Each slice then goes back as soon as it can.
        """
        results = self._program.results
        sources, derivative, values = self._training(weights, seed)
        found = self._first(results + derivative.tensors, values, False)[len(results) :]
        terms = filled([derivative.terms.get(name, []) for name in sources], found)
        return list(map(self.total, sources, terms))

    def can_update(self, variables: Sequence[keras.Variable]) -> bool:
        """Tell whether the call leaves these alone, so that their update may join its plan."""
        captured = {id(outer) for outer, _ in self._trace.graph.captures}
        is_read = any(id(keras_variables.storage(v).handle) in captured for v in variables)
        return not is_read and self._trace.variables.updates.keys().isdisjoint(map(id, variables))

    def train(self, weights: list[keras.Variable], seed: tf.Tensor, update: OptimizerApply) -> None:
        """Run the forward pass, the backward pass and the update as one plan."""
        sources, derivative, values = self._training(weights, seed)
        terms = [derivative.terms.get(name, []) for name in sources]
        traced = update.traced(terms, weights)
        values |= {slot: local(tensor) for slot, tensor in traced.given().items()}
        self._first(self._program.results, values, False, update=(traced, tensors_of(terms)))

    def _training(
        self, weights: Sequence[keras.Variable], seed: tf.Tensor
    ) -> tuple[list[str], Derivative, Values]:
        trace, loss = self._trace, self._program.results[0]
        names = {id(outer): inner.name for outer, inner in trace.graph.captures}
        names |= {key: tensor.name for key, (_, tensor) in trace.variables.inputs.items()}
        sources = [
            names.get(id(w)) or names.get(id(keras_variables.storage(w).handle), "")
            for w in weights
        ]
        derivative = self.planner.derivative(self.target, [loss], list(filter(None, sources)))
        seeded = {self.slot(derivative.seeds[0]): tf.cast(seed, loss.dtype)}
        return sources, derivative, self._values() | seeded

    def slot(self, placeholder: tf.Tensor, part: int | None = None) -> Slot:
        return Slot(placeholder.name, part, self.owner(placeholder.name))

    def owner(self, name: str) -> str:
        """Return the device that gives a placeholder's value, and takes its gradient."""
        return self.places.get(name, self.target.layout.host)

    def total(self, name: str, terms: Sequence[Gradient]) -> Gradient | None:
        with tf.device(self.owner(name)):
            total = add_up(terms)
        if name in self._variables and total is not None and tf.is_symbolic_tensor(total):
            self._record.of_weights.add(total.op)
        return total

    def _values(self) -> Values:
        trace, slices = self._program.trace, self._slices
        # A gradient's own code may have captured more since the trace was made.
        fed = {inner.name: outer for outer, inner in trace.graph.captures} | self._fed
        values = {Slot(name, None, self.owner(name)): local(t) for name, t in fed.items()}
        values[self.slot(trace.total)] = tf.convert_to_tensor(slices.rows, tf.int32)
        return values | self._of_each_slice(slices)

    def _of_each_slice(self, slices: Slices) -> Values:
        trace, values = self._program.trace, {}
        for part, start in enumerate(slices.starts):
            values[self.slot(trace.rows, part)] = tf.convert_to_tensor(slices.held[part], tf.int32)
            values[self.slot(trace.share, part)] = slices.fractions[part]
            values[self.slot(trace.first_row, part)] = _as_int64(start)
        return values

    def _first(
        self,
        wanted: list[tf.Tensor],
        values: Values,
        keep: bool,
        later: Derivative | None = None,
        update: tuple[TracedUpdate, list[tf.Tensor]] | None = None,
        assigns: bool = True,
    ) -> list[tf.Tensor]:
        ahead = self._feed_prefetched(values)
        executable = self.planner.executable(
            self.target,
            wanted,
            values,
            first=True,
            later=later,
            update=update,
            next_batch=tuple(ahead),
        )
        self.executable = executable
        explain.give_notices(self._program, executable.plan, self._slices, self._notices)
        found = self._run(executable, values, keep)
        for slot, prefetched in ahead.items():
            prefetched.store([values[own] for own in executable.plan.ahead[slot]])
        updates = self._trace.variables.updates.values() if assigns else []
        first = len(tensors_in(self._trace.outputs))
        for (variable, _), value in zip(updates, found[first:], strict=False):
            with tf.device(owners.of(variable)):
                # `tf.random` goes on under a stateless scope too.
                is_own = variable.name == tf_random.NAME
                (keras_variables.storage(variable) if is_own else variable).assign(value)
        return found

    def _feed_prefetched(self, values: Values) -> dict[Slot, Prefetched]:
        """Add the slices that came early, and the next batch, to `values`. Return the latter."""
        found, rows = {}, self._slices.rows
        for name, split in self._program.split_arguments.items():
            whole = self._fed[name]
            if prefetched := self._prefetched.pop(id(whole), None):
                with tf.device(SOURCE):
                    problem = "Expected an entry for each row of the batch."
                    tf.debugging.assert_equal(leading_size(whole), rows, problem)
                places = zip(prefetched.slices(), self.target.layout.devices, strict=True)
                for part, (tensor, device) in enumerate(places):
                    tensor.set_shape([None, *whole.shape[1:]])
                    values[Slot(split, part, device)] = tensor
                slot = Slot(name, None, SOURCE, SlotKind.NEXT_BATCH)
                values[slot], found[slot] = prefetched.upcoming(whole), prefetched
        return found

    def again(self, wanted: list[tf.Tensor], values: Values, keep: bool) -> list[tf.Tensor]:
        """Run a further plan, from the values that earlier ones left."""
        for outer, inner in self._program.trace.graph.captures:
            values.setdefault(self.slot(inner), outer)
        executable = self.planner.executable(self.target, wanted, values, first=False)
        return self._run(executable, values, keep)

    def under_pfor(
        self, wanted: list[tf.Tensor], values: Values, sources: dict[str, tf.Tensor]
    ) -> list[tf.Tensor]:
        """Run a further plan, in ops that tapes can follow once `pfor` has made them anew."""
        if self.target.process_group.count > 1:
            raise ValueError(
                f"The workers cannot take a gradient under `pfor`: {plain_ops.WAY_OUT}."
            )
        if len(self._slices.sizes) > 1:
            self._notices.give(
                f"The gradient of '{self._trace.recorder.spans[0].layer.name}' is taken under "
                "`pfor`, which keeps no op's device, so it runs on one. The result is one "
                f"device's. To spread it, {plain_ops.WAY_OUT}.",
                about=OnOneDevice(),
            )
        if not (obstacle := plain_ops.obstacle(self._program, self._slices)):
            return self._as_plain_ops(wanted, sources)
        problem = (
            "To differentiate a Jacobian that `pfor` took, the forward pass must be repeated, "
            f"which cannot be done because of {obstacle}. Instead, {plain_ops.WAY_OUT}."
        )
        if tf_tapes.is_followed([t for t in sources.values() if not tf.is_symbolic_tensor(t)]):
            raise ValueError(problem)
        found = self.again(wanted, values, keep=True)
        return [tf.raw_ops.PreventGradient(input=tensor, message=problem) for tensor in found]

    def _as_plain_ops(
        self, wanted: list[tf.Tensor], sources: dict[str, tf.Tensor]
    ) -> list[tf.Tensor]:
        """Run it from the caller's own tensors.

        As it runs on one device, it uses one slice if it can.
        """
        layout, slices, given = self.target.layout, self._slices, self.given
        if not plain_ops.differs_by_slice(self._program):
            layout, slices = Layout(layout.host, layout.replicas[:1]), Slices(slices.rows, 1)
            given = {slot: t for slot, t in given.items() if slot.part is None}
            given |= self._of_each_slice(slices)
        captured = {inner.name: outer for outer, inner in self._program.trace.graph.captures}
        values = given | {Slot(n, None, self.owner(n)): t for n, t in (captured | sources).items()}
        executable = plain_ops.executable(
            self._program, layout, self.target.results_on, wanted, values
        )
        return executable.run(values, slices, self.target.process_group, keep=True)

    def _run(self, executable: Executable, values: Values, keep: bool) -> list[tf.Tensor]:
        for flat_parameter, slots in executable.plan.cached.items():
            if all(slot in values for slot in slots):  # they may have been assigned since
                continue
            names = [parameter.variable for parameter in flat_parameter.parameters]
            variables = [self._variables[name] for name in names]
            weights = [self._fed[name] for name in names]
            copies = self._weight_cache.tensors(flat_parameter, variables, weights)
            values.update(zip(slots, copies, strict=True))
        graph = self._record.outermost
        is_outermost = graph is not None and tf_graphs.is_tracing(graph)
        return executable.run(values, self._slices, self.target.process_group, keep, is_outermost)

    def _with_known_rows(self, tensor: tf.Tensor, traced: tf.Tensor) -> tf.Tensor:
        rows, shape = self._slices.rows, self._program.partitioner.shapes.get(traced.name)
        if tf.is_symbolic_tensor(tensor):
            tensor.set_shape(traced.shape)
            if isinstance(rows, int) and shape and len(shape) == tensor.shape.rank:
                each = [symbolic.divided(length, symbolic.ROWS) for length in shape]
                tensor.set_shape([n * rows if isinstance(n, int) and n else None for n in each])
        return tensor


def _read(variable: keras.Variable) -> tf.Tensor:
    with keras_calls.autocasting(None), tf.device(owners.of(variable)):
        return tf.convert_to_tensor(variable.value)


def _as_int64(count: int | tf.Tensor) -> tf.Tensor:
    return tf.constant(count, tf.int64) if isinstance(count, int) else tf.cast(count, tf.int64)


def _check_rnn_rows(states: list[keras.Variable], rows: int | tf.Tensor) -> None:
    for variable in states:
        expected = variable.shape[0]
        message = f"The stateful RNN with '{variable.path}' needs batches of {expected} rows."
        if not isinstance(rows, int):
            tf.debugging.assert_equal(rows, expected, message)
        elif rows != expected:
            raise ValueError(
                f"{message} Received: a batch of {rows}. Pass `batch_size={expected}`, and "
                "a number of rows that divides by it."
            )
