"""Guess how long work takes, and count what a plan moves and holds."""

import collections
from collections.abc import Callable

from replicate.ir.actions import Primitive, Slot
from replicate.ir.graph import Subgraph
from replicate.ir.plans import Plan

# Round figures for an A100. Only their ratios are used, to order a plan and to cut it.
_MULTIPLY_ADDS = 30e12  # in a second
_MEMORY, PEER_LINK, LINK = 1500e9, 250e9, 12e9  # bytes a second; the links are NVLink and PCIe
LAUNCH = 5e-6  # seconds to queue a kernel
_LEAST_SHARD = 2**15  # bytes


def sums_in_shards(workers: int, own_bytes: float) -> bool:
    """Tell whether a sum is quicker as a reduce-scatter and a gather, than as MPI's all-reduce.

    That works in pairs, so with any other count than a power of two, some send everything twice.
    With two workers both ways send the same, and the all-reduce copies more.
    """
    return (workers == 2 or workers.bit_count() > 1) and own_bytes >= workers * _LEAST_SHARD


def seconds(multiply_adds: float, memory_bytes: float) -> float:
    return multiply_adds / _MULTIPLY_ADDS + memory_bytes / _MEMORY


def sized(plan: Plan, size: Callable[[Slot], int]) -> Callable[[Slot], int]:
    """Extend `size`, which knows the graph's own values, to the bytes in any slot of the plan."""
    packed = plan.packed_bytes()
    return lambda slot: packed[slot.name] if slot.name in packed else size(slot)


def bytes_on_links(plan: Plan, size: Callable[[Slot], int]) -> collections.Counter[tuple[str, str]]:
    """Count the bytes that are copied, by the device that sends and the one that receives."""
    links: collections.Counter[tuple[str, str]] = collections.Counter()
    size = sized(plan, size)
    for copy in (action for action in plan.actions if action.work is Primitive.COPY):
        for slot in copy.reads:
            links[slot.device, copy.device] += size(slot)
    return links


def micro_batches_held(plan: Plan, device: str) -> int:
    """Count the most slices that have gone forward on the device, and have yet to go back."""
    passes = [(a.work, a.part) for a in plan.on(device) if isinstance(a.work, Subgraph)]
    waiting = collections.Counter(part for subgraph, part in passes if subgraph.group.backward_of)
    held, most = set(), 0
    for subgraph, part in passes:
        if part is not None:
            held.add(part)
            most = max(most, len(held))
            waiting[part] -= bool(subgraph.group.backward_of)
            if not waiting[part]:
                held.remove(part)
    return most
