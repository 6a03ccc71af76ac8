"""The assumed speeds of machines and networks."""

import math
from typing import NamedTuple

from replicate.ir.graph import Way
from replicate.plan.cost import sums_in_shards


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


# Round figures for a server with A100s, for a workstation, and for Kaggle's machine.
NVLINK = Machine("NVLink", 25e9, 250e9, 1500e9, 100e9, 30e12, enqueue=0.1)
PCIE = Machine("PCIe", 12e9, None, 900e9, 50e9, 12e12, enqueue=0.04)
TWO_T4 = Machine("2 T4", 12e9, None, 300e9, 20e9, 6e12, enqueue=0.02)
