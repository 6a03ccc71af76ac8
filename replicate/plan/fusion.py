"""Fold packing into the compiled program beside it, which saves launches and passes over memory."""

import collections
import dataclasses
from collections.abc import Callable, Iterator

from replicate.ir.actions import Action, Repack, Slot
from replicate.ir.graph import Subgraph, Transfer, Update, Way
from replicate.ir.plans import Plan


def fused(
    plan: Plan, is_compiled: Callable[[Subgraph | Update], bool], keeps_weights: bool = False
) -> Plan:
    """Have a subgraph do its own unpacking and packing, and an update read shards directly.

    With `keeps_weights` a later plan will read the unpacked weights too.
    """
    makers = {slot: action for action in plan.actions for slot in action.writes}
    readers: dict[Slot, list[Action | None]] = collections.defaultdict(list)
    for action in plan.actions:
        for slot in action.reads:
            readers[slot].append(action)
    for slot in plan.results:
        readers[slot].append(None)
    position = {action: i for i, action in enumerate(plan.actions)}
    absorbed: set[Action] = set()

    def before(action: Action, core: Action) -> Iterator[Action]:
        for maker in dict.fromkeys(makers[slot] for slot in action.reads if slot in makers):
            later = (reader for slot in maker.writes for reader in readers[slot])
            # To unpack other subgraphs' weights too would keep equal ones from sharing a program.
            is_own = isinstance(core.work, Update) or set(maker.writes) <= set(action.reads)
            if maker not in absorbed and is_own and _leads_in(maker, core):
                if all(r is action or (r and position[r] >= position[core]) for r in later):
                    absorbed.add(maker)
                    yield from before(maker, core) if isinstance(maker.work, Transfer) else []
                    yield maker

    def behind(core: Action) -> Iterator[Action]:
        own = set(core.writes)
        for reader in dict.fromkeys(reader for slot in core.writes for reader in readers[slot]):
            if reader and isinstance(reader.work, Repack) and own.issuperset(reader.reads):
                absorbed.add(reader)
                yield reader

    def whole(core: Action, members: list[Action]) -> Action:
        made = [slot for member in members for slot in member.writes]
        read = dict.fromkeys(slot for member in members for slot in member.reads)
        reads = [slot for slot in read if makers.get(slot) not in members]
        writes = [s for s in made if not readers[s] or not set(readers[s]) <= set(members)]
        unpacked = (slot for member in members[: members.index(core)] for slot in member.writes)
        writes += [slot for slot in unpacked if keeps_weights and slot not in writes]
        return dataclasses.replace(core, reads=reads, writes=writes, members=tuple(members))

    replaced = {}
    for core in plan.actions:
        if isinstance(core.work, Subgraph | Update) and is_compiled(core.work):
            members = [*before(core, core), core, *behind(core)]
            replaced[core] = whole(core, members) if members[1:] else core
    actions = [replaced.get(action, action) for action in plan.actions if action not in absorbed]
    return dataclasses.replace(plan, actions=actions)


def _leads_in(maker: Action, core: Action) -> bool:
    work = maker.work
    if maker.device != core.device:
        return False
    if isinstance(work, Repack):  # to cut up one tensor costs a subgraph nothing
        return not work.sends and (len(maker.reads) > 1 or isinstance(core.work, Update))
    if isinstance(work, Transfer) and work.way is Way.SUM and isinstance(core.work, Update):
        return all(value.parameter for value in work.outputs)
    return False
