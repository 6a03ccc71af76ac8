"""Plan a step on paper, and estimate its memory, its traffic and its time. Nothing runs."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, tf_devices
from replicate.driver.lowered import Lowered
from replicate.emit.emitter import Computation
from replicate.estimates.footprint import ACTIVATIONS, OPTIMIZER, WEIGHTS, Footprint
from replicate.estimates.lifetimes import Holdings, Launch, Purpose, Result, Timeline
from replicate.feeding import prefetch
from replicate.ir.actions import Slot
from replicate.ir.graph import Update, Value
from replicate.ir.layout import is_gpu
from replicate.ir.parameters import item_size
from replicate.lowering.concrete_shapes import ConcreteShapes
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import slot_bytes
from replicate.parameters.owners import bytes_of
from replicate.update.apply import tensors_of

USABLE = 0.9  # of a GPU's memory, as its allocator leaves gaps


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
        self.target, host = target, target.layout.host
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
            bucket = self.program.sections.get(name, -1), self.target.owner_of(weight)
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
        held, count = self.slices.held, self.plan.layout.micro_batches
        for_rows = functools.cache(functools.partial(self._lowered.shapes, self.plan.steps))

        def shapes(part: int | None) -> ConcreteShapes:
            """A replica's slices are taken to be its first. With equal shares, so are all."""
            if part is None or not self.target.shares:
                return for_rows(max(held))
            return for_rows(held[part - part % count])

        layers = {name: self._layers.get(id(v), "") for name, v in self._variables.items()}
        return Footprint(self.program, self._executable, shapes, layers)

    def size(self, slot: Slot) -> int:
        return self._footprint.size(slot)

    @functools.cached_property
    def _timeline(self) -> Timeline:
        inputs = list(self._inputs())
        kept = [*self.plan.results, *(launch.results[0].key for launch in inputs)]
        return Timeline([*inputs, *self._footprint.launches()], self._resident(), kept)

    @functools.cached_property
    def holdings(self) -> dict[str, Holdings]:
        """Return what each device holds at its peak."""
        return self._timeline.peaks()

    @property
    def peaks(self) -> dict[str, int]:
        return {device: held.total() for device, held in self.holdings.items()}

    @functools.cached_property
    def workspaces(self) -> collections.Counter[str]:
        """Return what each device sets aside for cuDNN, besides its peak."""
        return self._footprint.workspaces()

    @property
    def _rooms(self) -> dict[str, float]:
        limits = tf_devices.memory_limits()
        return {gpu: USABLE * limits[gpu] for gpu in self.holdings if gpu in limits}

    @property
    def fullness(self) -> float:
        """Return the part of its usable memory that the fullest GPU needs. Up to 1 fits."""
        needs = collections.Counter(self.peaks) + self.workspaces
        return max((needs[gpu] / room for gpu, room in self._rooms.items()), default=0.0)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    def growth(self, fullness: float = 1.0, among: Collection[str] = ()) -> float:
        """Return the factor on the batch at which a GPU, or one `among` those, gets so full."""
        factors = (
            self._timeline.growth(gpu, fullness * room, self.workspaces[gpu])
            for gpu, room in self._rooms.items()
            if not among or gpu in among
        )
        return min(factors, default=math.inf)

    def _inputs(self) -> Iterator[Launch]:
        layout = self.plan.layout
        for tensor in self.program.trace.stand_ins.placeholders:
            size = self.size(Slot(tensor.name, None, layout.host))
            sizes = [(layout.host, size)]
            if len(layout.slices) == len(layout.devices) and prefetch.is_worthwhile(tensor, size):
                # Each GPU holds the next batch's rows too.
                pairs = zip(layout.devices, self.slices.held, strict=True)
                sizes += [(on, size * n // self.slices.rows) for on, n in pairs if is_gpu(on)]
            for i, (device, own) in enumerate(sizes):
                result = Result((tensor.name, i), own, Purpose(ACTIVATIONS), grows=True)
                yield Launch(device, [], [result])

    def _resident(self) -> dict[str, Holdings]:
        layout, template = self.plan.layout, self._template
        held = {device: Holdings() for device in ("CPU:0", layout.host, *layout.devices)}
        trained = set(map(id, template.trainable_weights))
        for variable in layer_traits.variables_of(template):
            own = held[self.target.owner_of(variable)]
            layer = self._layers.get(id(variable), "")
            own[Purpose(WEIGHTS, layer)] += bytes_of(variable)
            own[Purpose(OPTIMIZER, layer)] += self._slot_bytes(variable) * (id(variable) in trained)
        for flat in self.plan.cached:
            for device, parameter in itertools.product(flat.devices, flat.parameters):
                layer = self._layers.get(id(self._variables.get(parameter.variable)), "")
                size = parameter.elements * item_size(parameter.wire)
                held[device][Purpose(WEIGHTS, layer)] += size
        return held
