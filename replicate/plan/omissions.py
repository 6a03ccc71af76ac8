"""Leave part of the work out of a plan, so that the part can be timed by the difference.

Such a plan computes nonsense, and serves only to be timed.
"""

import dataclasses
import enum

from replicate.ir.actions import Action, Exchange, Primitive, Repack, Slot
from replicate.ir.graph import Update
from replicate.ir.plans import Plan


class Omit(enum.Flag):
    NOTHING = 0
    UPDATE = enum.auto()  # with the host's packing, which the same memory limits
    COPIES = enum.auto()  # of weights and gradients, over the links and the network
    EXCHANGES = enum.auto()  # only the sums that the slices stand still for, as in batch norm


def without(plan: Plan, omit: Omit) -> Plan:
    """Return the plan with zeros in place of what the omitted actions would have made."""
    forms: dict[str, tuple[str, tuple[int, ...]]] = {}  # the types and shapes of packed slots
    twins: dict[Action, Action] = {}
    real: set[Slot] = set()
    unread: dict[Slot, None] = {}
    lost: set[Slot] = set()  # what an update would have made, and the copies of that
    for action in plan.unfused():
        if isinstance(work := action.work, Repack):
            shapes = zip(action.writes, work.shapes, strict=True)
            forms |= {slot.name: (work.dtype, shape) for slot, shape in shapes}
    for action in plan.actions:
        twin = dataclasses.replace(
            action, after=tuple(twins[a] for a in action.after if a in twins)
        )
        if isinstance(action.work, Exchange):
            for slot, value in zip(action.writes, action.work.transfer.outputs, strict=True):
                if value.parameter:
                    forms[slot.name] = value.parameter.dtype, value.parameter.shape
        if action.is_urgent and not isinstance(action.work, Primitive | Repack):
            forms |= {slot.name: plan.small[slot.name][::-1] for slot in action.writes}
        own = [forms.get(slot.name) for slot in action.writes]
        is_update = isinstance(action.work, Update) and Omit.UPDATE in omit
        if is_update or not lost.isdisjoint(action.reads):
            lost.update(action.writes)
        elif not _is_omitted(action, plan, omit):
            twins[action] = twin
            real.update(action.writes)
        elif len(dtypes := {form and form[0] for form in own}) == 1 and (dtype := dtypes.pop()):
            blank = Repack(dtype, tuple(form[1] for form in own if form))
            twins[action] = Action(blank, action.device, [], action.writes, after=twin.after)
        else:
            twins[action] = twin
        if twins.get(action) is not twin:  # It is gone, or has become a blank.
            unread |= {slot: None for slot in action.reads if slot in real}
    return dataclasses.replace(plan, actions=list(twins.values()), unread=list(unread))


def _is_omitted(action: Action, plan: Plan, omit: Omit) -> bool:
    work = action.work
    if isinstance(work, Repack):
        on_host = action.device not in plan.layout.devices
        is_small = all(map(plan.small_form, action.writes))
        return on_host and not is_small and Omit.UPDATE in omit
    if action.is_urgent:
        return bool(omit & (Omit.COPIES | Omit.EXCHANGES))
    return Omit.COPIES in omit and bool(action.hop or isinstance(work, Exchange))
