"""A gradient tape that remembers devices.

TensorFlow's tape runs the whole backward pass on one device. This one records units of
work, each with its device and its own way back, and appears to the caller's tape as one
operation. Its backward pass is recorded in the same way, which gives higher derivatives.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from replicate import private
from replicate.runtime.gradients import add_up
from replicate.runtime.recorder import Gradients, Recorder
from replicate.runtime.values import map_tensors, tensors_in


@dataclasses.dataclass(frozen=True)
class Place:
    device: str
    label: str = "host"
    queued: bool = False  # the device takes such work one unit at a time

    @contextlib.contextmanager
    def entered(self, last_on: dict[str, Any]) -> Iterator[list[Any]]:
        """Run here. The next queued work on the device waits for what is put in the list."""
        waits = self.queued and not tf.executing_eagerly()
        earlier = [last_on[self.device]] if waits and self.device in last_on else []
        results: list[Any] = []
        with tf.device(self.device), tf.name_scope(self.label), tf.control_dependencies(earlier):
            yield results
            if waits:
                # To wait for a function call itself is to wait only for its side effects.
                with private.stop_recording():
                    last_on[self.device] = tf.group(list(map(tf.identity, tensors_in(results))))


@dataclasses.dataclass
class Work:
    place: Place
    inputs: list[Any]
    outputs: list[Any]
    backward: Callable[[Gradients], Gradients]
    tape: Recorder | None = None  # the persistent tape that `backward` reads, if any
    # Works of one turn are independent, and go backward in the order they went forward.
    turn: int = 0


def differentiable(structure: Any) -> list[Any]:
    found = (t for t in tensors_in(structure) if t.dtype.is_floating or t.dtype.is_complex)
    return list({id(tensor): tensor for tensor in found}.values())


class PlacedTape:
    def __init__(self, host: str) -> None:
        self.host = Place(host)
        self.last_on: dict[str, Any] = {}
        self._works: list[Work] = []
        self._turn = 0
        self._watched: dict[int, Any] = {}
        # The caller's tensors, each with what stands for it on this tape.
        self._sources: list[tuple[Any, Any]] = []

    def take(self, structure: Any) -> Any:
        """Bring in the caller's values. Their tapes do not see what happens to the result."""

        def alias(tensor: Any) -> Any:
            if not private.is_recorded([tensor]):
                return tensor
            with private.stop_recording(), tf.device(self.host.device):
                hidden = tf.identity(tensor)
            self._add_source(tensor, hidden)
            return hidden

        return map_tensors(alias, structure, expand_composites=True)

    def _add_source(self, outer: Any, inner: Any) -> None:
        self._sources.append((outer, inner))
        self._watched[id(inner)] = inner

    def watched_in(self, structure: Any) -> list[Any]:
        return [tensor for tensor in differentiable(structure) if id(tensor) in self._watched]

    def next_turn(self) -> None:
        self._turn += 1

    def run(
        self,
        place: Place,
        function: Callable[[], Any],
        inputs: Any,
        adjust: Callable[[list[Any], Gradients], Gradients] = lambda _, gradients: gradients,
        has_weights: bool = False,
    ) -> Any:
        """Run `function`, which computes from `inputs`, under a tape of its own."""
        sources = self.watched_in(inputs)
        # A persistent tape sends a loop's activations through the default device. Once weights
        # have been read, all the caller's tapes have shown whether they need one.
        once = has_weights and self._is_differentiated_once()
        with place.entered(self.last_on) as done, Recorder(persistent=not once) as tape:
            tape.follow(sources)
            result = function()
            done.append(result)
        # Variables that were read directly, not through `inputs`.
        for variable in tape.watched_variables():
            if id(variable) not in self._watched:
                with tf.device(self.host.device):
                    self._add_source(variable.read_value(), variable)
            sources.append(variable)
            if once and not self._is_differentiated_once():
                raise ValueError(
                    f"A second tape watches '{variable.name}', a raw `tf.Variable`, and none of "
                    "the model's weights or inputs. Create the variable with `add_weight`."
                )
        given = set(map(id, tensors_in(inputs)))
        outputs = [tensor for tensor in differentiable(result) if id(tensor) not in given]

        def backward(seeds: Gradients) -> Gradients:
            return adjust(sources, tape.gradients(outputs, sources, seeds))

        self.record(Work(place, sources, outputs, backward, None if once else tape))
        return result

    def _is_differentiated_once(self) -> bool:
        return private.is_differentiated_once([outer for outer, _ in self._sources])

    def on_host(self, function: Callable[[], Any], inputs: Any) -> Any:
        self.next_turn()
        if self.watched_in(inputs):
            return self.run(self.host, function, inputs)
        with self.host.entered(self.last_on):
            return function()

    def record(self, work: Work) -> None:
        if work.inputs:
            self._works.append(dataclasses.replace(work, turn=self._turn))
            self._watched.update((id(tensor), tensor) for tensor in work.outputs)

    def give(self, structure: Any) -> Any:
        """Hand results to the caller, whose tapes can differentiate them."""
        outer = [tensor for tensor, _ in self._sources]
        if not self.watched_in(structure) or not private.is_recorded(outer):
            return structure
        # A tape would pass zeros for the outputs that it has no gradient for. So each output
        # is an operation of its own that sets its gradient aside, and all lead to one token.
        seeds: list[tuple[Any, Any]] = []
        inner = [tensor for _, tensor in self._sources]
        snapshot = self._fork()

        def backward(_: Any) -> Gradients:
            pending, seeds[:] = seeds[:], []
            return snapshot._backward(pending, inner, outer)

        with tf.device(self.host.device):
            token = tf.identity(0.0)
        private.record_operation([token], outer, backward)

        def expose(tensor: Any) -> Any:
            if id(tensor) not in self._watched:
                return tensor
            with private.stop_recording(), tf.device(self.host.device):
                exposed = tf.identity(tensor)

            def set_aside(seed: Any) -> Gradients:
                seeds.append((tensor, seed))
                return [token]

            private.record_operation([exposed], [token], set_aside)
            return exposed

        return map_tensors(expose, structure, expand_composites=True)

    def _fork(self) -> "PlacedTape":
        fork = PlacedTape(self.host.device)
        fork._works, fork._turn = self._works[:], self._turn
        fork._watched, fork._sources = dict(self._watched), self._sources[:]
        fork.last_on = dict(self.last_on)
        return fork

    def _backward(self, seeds: list[Any], inner: list[Any], outer: list[Any]) -> Gradients:
        again = private.is_recorded(outer + tensors_in([seed for _, seed in seeds]))
        run = _Backward(self._fork(), again)
        for tensor, seed in seeds:
            run.add(tensor, run.tape.take(seed) if again else seed, self.host)
        for work in sorted(self._works, key=lambda work: -work.turn):
            run.undo(work)
        totals = [run.total(tensor, self.host) for tensor in inner]
        return run.tape.give(totals) if again else totals


class _Backward:
    """One backward pass. With `recorded`, it goes on `tape` for a further derivative."""

    def __init__(self, tape: PlacedTape, recorded: bool) -> None:
        self.tape = tape
        self._recorded = recorded
        self._parts: dict[int, list[tuple[Place, Any]]] = {}

    def add(self, tensor: Any, gradient: Any, place: Place) -> None:
        parts = self._parts.setdefault(id(tensor), [])
        # Add on the spot, so that a device holds one gradient and sends one.
        for i, (where, earlier) in enumerate(parts):
            dense = isinstance(earlier, tf.Tensor) and isinstance(gradient, tf.Tensor)
            if dense and where.device == place.device:
                parts[i] = place, self._sum([earlier, gradient], place)
                return
        parts.append((place, gradient))

    def total(self, tensor: Any, place: Place) -> Any:
        return self._sum([part for _, part in self._parts.pop(id(tensor), [])], place)

    def _sum(self, parts: list[Any], place: Place) -> Any:
        if len(parts) < 2:
            return add_up(parts)
        if self._recorded:
            self.tape.next_turn()
            return self.tape.run(Place(place.device, place.label), lambda: add_up(parts), parts)
        with tf.device(place.device):
            return add_up(parts)

    def undo(self, work: Work) -> None:
        seeds = [self.total(tensor, work.place) for tensor in work.outputs]
        if all(seed is None for seed in seeds):
            return
        with work.place.entered(self.tape.last_on) as done:
            gradients = self._recording(work, seeds) if self._recorded else work.backward(seeds)
            done.append(gradients)
        for tensor, gradient in zip(work.inputs, gradients, strict=True):
            if gradient is not None:
                self.add(tensor, gradient, work.place)

    def _recording(self, work: Work, seeds: Gradients) -> Gradients:
        inputs = list({id(t): t for t in work.inputs + self.tape.watched_in(seeds)}.values())
        tape = work.tape
        if tape is None:
            with Recorder(persistent=True) as tape:
                pass
        with private.recording_on(tape):
            tape.follow(inputs)
            gradients = work.backward(seeds)
        given = set(map(id, tensors_in(seeds)))
        outputs = [tensor for tensor in differentiable(gradients) if id(tensor) not in given]
        self.tape.next_turn()
        backward = functools.partial(tape.gradients, outputs, inputs)
        self.tape.record(Work(work.place, inputs, outputs, backward, tape))
        return gradients
