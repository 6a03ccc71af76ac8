"""Plan a step on paper, and estimate its memory, its traffic and its time. Nothing runs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.driver.lowered import Lowered
from replicate.emit.emitter import Computation
from replicate.estimates import lifetimes
from replicate.estimates.footprint import ACTIVATIONS, OPTIMIZER, WEIGHTS, Footprint
from replicate.estimates.lifetimes import Holdings, Purpose
from replicate.feeding import prefetch
from replicate.ir.actions import Slot
from replicate.ir.graph import Update, Value
from replicate.ir.layout import is_gpu
from replicate.ir.parameters import item_size
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import slot_bytes
from replicate.parameters.owners import bytes_of
from replicate.update.apply import tensors_of


@dataclasses.dataclass(eq=False)
class _AssumedUpdate:
    """This stands in for an optimizer, with an update for each section on each owner."""

    buckets: Sequence[tuple[int, str]]  # the section and owner of each gradient's term
    state_bytes: Mapping[tuple[int, str], int]
    compiled: bool
    inlined = False

    def steps(self, gradients: Sequence[Value]) -> dict[Update, Computation]:
        terms = collections.defaultdict(list)
        for bucket, value in zip(self.buckets, gradients, strict=True):
            terms[bucket].append(value)
        return {
            Update(bucket[1], terms[bucket], [], self.state_bytes[bucket]): self
            for bucket in sorted(terms, reverse=True)
        }

    def __call__(self, inputs: Sequence[tf.Tensor | None], label: str) -> list[tf.Tensor | None]:
        raise TypeError("A plan that was made on paper cannot run.")


class Estimate:
    """The plan of one step, for its call's target, wherever the weights are now."""

    def __init__(
        self,
        template: keras.Model,
        lowered: Lowered,
        trained: Sequence[keras.Variable],
        compiles_update: bool,
    ) -> None:
        self._template, self._slot_bytes = template, slot_bytes(template)
        self._lowered, self.slices, self.program = lowered, lowered.slices, lowered.planner.program
        target, planner, trace = lowered.target, lowered.planner, self.program.trace
        host = target.layout.host
        self._variables = {t.name: variable for variable, t in trace.variables.inputs.values()}
        whole = [*trace.stand_ins.placeholders, trace.total]
        whole += [inner for _, inner in trace.graph.captures]
        wanted, update = self.program.results, None
        read = trace.variables.inputs
        if names := [read[id(weight)][1].name for weight in trained if id(weight) in read]:
            derivative = planner.derivative(target, wanted[:1], names)
            terms = {name: tensors_of([derivative.terms[name]]) for name in names}
            update = self._update(terms, compiles_update), [*itertools.chain(*terms.values())]
            whole += derivative.seeds
        given = [Slot(tensor.name, None, host) for tensor in whole]
        given += [Slot(name, None, target.owner_of(v)) for name, v in self._variables.items()]
        each = trace.rows, trace.share, trace.first_row
        given += [Slot(t.name, part, host) for t in each for part in target.layout.slices]
        self._executable = planner.executable(target, wanted, given, first=True, update=update)
        self.plan = self._executable.plan

    def _update(self, terms: Mapping[str, list[tf.Tensor]], compiled: bool) -> _AssumedUpdate:
        buckets, state = [], collections.Counter[tuple[int, str]]()
        for name, own in terms.items():
            weight = self._variables[name]
            bucket = self.program.sections.get(name, -1), self._lowered.target.owner_of(weight)
            buckets += [bucket] * len(own)
            state[bucket] += bytes_of(weight) + self._slot_bytes(weight)
        return _AssumedUpdate(buckets, state, compiled)

    @functools.cached_property
    def _layers(self) -> dict[int, str]:
        """Return the name of the innermost layer that holds each variable, by its id."""
        layers = keras_graphs.layers_in(self._template)
        return {id(v): layer.name for layer in layers for v in layer.variables}

    @functools.cached_property
    def _footprint(self) -> Footprint:
        shapes = self._lowered.shapes(self.plan.steps, max(self.slices.held))
        layers = {name: self._layers.get(id(v), "") for name, v in self._variables.items()}
        return Footprint(self.program, self._executable, shapes, layers)

    def size(self, slot: Slot) -> int:
        return self._footprint.size(slot)

    @functools.cached_property
    def holdings(self) -> dict[str, Holdings]:
        """Return what each device holds at its peak."""
        launches = list(self._footprint.launches())
        return lifetimes.peaks(launches, self._resident(), self.plan.results)

    @property
    def peaks(self) -> dict[str, int]:
        return {device: held.total() for device, held in self.holdings.items()}

    def _resident(self) -> dict[str, Holdings]:
        layout, template = self.plan.layout, self._template
        held = {device: Holdings() for device in ("CPU:0", layout.host, *layout.devices)}
        trained = set(map(id, template.trainable_weights))
        for variable in layer_traits.variables_of(template):
            own = held[self._lowered.target.owner_of(variable)]
            layer = self._layers.get(id(variable), "")
            own[Purpose(WEIGHTS, layer)] += bytes_of(variable)
            own[Purpose(OPTIMIZER, layer)] += self._slot_bytes(variable) * (id(variable) in trained)
        for flat in self.plan.cached:
            for device, parameter in itertools.product(flat.devices, flat.parameters):
                layer = self._layers.get(id(self._variables.get(parameter.variable)), "")
                size = parameter.elements * item_size(parameter.wire)
                held[device][Purpose(WEIGHTS, layer)] += size
        for tensor in self.program.trace.stand_ins.placeholders:
            size = self.size(Slot(tensor.name, None, layout.host))
            held[layout.host][Purpose(ACTIVATIONS)] += size
            if len(layout.slices) == len(layout.devices) and prefetch.is_worthwhile(tensor, size):
                for gpu in filter(is_gpu, layout.devices):  # It holds the next batch's rows too.
                    held[gpu][Purpose(ACTIVATIONS)] += size // len(self.slices.sizes)
        return held
