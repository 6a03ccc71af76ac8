"""Describe the speeds of machines and networks, and count what a plan moves and holds."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

from replicate.ir.actions import Primitive, Slot
from replicate.ir.graph import Subgraph, Way
from replicate.ir.plans import Plan

_LEAST_SHARD = 2**15  # bytes


def sums_in_shards(workers: int, own_bytes: float) -> bool:
    """Tell whether a sum is quicker as a reduce-scatter and a gather, than as MPI's all-reduce.

    That works in pairs, so with any other count than a power of two, some send everything twice.
    With two workers both ways send the same, and the all-reduce copies more.
    """
    return (workers == 2 or workers.bit_count() > 1) and own_bytes >= workers * _LEAST_SHARD


class Network(NamedTuple):
    workers: int
    rate: float  # bytes a second, out of each worker and in
    latency: float  # seconds for a hop, however little it carries
    message: float = 0  # seconds of a worker's own time, for each message

    def round(self) -> float:
        """Return the seconds in which every worker hears a few numbers from all the others."""
        return math.ceil(math.log2(self.workers)) * (self.latency + self.message)

    def seconds(self, way: Way, own_bytes: int) -> float:
        """Return the seconds that one exchange takes. It begins with a round of headers."""
        others = self.workers - 1
        in_turn = others * (self.latency + self.message)
        if way is Way.GATHER or way is Way.STACK:
            return self.round() + in_turn + others * own_bytes / self.rate
        hops = in_turn if sums_in_shards(self.workers, own_bytes) else self.round()
        return self.round() + 2 * (hops + others * own_bytes / self.workers / self.rate)


class Machine(NamedTuple):
    """These are a machine's speeds, in bytes or multiply-adds a second."""

    name: str
    link: float  # between the host and each GPU, each way
    peer: float | None  # out of each GPU to the others, and in. None if that takes `link` too.
    memory: float
    host_memory: float
    multiply_adds: float
    network: Network | None = None
    launch: float = 5e-6  # seconds for a thread to queue a kernel or a copy
    enqueue: float = 0.0  # and this share of a kernel's own duration
    latency: float = 40e-6  # seconds until it hears that a copy has ended

    def seconds(self, multiply_adds: float, memory_bytes: float) -> float:
        return multiply_adds / self.multiply_adds + memory_bytes / self.memory


# Round figures for a server with A100s, for a workstation, and for Kaggle's machine.
NVLINK = Machine("NVLink", 25e9, 250e9, 1500e9, 100e9, 30e12, enqueue=0.1)
PCIE = Machine("PCIe", 12e9, None, 900e9, 50e9, 12e12, enqueue=0.04)
TWO_T4 = Machine("2 T4", 12e9, None, 300e9, 20e9, 6e12, enqueue=0.02)


def sized(plan: Plan, size: Callable[[Slot], int]) -> Callable[[Slot], int]:
    """Extend `size`, which knows the graph's own values, to the bytes in any slot of the plan."""
    packed = plan.packed_bytes()

    def of(slot: Slot) -> int:
        name = slot.name.rstrip("+")
        return packed[name] if name in packed else size(slot._replace(name=name))

    return of


def bytes_on_links(plan: Plan, size: Callable[[Slot], int]) -> collections.Counter[tuple[str, str]]:
    """Count the bytes that are copied, by the device that sends and the one that receives."""
    links: collections.Counter[tuple[str, str]] = collections.Counter()
    size = sized(plan, size)
    for action in plan.actions:
        for slot in action.reads if action.work is Primitive.COPY else []:
            links[slot.device, action.device] += size(slot)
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
