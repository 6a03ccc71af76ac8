"""Send through the host whatever would cross a broken link."""

from collections.abc import Collection, Iterable, Iterator

from replicate.ir.actions import Action, Primitive, Slot
from replicate.ir.layout import Link


def avoiding(links: Collection[Link], host: str, actions: Iterable[Action]) -> Iterator[Action]:
    """Yield the actions, with two copies in place of each that would use one of these links.

    A shard of weights that the host has packed is not sent back to it.
    """
    held: set[Slot] = set()
    for action in actions:
        if action.work is Primitive.COPY and action.ends in links:
            there = [slot._replace(device=host) for slot in action.reads]
            if missing := [slot for slot in action.reads if slot._replace(device=host) not in held]:
                landed = [slot._replace(device=host) for slot in missing]
                hop = action.hop and f"{action.hop}.detour"
                yield Action(Primitive.COPY, host, missing, landed, hop=hop, is_detour=True)
                held.update(landed)
            action = Action(Primitive.COPY, action.device, there, action.writes, hop=action.hop)
        yield action
        held.update(action.writes)
