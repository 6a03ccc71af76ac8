"""All-gather weights to the devices, and reduce-scatter their gradients, with no link serving all.

The values are laid end to end and cut into a shard for each device. Going out, each device takes
its shard from the owners and passes it to the others. Coming back, each adds up one shard and
sends that to its owner. So every weight leaves its owner once, and every gradient enters it once.

They are plain copies. NCCL would put the same bytes on each link, take cores from the kernels, and
round a sum in 16 bits at every hop.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from replicate.ir.actions import Action, Primitive, Repack, Slot
from replicate.ir.layout import is_gpu
from replicate.ir.parameters import FlatParameter, ParameterInfo, item_size

_ALIGNMENT = 64  # elements. TensorFlow cuts a tensor there without copying it.
_LONGEST = 2**28  # elements, as some kernels index with 32 bits


def flat_parameters(
    parameters: Sequence[ParameterInfo], owners: Mapping[str, str], devices: Sequence[str]
) -> Iterator[tuple[FlatParameter, list[int]]]:
    """Yield the sets of weights that can travel together, with their positions in `parameters`."""
    order = {device: i for i, device in enumerate(devices)}
    kinds = collections.defaultdict(list)
    by_owner = _have_few_owners(parameters, owners, len(devices))
    for i, parameter in enumerate(parameters):
        # One weight of an odd size would make copies, and not views, of all that follow it.
        spare_bytes = parameter.elements * item_size(parameter.wire) % _ALIGNMENT
        is_odd = parameter.fixed and bool(spare_bytes)
        owner = by_owner and owners[parameter.weight]
        # A cached block is alone, so that plans with other sections find the same copy of it.
        alone = parameter.fixed and parameter.block
        kinds[parameter.dtype, parameter.wire, parameter.fixed, is_odd, owner, alone].append(i)
    for members in kinds.values():
        # In the devices' order, a shard tends to be on its owner already.
        members.sort(key=lambda i: order.get(owners[parameters[i].weight], -1))
        ends = itertools.accumulate(parameters[i].elements for i in members)
        for _, run in itertools.groupby(
            zip(members, ends, strict=True), lambda p: p[1] // _LONGEST
        ):
            own = [i for i, _ in run]
            where = tuple(owners[parameters[i].weight] for i in own)
            yield FlatParameter(tuple(parameters[i] for i in own), where, tuple(devices)), own


def _have_few_owners(
    parameters: Sequence[ParameterInfo], owners: Mapping[str, str], devices: int
) -> bool:
    """Tell whether a few devices own all these weights.

    Then each should deal out its own, or it would feed only some of the devices' links.
    """
    loads: dict[str, int] = collections.Counter()
    for parameter in parameters:
        loads[owners[parameter.weight]] += parameter.elements
    total = sum(loads.values())
    return 4 * len(loads) <= devices and all(4 * load >= total for load in loads.values())


class _Leg(NamedTuple):
    """A leg is the part of a shard that has one owner."""

    owner: str
    relay: str
    length: int


class Route:
    """A route holds the actions for one flat parameter.

    `name` sets its slots apart from all others.
    """

    def __init__(self, flat_parameter: FlatParameter, name: str) -> None:
        self.actions: list[Action] = []
        self._flat_parameter, self._name = flat_parameter, name
        self._made: set[Slot] = set()
        self._wire = flat_parameter.parameters[0].wire
        self._dtype = flat_parameter.parameters[0].dtype
        self._legs = list(_legs(flat_parameter))
        self._relays = list(dict.fromkeys(leg.relay for leg in self._legs))

    def all_gather(self, sources: Sequence[Slot]) -> dict[str, list[Slot]]:
        """Send the weights from their owners, and return the shards as each device has them."""
        legs: dict[_Leg, Slot] = {}
        for owner, positions in self._by_owner().items():
            own = [leg for leg in self._legs if leg.owner == owner]
            pack = Repack(self._wire, tuple((leg.length,) for leg in own), sends=not is_gpu(owner))
            made = self._add(pack, owner, [sources[i] for i in positions])
            legs.update(zip(own, made, strict=True))
        self._copy((slot, leg.relay) for leg, slot in legs.items())
        shards, devices = [], self._flat_parameter.devices
        for relay in self._relays:
            own = [leg for leg in self._legs if leg.relay == relay]
            parts = _on(relay, (legs[leg] for leg in own))
            shards += self.joined(parts, sum(leg.length for leg in own)) if parts[1:] else parts
        self._copy(itertools.product(shards, devices))
        return {device: _on(device, shards) for device in devices}

    def joined(self, parts: list[Slot], length: int) -> list[Slot]:
        return self._add(Repack(self._wire, ((length,),)), parts[0].device, parts)

    def unpacked(self, parts: list[Slot], positions: Sequence[int] | None = None) -> list[Slot]:
        parameters = self._flat_parameter.parameters
        shapes = tuple(parameters[i].shape for i in positions or range(len(parameters)))
        return self._add(Repack(self._dtype, shapes), parts[0].device, parts)

    def reduce_scatter(self, terms: Mapping[str, Sequence[Slot]]) -> list[Slot]:
        """Add up the devices' terms, and return each weight's sum on its owner."""
        legs_of = {
            relay: [leg for leg in self._legs if leg.relay == relay] for relay in self._relays
        }
        lengths = tuple((sum(leg.length for leg in own),) for own in legs_of.values())
        shards = [self._add(Repack(self._wire, lengths), on, own) for on, own in terms.items()]
        self._copy(pair for each in shards for pair in zip(each, self._relays, strict=True))
        legs: dict[_Leg, Slot] = {}
        for i, (relay, own) in enumerate(legs_of.items()):
            parts = _on(relay, (each[i] for each in shards))
            total = Repack(self._wire, tuple((leg.length,) for leg in own), adds=True)
            legs.update(zip(own, self._add(total, relay, parts), strict=True))
        self._copy((slot, leg.owner) for leg, slot in legs.items())
        sums: dict[int, Slot] = {}
        for owner, positions in self._by_owner().items():
            parts = _on(owner, (legs[leg] for leg in self._legs if leg.owner == owner))
            sums.update(zip(positions, self.unpacked(parts, positions), strict=True))
        return [sums[i] for i in sorted(sums)]

    def _by_owner(self) -> dict[str, list[int]]:
        positions = collections.defaultdict(list)
        for i, owner in enumerate(self._flat_parameter.owners):
            positions[owner].append(i)
        return positions

    def _add(self, work: Repack, device: str, reads: Sequence[Slot]) -> list[Slot]:
        name = f"{self._name}.{len(self.actions)}"
        writes = [Slot(f"{name}.{i}", None, device) for i in range(len(work.shapes))]
        self.actions.append(Action(work, device, list(reads), writes))
        self._made.update(writes)
        return writes

    def _copy(self, journeys: Iterable[tuple[Slot, str]]) -> None:
        hop = f"{self._name}.{len(self.actions)}"
        for slot, device in journeys:
            if (copy := slot._replace(device=device)) not in self._made:
                self.actions.append(Action(Primitive.COPY, device, [slot], [copy], hop=hop))
                self._made.add(copy)


def all_reduce(
    terms: Mapping[str, Sequence[Slot]],
    totals: Mapping[str, tuple[int, ...]],
    dtype: str,
    targets: Sequence[str],
    name: str,
) -> Iterator[Action]:
    """Add up small terms on every target, in one hop. All add in one order, and so agree exactly.

    The slices stand still meanwhile. `terms` has each device's, and `totals` each sum's shape.
    """
    packed = [Slot(f"{name}.{i}", None, source) for i, source in enumerate(terms)]
    pack = Repack(dtype, ((sum(map(math.prod, totals.values())),),))
    for slot, own in zip(packed, terms.values(), strict=True):
        yield Action(pack, slot.device, list(own), [slot], is_urgent=True)
    for slot, target in itertools.product(packed, targets):
        if target != slot.device:
            landed = _on(target, [slot])
            yield Action(Primitive.COPY, target, [slot], landed, hop=name, is_urgent=True)
    add = Repack(dtype, tuple(totals.values()), adds=True)
    for target in targets:
        writes = [Slot(total, None, target) for total in totals]
        yield Action(add, target, _on(target, packed), writes, is_urgent=True)


def _on(device: str, slots: Iterable[Slot]) -> list[Slot]:
    return [slot._replace(device=device) for slot in slots]


def _legs(flat_parameter: FlatParameter) -> Iterator[_Leg]:
    shard = -(-flat_parameter.elements // (len(flat_parameter.devices) * _ALIGNMENT)) * _ALIGNMENT
    start = 0
    pairs = zip(flat_parameter.owners, flat_parameter.parameters, strict=True)
    for owner, run in itertools.groupby(pairs, lambda pair: pair[0]):
        stop = start + sum(parameter.elements for _, parameter in run)
        while start < stop:
            end = min(stop, (start // shard + 1) * shard)
            yield _Leg(owner, flat_parameter.devices[start // shard], end - start)
            start = end
