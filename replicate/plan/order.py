"""Decide the order in which each copy is issued and each kernel is queued.

A GPU's copy starts only when all that was queued before it, at both ends, has run. So it hides
behind a subgraph only if it is issued before that subgraph is queued. The subgraphs set the pace,
and every other action is given a time on their clock:

- What leads to a subgraph, such as a weight, is issued as late as still lets it land in time.
- What follows from a subgraph, such as a gradient, is issued as soon as its input has landed.

The machine's speeds are unknown. The links are taken to be barely quick enough to hide their
traffic, since an order that works there loses nothing on quicker ones.
"""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from replicate.ir.actions import Action, Exchange, Primitive, Stream
from replicate.ir.graph import Site, Subgraph, Update
from replicate.ir.layout import Policy
from replicate.ir.plans import Plan
from replicate.plan.rounds import Links, Round, rounds
from replicate.plan.turns import by_priority

# The share of the forward pass, and of the backward one, for which the busiest links are busy.
_BUSY_FORWARD, _BUSY_BACKWARD = 0.9, 0.7
_INSTANT = 1e-9  # seconds. Even an empty copy cannot land at the moment that it is issued.

Edges = Mapping[Round, list[Round]]


def ordered(plan: Plan, seconds: Callable[[Subgraph], float], policy: Policy) -> Plan:
    """Return the same actions, sorted and with their `after` set. `seconds` is a rough estimate."""
    if not (policy.packs or policy.reshard_after_forward or plan.layout.micro_batches > 1):
        return plan  # devices that share memory have no streams, and nothing is held back
    timetable = _Timetable(plan, seconds, policy)
    in_order = list(timetable.in_order())
    _chain([each for each in in_order if each not in timetable.loose], timetable, policy)
    return dataclasses.replace(plan, actions=[a for each in in_order for a in each.actions])


class _Timetable:
    """A `due` time for each round. It is listed before the subgraphs that start then or later."""

    def __init__(self, plan: Plan, seconds: Callable[[Subgraph], float], policy: Policy) -> None:
        self.plan, self._policy = plan, policy
        every = rounds(plan, merges=not policy.reshard_after_forward)
        makers = {slot: each for each in every for a in each.actions for slot in a.writes}
        self._sources = {
            each: list({makers[s]: None for a in each.actions for s in a.reads if s in makers})
            for each in every
        }
        self._update_after_checks(every)
        earlier = self._with_fixed_turns()
        self._earlier = {each: earlier[each] for each in by_priority(earlier, lambda _, i: (i,))}
        self._due: dict[Round, float] = {}
        self._stop: dict[Round, float] = {}
        self._begin: dict[Round, float] = {}  # when a copy would begin, were there no streams
        self.subgraphs: dict[str, list[Round]] = {}  # by device
        self.followers: set[Round] = set()
        self.loose: set[Round] = set()  # they wait for the network, so no subgraph waits for them
        self._time_subgraphs(seconds)
        self._time_followers()
        self._time_leaders()

    def _update_after_checks(self, every: list[Round]) -> None:
        """Have each update that assigns a variable follow whatever may refuse the batch."""
        checks: dict[Round | str, Round] = {}
        for each in every:
            action = each.actions[0]
            if isinstance(action.work, Subgraph) and action.work in self.plan.checks:
                checks[action.device if each.subgraph else each] = each  # A device's keep order.
        for each in every:
            if isinstance(work := each.actions[0].work, Update) and work.assigns:
                self._sources[each] = list(dict.fromkeys([*self._sources[each], *checks.values()]))

    def _with_fixed_turns(self) -> Edges:
        """Return the rounds that must come before each round.

        A device's subgraphs keep their order. So do exchanges and whatever has an effect.
        """
        earlier, last = {}, dict[str | None, Round]()
        for each, sources in self._sources.items():
            work = each.actions[0].work
            lanes: list[str | None] = [each.actions[0].device] if each.subgraph else []
            once = isinstance(work, Subgraph) and work.group.site is not Site.SLICES
            has_effect = (
                once and isinstance(work, Subgraph) and not all(n.repeatable for n in work.nodes)
            )
            lanes += [None] if has_effect or isinstance(work, Exchange) else []
            earlier[each] = sources + [last[lane] for lane in lanes if lane in last]
            last.update(dict.fromkeys(lanes, each))
        return earlier

    def _time_subgraphs(self, seconds: Callable[[Subgraph], float]) -> None:
        """Time the subgraphs as if nothing else took any time."""
        for each, earlier in self._earlier.items():
            self._stop[each] = start = max((self._stop[e] for e in earlier), default=0.0)
            sources = self._sources[each]
            if each.subgraph:
                self._due[each], self._stop[each] = start, start + seconds(each.subgraph)
                self.subgraphs.setdefault(each.actions[0].device, []).append(each)
            elif isinstance(each.actions[0].work, Exchange) or not self.loose.isdisjoint(sources):
                self.loose.add(each)
                self.followers.add(each)
            elif any(source.subgraph or source in self.followers for source in sources):
                self.followers.add(each)

    def _running(self, each: Round, time: float) -> Iterator[Round]:
        """Yield the subgraphs that are running on the round's devices at that time."""
        for own in filter(None, map(self.subgraphs.get, each.devices)):
            position = bisect.bisect_left(own, time, key=self._due.__getitem__)
            if position and self._stop[own[position - 1]] > time:
                yield own[position - 1]

    def _durations(self, among: list[Round], backward: bool) -> dict[Round, float]:
        """Estimate how long each copy takes.

        Only packed weights and gradients take any time to speak of.
        """
        copies = [each for each in among if each.actions[0].work is Primitive.COPY]
        loads: dict[Links, int] = collections.Counter()
        for each in copies:
            loads[each.links] += each.load
        busiest = {False: 1, True: 1}  # of the host's links, and of those between GPUs
        for (to_peers, _), load in loads.items():
            busiest[to_peers] = max(busiest[to_peers], load)
        span = self._one_pass(backward) * (_BUSY_BACKWARD if backward else _BUSY_FORWARD)
        span *= not self._policy.reshard_after_forward  # Memory is short, so nothing comes early.
        return {each: _INSTANT + span * each.load / busiest[each.links[0]] for each in copies}

    def _one_pass(self, backward: bool) -> float:
        """Return the seconds for one micro-batch, on the device that takes the longest."""
        totals: dict[tuple[str, int | None], float] = collections.defaultdict(float)
        for each in itertools.chain(*self.subgraphs.values()):
            if each.subgraph and bool(each.subgraph.group.backward_of) == backward:
                (action,) = each.actions
                totals[action.device, action.part] += self._stop[each] - self._due[each]
        return max(totals.values(), default=0.0)

    def _time_followers(self) -> None:
        followers = [each for each in self._earlier if each in self.followers]
        durations = self._durations(followers, backward=True)
        ready = {subgraph: self._stop[subgraph] for subgraph in self._due}
        free: dict[Links, float] = collections.defaultdict(float)
        for each in followers:
            due = max((ready.get(source, 0.0) for source in self._sources[each]), default=0.0)
            due = self._due[each] = math.inf if each in self.loose else due
            ready[each] = max(map(self._stop.__getitem__, self._running(each, due)), default=due)
            if each in durations and each not in self.loose:
                ready[each] = max(ready[each], free[each.links]) + durations[each]
                free[each.links] = ready[each] if each.load else free[each.links]

    def _time_leaders(self) -> None:
        """Time what leads to a subgraph, from the end of the step backwards.

        Nothing is due after a round that needs it.
        """
        durations = self._durations([e for e in self._earlier if e not in self._due], False)
        later: dict[Round, list[Round]] = {each: [] for each in self._earlier}
        for each, earlier in self._earlier.items():
            for source in earlier:
                later[source].append(each)
        end = max(self._stop.values(), default=0.0)
        starts = (self._due[subgraph] for own in self.subgraphs.values() for subgraph in own)
        halfway = min(starts, key=lambda start: abs(start - end / 2), default=0.0)
        taken: dict[Links, float] = collections.defaultdict(lambda: end)
        ahead = set(itertools.chain(*self.plan.ahead.values()))

        def needed(each: Round) -> float:
            return min((self._due[reader] for reader in later[each]), default=math.inf)

        for each in by_priority(later, lambda each, position: (-needed(each), -position)):
            due, first = min(self._due.get(each, math.inf), needed(each)), each.actions[0]
            if ahead.intersection(first.writes):  # by then the weights have come
                due = halfway
            elif each in durations and all(map(self.plan.small_form, first.reads)):
                due = -math.inf
            elif each in durations:
                begin = self._begin[each] = min(due, taken[each.links]) - durations[each]
                taken[each.links] = begin if each.load else taken[each.links]
                due = min(map(self._due.__getitem__, self._running(each, begin)), default=begin)
            elif each not in self._due:
                times = (self._begin.get(reader, math.inf) for reader in later[each])
                self._begin[each] = min(times, default=math.inf)
            self._due[each] = due

    def in_order(self) -> Iterator[Round]:
        def key(each: Round, position: int) -> tuple[float, ...]:
            kind = 2 if each.subgraph else not each.actions[0].is_urgent
            return self._due[each], kind, self._begin.get(each, -math.inf), position

        return by_priority(self._earlier, key)


def _chain(in_order: list[Round], timetable: _Timetable, policy: Policy) -> None:
    """Have each action wait for the earlier ones that it would otherwise overtake and delay."""
    subgraph: dict[str, Action] = {}  # the latest, by device
    kernel: dict[str, Action] = {}
    copy: dict[Stream, Action] = {}
    sent: dict[str, Action] = {}
    # Each stream's latest copy to or from a device, since that device's last subgraph.
    in_use: dict[str, dict[Stream, Action]] = collections.defaultdict(dict)
    # Each device's last copy in an exchange that is under way, and the streams that wait for those.
    urgent: dict[str, Action] = {}
    yielding: set[Stream] = set()
    # The host cannot queue past an exchange, so a copy that is issued late still starts at once. To
    # wait for the next batch would only stop the GPUs, while the host packs it.
    has_exchanges = any(action.is_urgent for action in timetable.plan.actions)
    unawaited = set(itertools.chain(*timetable.plan.ahead.values()) if has_exchanges else ())
    for each, action in ((own, action) for own in in_order for action in own.actions):
        device, after = action.device, list[Action | None]()
        if action.is_unordered:
            pass  # No subgraph can go ahead of it.
        elif action.work is Primitive.COPY:
            source = action.issuer
            pacer = source if source in timetable.subgraphs else device
            after = [subgraph.get(pacer), copy.get(action.stream)]
            if action.is_urgent:
                urgent[source], yielding = action, set()
            elif action.stream not in yielding and urgent.keys() & action.ends:
                after += urgent.values()  # or it would take the link that those need
                yielding.add(action.stream)
            copy[action.stream] = sent[source] = action
            if policy.packs and unawaited.isdisjoint(action.writes):
                for end in action.ends:
                    in_use[end][action.stream] = action
        elif device in timetable.subgraphs:
            after, kernel[device] = [kernel.get(device)], action
            if each.subgraph:
                # It waits for what it reads anyway, and a token could lag behind the sender's next
                # launch. A small value proves nothing, as it may be sent out of turn.
                reads = {slot for slot in action.reads if not timetable.plan.small_form(slot)}
                own = in_use.pop(device, {}).items()
                after += [copy[stream] for stream, last in own if reads.isdisjoint(last.writes)]
                subgraph[device] = action
                urgent.pop(device, None)
        elif each not in timetable.followers:  # or the first pack would wait behind the last
            # The next batch must not hold up the weights, nor packed weights pile up.
            reads_ahead = not timetable.plan.ahead.keys().isdisjoint(action.reads)
            holds_back = policy.reshard_after_forward or reads_ahead
            after = [kernel.get(device), sent.get(device) if holds_back else None]
            kernel[device] = action
        action.after = tuple(dict.fromkeys(filter(None, after)))
