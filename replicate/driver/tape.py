"""Show a plan that has run to tapes, forward accumulators and `tf.gradients`, as one operation.

Its gradient is another plan of the same program, which is shown to them in the same way. That
gives derivatives of any order, each on the devices of the forward pass. A tape that saw the ops
themselves would run the whole backward pass on the default device.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import tensorflow as tf

from replicate._compat import tf_gradients, tf_tapes
from replicate.driver.batch_run import BatchRun
from replicate.emit.emitter import Values
from replicate.ir.actions import Slot
from replicate.tracing import ops
from replicate.tracing.tensors import Gradient, Nest, filled, local

BackwardFunction = Callable[[Gradient], Sequence[Gradient | None]]
# Gives a copy of a tensor, whose gradient goes to the other tensors by way of a function.
Attach = Callable[[tf.Tensor, list[tf.Tensor], BackwardFunction], tf.Tensor]


def recorded_outputs(run: BatchRun, differentiable: bool = False, assigns: bool = True) -> Nest:
    """Run the call, and return outputs that an open tape or `tf.gradients` can differentiate."""
    traced, results, by_products, values, sources = run.forward(differentiable, assigns)
    return run.deliver(Pass(run, values, sources).give(traced, results, by_products))


class Output(NamedTuple):
    """An output of the call. The gradient of a later output may be asked for by this one."""

    source: str  # its name in the program
    shown: tf.Tensor  # what the caller holds
    hidden: tf.Tensor  # what `shown` is a copy of


def _graph_at_hand() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@dataclasses.dataclass
class Pass:
    run: BatchRun
    values: Values  # all that the plans so far have left
    sources: dict[str, tf.Tensor]  # the caller's tensors, by the names of their placeholders
    outputs: list[Output] = dataclasses.field(default_factory=list)  # those of the forward pass
    graph: tf.Graph | None = dataclasses.field(default_factory=_graph_at_hand)

    def give(
        self, traced: Sequence[tf.Tensor], results: list[tf.Tensor], by_products: int = 0
    ) -> list[tf.Tensor]:
        """Return the results, attached to the tapes.

        The last `by_products` are often never read.
        """
        program, is_forward = self.run.planner.program, not self.outputs
        watched = [name for name, tensor in self.sources.items() if tf_tapes.is_recorded([tensor])]
        followed = [name for name, tensor in self.sources.items() if tf_tapes.is_followed([tensor])]
        in_graph = [] if tf.executing_eagerly() else list(self.sources)
        if not followed and not in_graph:
            return results
        graph, tapes = _Operation(self, in_graph, _in_graph), _Operation(self, watched, _on_tapes)
        shown, unlinked = dict[str, tf.Tensor](), set[str]()
        order = program.in_order(traced) if is_forward else range(len(traced))
        for i in (i for i in order if ops.is_differentiable(results[i])):
            name, result = traced[i].name, results[i]
            source, upstream = program.sources_of(traced[i]) if is_forward else (name, None)
            if name in shown:
                continue
            earlier = [o for o in self.outputs if upstream is None or o.source in upstream]
            # An edge in the graph would have a by-product sent to the host on every step.
            read = [o for o in earlier if is_forward and o.source not in unlinked]
            with tf.device(result.device or self.run.target.results_on):
                hidden = tapes.output(traced[i], graph.output(traced[i], result, read), earlier)
                shown[name] = tf.identity(hidden) if is_forward else hidden
            if is_forward:
                self.outputs.append(Output(source, shown[name], hidden))
                unlinked.update([source] if i >= len(traced) - by_products else [])
        if followed and shown:
            self._show_to_accumulators([*{t.name: t for t in traced}.values()], shown, followed)
        return [shown.get(t.name, result) for t, result in zip(traced, results, strict=True)]

    def _show_to_accumulators(
        self, traced: list[tf.Tensor], shown: dict[str, tf.Tensor], names: list[str]
    ) -> None:
        """Record the pass for forward accumulators.

        They find a tangent by differentiating the backward pass by its seeds.
        """
        traced = [tensor for tensor in traced if tensor.name in shown]

        def backward(*seeds: Gradient | None) -> list[tf.Tensor | None]:
            pending = [pair for pair in zip(traced, seeds, strict=True) if pair[1] is not None]
            found = self.backward(pending, names)
            return [None if each is None else tf.convert_to_tensor(each) for each in found]

        outputs, inputs = [shown[t.name] for t in traced], [self.sources[n] for n in names]
        tf_tapes.record_for_accumulators(outputs, inputs, backward)

    def backward(
        self, pending: list[tuple[tf.Tensor, Gradient]], names: list[str]
    ) -> list[Gradient | None]:
        """Return the gradients of those sources, from a seed for each of some outputs."""
        if not pending or not names:
            return [None] * len(names)
        run = self.run
        with tf.device(run.target.layout.host):
            outputs = [output for output, _ in pending]
            derivative = run.planner.derivative(run.target, outputs, names)
            seeds = [tf.convert_to_tensor(seed) for _, seed in pending]
            for seed, (output, _) in zip(seeds, pending, strict=True):
                seed.set_shape(output.shape)  # forward mode fails on `ensure_shape` in a graph
            run.places |= {seed.name: run.target.results_on for seed in derivative.seeds}
            seeded = dict(zip((seed.name for seed in derivative.seeds), seeds, strict=True))
            sources = self.sources | seeded
            values = self.values | {Slot(n, None, run.owner(n)): s for n, s in seeded.items()}
            if tf_tapes.is_vectorizing():
                found = run.under_pfor(derivative.tensors, values, sources)
            else:
                keep = not tf.executing_eagerly() or tf_tapes.is_followed(list(sources.values()))
                found = run.again(derivative.tensors, values, keep)
                for tensor, traced in zip(found, derivative.tensors, strict=True):
                    tensor.set_shape(traced.shape)
                if self.graph not in (None, _graph_at_hand()):
                    # This is the gradient of a function or a conditional, whose own gradient can
                    # read only what it has captured. So that will start from the sources again.
                    slots = {name: Slot(name, None, run.owner(name)) for name in sources}
                    sources = {name: local(values[slot]) for name, slot in slots.items()}
                    run = run.in_this_graph()
                    values = run.given | {slot: sources[name] for name, slot in slots.items()}
                found = Pass(run, values, sources, self.outputs).give(derivative.tensors, found)
            return list(map(run.total, names, filled([derivative.terms[n] for n in names], found)))


class _Operation:
    """A pass as the tapes see it, or as the graph does.

    A tape would pass zeros for the outputs that it has no gradient for. So each output is an
    operation of its own that sets its seed aside, and all lead to tokens, which go back once.
    """

    def __init__(self, shown: Pass, names: list[str], attach: Attach) -> None:
        self._pass, self._names, self._attach = shown, names, attach
        self._asked: Sequence[object] = ()  # the sources of the gradient that is being taken
        self._seeds: list[tuple[tf.Tensor, Gradient]] = []
        self._found: dict[str, Gradient | None] = {}
        by_owner = collections.defaultdict(list)  # a token would draw other owners' weights to it
        for name in names:
            by_owner[shown.run.owner(name)].append(name)
        self._tokens = list(map(self._token, by_owner, by_owner.values()))

    def _token(self, owner: str, names: list[str]) -> tf.Tensor:
        local = [self._pass.values[Slot(name, None, owner)] for name in names]
        sources = local if self._attach is _in_graph else [self._pass.sources[n] for n in names]
        with tf.device(owner):
            return self._attach(tf.zeros(()), sources, functools.partial(self._go_back, names))

    def output(self, traced: tf.Tensor, result: tf.Tensor, earlier: list[Output]) -> tf.Tensor:
        if not self._names:
            return result
        links = [output.shown for output in earlier] + [output.hidden for output in earlier]
        set_aside = functools.partial(self._set_aside, traced, earlier)
        return self._attach(result, [*self._tokens, *links], set_aside)

    def _set_aside(
        self, traced: tf.Tensor, earlier: list[Output], seed: Gradient
    ) -> list[Gradient | None]:
        if (asked := tf_tapes.sources_asked_for()) is not self._asked:
            self._asked, self._seeds = asked, []
        self._seeds.append((traced, seed))
        names = [output.source for output in earlier if id(output.shown) in set(map(id, asked))]
        found = dict(zip(names, self._pass.backward([(traced, seed)], names), strict=True))
        terms = [found.get(output.source) for output in earlier]
        # This output's own seed goes all the way back, so the term must go no further.
        cancelling = [None if term is None else -tf.convert_to_tensor(term) for term in terms]
        return [*(tf.zeros(()) for _ in self._tokens), *terms, *cancelling]

    def _go_back(self, own: list[str], _: Gradient) -> list[Gradient | None]:
        if self._seeds:
            pending = sorted(self._seeds, key=lambda pair: pair[0].name)
            names, self._seeds = self._wanted(set(map(id, self._asked))), []
            self._found = dict(zip(names, self._pass.backward(pending, names), strict=True))
        return [self._found.pop(name, None) for name in own]

    def _wanted(self, asked: Collection[int]) -> list[str]:
        """Return the sources whose gradients are wanted.

        A tape watches frozen weights too, whose gradients are seldom wanted.
        """
        frozen = self._pass.run.frozen if self._attach is _on_tapes else {}
        return [name for name in self._names if name not in frozen or id(frozen[name]) in asked]


def _on_tapes(tensor: tf.Tensor, inputs: list[tf.Tensor], backward: BackwardFunction) -> tf.Tensor:
    with tf_tapes.stop_recording():
        copy = tf.identity(tensor)
    tf_tapes.record_for_tapes([copy], inputs, backward)
    return copy


def _in_graph(tensor: tf.Tensor, inputs: list[tf.Tensor], backward: BackwardFunction) -> tf.Tensor:
    with tf_tapes.stop_recording():
        copy = tf.identity_n([tensor, *inputs])[0]
    tf_gradients.set_gradient(copy.op, lambda _, seed, *__: [None, *backward(seed)])
    return copy
