"""Say which devices a step runs on, and how weights travel to them."""

import dataclasses
from typing import NamedTuple

from replicate.util.shortcuts import Shortcut

Link = tuple[str, str]  # the device that sends, and the one that receives
_MOST_IN_ONE_HOP = 8  # replicas. Each sends to all the others, so more would wait for the driver.


@dataclasses.dataclass(frozen=True)
class Layout:
    """A layout says where one process computes: `replicas[r][s]` runs stage `s` of replica `r`."""

    host: str
    replicas: tuple[tuple[str, ...], ...]
    micro_batches: int = 1

    @property
    def devices(self) -> list[str]:
        return [device for stages in self.replicas for device in stages]

    @property
    def stages(self) -> int:
        return len(self.replicas[0])

    @property
    def slices(self) -> range:
        """Number the slices replica by replica, and within each replica by micro-batch."""
        return range(len(self.replicas) * self.micro_batches)


class Policy(NamedTuple):
    """A policy says how weights and gradients travel."""

    packs: bool = False  # False where the devices share the host's memory
    reshard_after_forward: bool = False  # a device holds a weight only while a subgraph uses it
    clustered: bool = False  # sums and gathers meet other processes' on the host
    broken_links: frozenset[Link] = frozenset()  # copies go through the host instead
    disabled: frozenset[Shortcut] = frozenset()

    def uses(self, shortcut: Shortcut) -> bool:
        return shortcut not in self.disabled

    def sums_in_one_hop(self, layout: Layout) -> bool:
        """Tell whether the replicas send their small sums straight to each other."""
        has_peers = self.uses(Shortcut.PEER_SUMS) and not self.clustered and not self.broken_links
        return has_peers and 1 < len(layout.replicas) <= _MOST_IN_ONE_HOP


def is_gpu(device: str) -> bool:
    return device.startswith("GPU")
