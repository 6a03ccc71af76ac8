"""Turn steps into each device's actions, with every copy between devices spelled out."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from replicate.ir.actions import Action, Exchange, Primitive, Repack, Slot, SlotKind
from replicate.ir.graph import Group, Move, Node, Site, Step, Subgraph, Transfer, Update, Value, Way
from replicate.ir.layout import Layout, Policy
from replicate.ir.parameters import FlatParameter
from replicate.ir.plans import Plan
from replicate.plan import detours, turns
from replicate.plan.collectives import Route, all_reduce
from replicate.plan.weight_actions import WeightActions

_FEWEST_PACKED = 3  # to pack and unpack takes two launches
_MOST_ORDERED = 4  # replicas. With more, the ops that order a sum's copies outnumber all others.


def schedule(
    steps: Sequence[Step],
    layout: Layout,
    given: Iterable[Slot],
    wanted: Sequence[Value],
    policy: Policy,
    results_on: str | None,
    updates: Sequence[Update] = (),
    next_batch: Sequence[Slot] = (),
) -> Plan:
    """Plan the steps.

    `given` holds whatever they read and do not make. A weight is given on its owner. Its gradient
    goes there too. Other results go to `results_on`, or with None stay where they are made.
    `next_batch` has the inputs that are to be split for the next step.
    """
    given = list(given)
    writer = _Writer(steps, layout, given, policy, results_on)
    for step, part in turns.in_turn(steps, layout):
        if isinstance(step, Subgraph):
            writer.compute(step, part)
        elif step.way.scatters:
            writer.scatter(step)
        else:
            writer.collect(step)
    for update in updates:
        writer.update(update)
    results = writer.deliver(wanted)
    ahead = {slot: writer.send_ahead(slot) for slot in next_batch}
    actions = list(detours.avoiding(policy.broken_links, layout.host, writer.actions))
    return Plan(layout, list(steps), actions, results, writer.weights.cached, ahead, writer.small)


def refill(flat_parameter: FlatParameter, layout: Layout, policy: Policy) -> Plan:
    """Plan the copies that fill each device's cache of a flat parameter."""
    route = Route(flat_parameter, "refill")
    pairs = zip(flat_parameter.parameters, flat_parameter.owners, strict=True)
    shards = route.all_gather([Slot(parameter.weight, None, owner) for parameter, owner in pairs])
    results = [route.joined(own, flat_parameter.elements)[0] for own in shards.values()]
    actions = detours.avoiding(policy.broken_links, layout.host, route.actions)
    return Plan(layout, [], list(actions), results)


class _Writer:
    def __init__(
        self,
        steps: Sequence[Step],
        layout: Layout,
        given: Sequence[Slot],
        policy: Policy,
        results_on: str | None,
    ) -> None:
        self.actions: list[Action] = []
        self._layout, self._policy, self._results_on = layout, policy, results_on
        # The devices that hold each slot, from the one that made it. A key names no device.
        self._holders: dict[Slot, list[str]] = collections.defaultdict(list)
        values = (value for step in steps for value in (*step.inputs, *step.outputs))
        self.small = {value.name: value.small for value in values if value.small}
        sums = (step for step in steps if isinstance(step, Transfer) and step.way is Way.SUM)
        self._summed = {value for step in sums for value in step.inputs}
        # For each value, the devices whose slices read it.
        self._readers: dict[Value, dict[str, None]] = collections.defaultdict(dict)
        for step in steps:
            if isinstance(step, Subgraph) and step.group.site is Site.SLICES:
                devices = dict.fromkeys(self._device(step.group, part) for part in layout.slices)
                for value in step.inputs:
                    self._readers[value] |= devices
        self._subtotals: dict[tuple[Value, str], Slot] = {}
        self._note(given)
        self.weights = WeightActions(self.actions, steps, layout, given, policy)

    def _add(self, action: Action) -> None:
        self.actions.append(action)
        self._note(action.writes)

    def _note(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._holders[slot._replace(device="")].append(slot.device)

    def _origin(self, value: Value, part: int | None = None) -> Slot:
        """Return the value where it was made. Work that runs once reads the first slice."""
        slot = Slot.of(value, (part or 0) if value.sliced else None, "")
        return slot._replace(device=self._holders[slot][0])

    def _device(self, group: Group, part: int | None) -> str:
        if group.site is Site.HOST:
            return group.owner or self._layout.host
        return self._layout.replicas[(part or 0) // self._layout.micro_batches][group.stage]

    def fetch(self, values: Sequence[tuple[Value, int | None]], device: str) -> list[Slot]:
        """Return the values on the device, but for those that do not travel."""
        origins = [(value.travels, self._origin(value, part)) for value, part in values]
        near = iter(self._bring([slot for travels, slot in origins if travels], device))
        return [next(near) if travels else slot for travels, slot in origins]

    def _bring(self, slots: Sequence[Slot], device: str) -> list[Slot]:
        """Copy the slots to the device, unless they are there."""
        distant: dict[tuple[str, str], dict[Slot, None]] = collections.defaultdict(dict)
        for slot in slots:
            if device not in self._holders[slot._replace(device="")]:
                small = slot.kind is not SlotKind.NEXT_BATCH and self.small.get(slot.name)
                distant[slot.device, small[1] if small else ""][slot] = None
        for (_, dtype), own in distant.items():
            if self._policy.packs and dtype not in ("", "int32") and len(own) >= _FEWEST_PACKED:
                self._copy_packed(list(own), dtype, device)
            else:
                self._copy(list(own), device)
        return [slot._replace(device=device) for slot in slots]

    def _copy(self, slots: list[Slot], device: str) -> list[Slot]:
        self._add(Action(Primitive.COPY, device, slots, [s._replace(device=device) for s in slots]))
        return self.actions[-1].writes

    def _copy_packed(self, slots: list[Slot], dtype: str, device: str) -> None:
        """Pack small values into one copy, such as the statistics of every batch norm layer."""
        shapes = tuple(self.small[slot.name][0] for slot in slots)
        flat = Slot(f"small{len(self.actions)}", None, slots[0].device)
        shape = (sum(map(math.prod, shapes)),)
        self.small[flat.name] = shape, dtype
        self._add(Action(Repack(dtype, (shape,)), flat.device, slots, [flat]))
        copies = [slot._replace(device=device) for slot in slots]
        self._add(Action(Repack(dtype, shapes), device, self._copy([flat], device), copies))

    def compute(self, subgraph: Subgraph, part: int | None) -> None:
        device = self._device(subgraph.group, part)
        near = self.weights.bring(subgraph, part, device)
        others = iter(self.fetch([(v, part) for v in subgraph.inputs if v not in near], device))
        reads = [near.get(value) or next(others) for value in subgraph.inputs]
        writes = [Slot.of(value, part, device) for value in subgraph.outputs]
        self._add(Action(subgraph, device, reads, writes, part))
        done = self.actions[-1]
        blocks = (v.name for v in subgraph.outputs if v.parameter and v.parameter.weight == v.name)
        self.weights.owners.update(dict.fromkeys(blocks, device))
        pairs, subtotals = [], []
        for value, slot in zip(subgraph.outputs, writes, strict=True):
            if value in self._summed:
                if (value, device) in self._subtotals:
                    pairs += [self._subtotals[value, device], slot]
                    slot = slot.partial()
                    subtotals.append(slot)
                self._subtotals[value, device] = slot
        if subtotals:
            self._add(Action(Primitive.ADD, device, pairs, subtotals, part))
        self.weights.finish(
            done, [v for v in subgraph.outputs if v in self._summed], self._subtotals
        )

    def update(self, update: Update) -> None:
        self.small |= {value.name: value.small for value in update.inputs if value.small}
        reads = self.fetch([(value, None) for value in update.inputs], update.device)
        writes = [Slot.of(value, None, update.device) for value in update.outputs]
        self._add(Action(update, update.device, reads, writes))

    def send_ahead(self, whole: Slot) -> list[Slot]:
        """Split an input of the next batch, and copy each slice to its replica."""
        split = Node(whole.name, [Value(whole.name)], [Value(whole.name)], move=Move(Way.SPLIT))
        parts = [whole._replace(part=part) for part in self._layout.slices]
        self._add(Action(Transfer(Way.SPLIT, [split], None), whole.device, [whole], parts))
        return [self._bring([own], self._device(Group(Site.SLICES), own.part))[0] for own in parts]

    def deliver(self, wanted: Sequence[Value]) -> list[Slot]:
        slots: dict[Value, Slot] = {}
        by_device = collections.defaultdict(list)
        for value in wanted:
            owner = self.weights.owners[value.parameter.weight] if value.parameter else None
            by_device[owner or self._results_on or self._origin(value).device].append(value)
        for device, own in by_device.items():
            slots.update(
                zip(own, self.fetch([(value, None) for value in own], device), strict=True)
            )
        return [slots[value] for value in wanted]

    def scatter(self, transfer: Transfer) -> None:
        """Cut each value where it lies, so that only its parts travel."""
        by_device = collections.defaultdict(list)
        for node in transfer.nodes:
            by_device[self._origin(node.inputs[0]).device].append(node)
        for device, nodes in by_device.items():
            own = Transfer(transfer.way, nodes, transfer.reader)
            reads = [Slot(value.name, None, device) for value in own.inputs]
            # A micro-batch's rows are copied out by themselves, so the first waits for no others.
            count = self._layout.micro_batches if transfer.way is Way.SPLIT else 1
            for parts in (self._layout.slices[first::count] for first in range(count)):
                writes = [Slot(value.name, part, device) for value in own.outputs for part in parts]
                self._add(Action(own, device, reads, writes))

    def collect(self, transfer: Transfer) -> None:
        host, clustered = self._layout.host, self._policy.clustered
        if transfer.way is Way.BROADCAST:
            reads = self.fetch([(value, None) for value in transfer.inputs], host)
            writes = [Slot(value.name, None, host) for value in transfer.outputs]
            return self._add(Action(Exchange(transfer), host, reads, writes))
        awaited = [node for node in transfer.nodes if self._is_awaited(node)]
        if awaited and self._policy.sums_in_one_hop(self._layout):
            self._all_reduce(awaited, transfer.reader)
            others = [node for node in transfer.nodes if node not in awaited]
            transfer, awaited = Transfer(transfer.way, others, transfer.reader), []
        merges = list(self._sums(transfer)) if transfer.way is Way.SUM else [self._join(transfer)]
        is_urgent = len(awaited) == len(transfer.nodes)
        for merge in merges:
            if clustered:
                merge.writes = [slot.partial() for slot in merge.writes]
            merge.is_urgent = is_urgent and not clustered
            self._add(merge)
        if clustered:
            writes = [Slot(value.name, None, host) for value in transfer.outputs]
            reads = [slot.partial() for slot in writes]
            self._add(Action(Exchange(transfer), host, reads, writes, is_urgent=is_urgent))

    def _is_awaited(self, node: Node) -> bool:
        """Tell whether it is a small sum that slices read, such as batch norm's statistics."""
        (term,), (total,) = node.inputs, node.outputs
        is_small = term.small and total.small and "float" in total.small[1] and not term.parameter
        return bool(node.move == Move(Way.SUM) and is_small and self._readers[total])

    def _all_reduce(self, nodes: list[Node], reader: Group | None) -> None:
        """Have each device send its terms to every reader, which adds them up for itself."""
        # Going back, the copies must leave before the weights' gradients are queued.
        goes_back = bool(reader and reader.backward_of)
        is_ordered = goes_back or len(self._layout.replicas) <= _MOST_ORDERED
        kinds = collections.defaultdict(list)
        for node in nodes:
            (term,), (total,) = node.inputs, node.outputs
            sources = tuple(on for on in self._layout.devices if (term, on) in self._subtotals)
            kinds[self.small[total.name][1], sources, tuple(self._readers[total])].append(node)
        for (dtype, sources, targets), own in kinds.items():
            terms = {on: [self._subtotals[node.inputs[0], on] for node in own] for on in sources}
            totals = {node.outputs[0].name: self.small[node.outputs[0].name][0] for node in own}
            name = f"sum{len(self.actions)}"
            for action in all_reduce(terms, totals, dtype, targets, name):
                action.is_unordered = action.work is Primitive.COPY and not is_ordered
                self._add(action)

    def _join(self, transfer: Transfer) -> Action:
        layout, reader = self._layout, transfer.reader
        device = layout.host
        if transfer.way is Way.GATHER and not self._policy.clustered:
            device = self._device(reader, None) if reader else self._results_on or device
        parts = [(value, part) for value in transfer.inputs for part in layout.slices]
        writes = [Slot(value.name, None, device) for value in transfer.outputs]
        return Action(transfer, device, self.fetch(parts, device), writes)

    def _sums(self, transfer: Transfer) -> Iterator[Action]:
        """Yield the sums.

        A weight's gradient is added up on its owner, unless other processes have terms too.
        """
        totals, by_place = self.weights.totals, collections.defaultdict(list)
        for node in transfer.nodes:
            (term,), device = node.inputs, self._layout.host
            if term.parameter and not self._policy.clustered:
                device = self.weights.owners[term.parameter.weight]
            by_place[device, term in totals].append(node)
        for (device, has_come), nodes in by_place.items():
            own = Transfer(Way.SUM, nodes, transfer.reader)
            if has_come:
                reads = [totals[value] for value in own.inputs]
            else:
                held = (
                    self._subtotals.get((v, on)) for v in own.inputs for on in self._layout.devices
                )
                reads = self._bring(list(filter(None, held)), device)
            yield Action(own, device, reads, [Slot(v.name, None, device) for v in own.outputs])
