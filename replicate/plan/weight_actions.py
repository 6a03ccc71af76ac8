"""All-gather each subgraph's weights, and reduce-scatter its gradients. `order` says when."""

import collections
import itertools
from collections.abc import Hashable, Sequence

from replicate.ir.actions import Action, Primitive, Slot, SlotKind
from replicate.ir.graph import Site, Step, Subgraph, Transfer, Value, Way
from replicate.ir.layout import Layout, Policy
from replicate.ir.parameters import FlatParameter, ParameterInfo
from replicate.plan.collectives import Route, flat_parameters

Turn = tuple[Hashable, int]  # one or more subgraphs, on one micro-batch of every replica


class WeightActions:
    """This adds the weights' and gradients' copies to `actions`, between the subgraphs."""

    def __init__(
        self,
        actions: list[Action],
        steps: Sequence[Step],
        layout: Layout,
        given: Sequence[Slot],
        policy: Policy,
    ) -> None:
        self._actions, self._layout, self._policy = actions, layout, policy
        self.owners = {s.name: s.device for s in reversed(given) if s.kind is SlotKind.VALUE}
        self.cached: dict[FlatParameter, list[Slot]] = {}
        self.totals: dict[Value, Slot] = {}  # of the terms that have reached their owners
        self._near = set(given)  # a backward pass finds what its forward pass fetched
        self._numbers: dict[Turn, int] = {}
        self._done: dict[Turn, int] = collections.Counter()
        self._terms: dict[tuple[Turn, str], dict[Value, Slot]] = collections.defaultdict(dict)
        self._names = (f"flat{i}" for i in itertools.count())
        subgraphs = [step for step in steps if isinstance(step, Subgraph)]
        self._read: dict[Hashable, dict[Value, None]] = collections.defaultdict(dict)
        for subgraph in subgraphs:
            self._read[subgraph.group.share] |= {v: None for v in subgraph.inputs if v.parameter}
        # Subgraphs reduce their gradients together if one transfer adds them all up.
        sums = (step for step in steps if isinstance(step, Transfer) and step.way is Way.SUM)
        summed_by = {value: step for step in sums for value in step.inputs if value.parameter}
        self._partners: dict[Subgraph, Hashable] = {}
        for subgraph in subgraphs:
            own = frozenset(summed_by[value] for value in subgraph.outputs if value in summed_by)
            self._partners[subgraph] = (subgraph.group.share, own) if own else subgraph
        self._counts = collections.Counter(self._partners.values())

    def _turn(self, subgraphs: Hashable, part: int | None) -> Turn:
        return subgraphs, (part or 0) % self._layout.micro_batches

    def _devices(self, subgraph: Subgraph) -> list[str]:
        replicas = self._layout.replicas[: None if subgraph.group.site is Site.SLICES else 1]
        return [stages[subgraph.group.stage] for stages in replicas]

    def _travelling(
        self, values: Sequence[Value], subgraph: Subgraph
    ) -> dict[Value, ParameterInfo]:
        if not self._policy.packs or subgraph.group.site is Site.HOST:
            return {}
        devices = self._devices(subgraph)
        return {
            v: v.parameter
            for v in values
            if v.parameter and [self.owners[v.parameter.weight]] != devices
        }

    def bring(self, subgraph: Subgraph, part: int | None, device: str) -> dict[Value, Slot]:
        """Return the subgraph's weights on the device.

        The first replica to ask gathers them for all, with the rest of their section's.
        """
        turn = self._numbers.setdefault(self._turn(subgraph, part), len(self._numbers))

        def near(weight: Value, on: str) -> Slot:
            own_turn = turn if self._policy.reshard_after_forward else 0
            return Slot(weight.name, None, on, SlotKind.GATHERED, own_turn)

        wanted = list(subgraph.inputs)
        if not self._policy.reshard_after_forward:
            wanted += [v for v in self._read[subgraph.group.share] if v.name in self.owners]
        parameters = self._travelling(wanted, subgraph)
        weights = [v for v, parameter in parameters.items() if parameter.weight == v.name]
        own_weights = [value for value in weights if value in subgraph.inputs]
        weights = weights if own_weights else []
        devices = self._devices(subgraph)
        missing = [v for v in weights if any(near(v, on) not in self._near for on in devices)]
        for flat_parameter, own in flat_parameters(
            [parameters[value] for value in missing], self.owners, devices
        ):
            route, values = Route(flat_parameter, next(self._names)), [missing[i] for i in own]
            if flat_parameter.parameters[0].fixed and not self._policy.reshard_after_forward:
                self.cached[flat_parameter] = [Slot(next(self._names), None, on) for on in devices]
                parts = {slot.device: [slot] for slot in self.cached[flat_parameter]}
            else:
                sources = [Slot(v.name, None, self.owners[v.name]) for v in values]
                parts = route.all_gather(sources)
            for on in devices:
                # A device that has some already, for work that ran once, keeps those.
                route.unpacked(parts[on])
                made = route.actions[-1].writes
                for i, slot in enumerate(near(value, on) for value in values):
                    made[i] = made[i] if slot in self._near else slot
                self._near.update(made)
            self._actions += route.actions
        return {value: near(value, device) for value in own_weights}

    def finish(
        self, action: Action, summed: Sequence[Value], subtotals: dict[tuple[Value, str], Slot]
    ) -> None:
        """Reduce the gradients that a subgraph has finished, and take them out of `subtotals`."""
        subgraph = action.work
        assert isinstance(subgraph, Subgraph)
        if subgraph.group.site is Site.HOST:
            return
        turn, devices = self._turn(self._partners[subgraph], action.part), self._devices(subgraph)
        is_last = self._policy.reshard_after_forward or turn[1] == self._layout.micro_batches - 1
        terms = self._terms[turn, action.device]
        for value in self._travelling(summed if is_last else [], subgraph):
            terms[value] = subtotals.pop((value, action.device))
        self._done[turn] += 1
        if self._done[turn] < len(devices) * self._counts[turn[0]]:
            return
        parameters = self._travelling(list(terms), subgraph)
        owners, values, relays = self.owners, list(parameters), devices
        if self._policy.clustered:
            owners = dict.fromkeys(owners, self._layout.host)
            # A hop between two GPUs saves the host little, and holds each sum back by a section.
            relays = [self._layout.host] if len(devices) == 2 else devices
        for flat_parameter, own in flat_parameters(list(parameters.values()), owners, relays):
            route = Route(flat_parameter, next(self._names))
            sums = route.reduce_scatter(
                {on: [self._terms[turn, on][values[i]] for i in own] for on in devices}
            )
            self._actions += route.actions
            self._accumulate(dict(zip((values[i] for i in own), sums, strict=True)))

    def _accumulate(self, sums: dict[Value, Slot]) -> None:
        for owner in dict.fromkeys(slot.device for slot in sums.values()):
            again = [v for v, slot in sums.items() if slot.device == owner and v in self.totals]
            pairs = [slot for value in again for slot in (self.totals[value], sums[value])]
            sums |= {value: sums[value].partial() for value in again}
            if again:
                self._actions.append(Action(Primitive.ADD, owner, pairs, [sums[v] for v in again]))
        self.totals |= sums
