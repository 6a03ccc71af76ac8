"""List the forward and backward passes in the order of 1F1B: one forward, one backward.

With one stage that is a micro-batch at a time. Only a pass whose inputs are ready gets its turn, so
the order decides speed and memory, and can neither deadlock nor change a result.
"""

import graphlib
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from replicate.ir.graph import Site, Step, Subgraph, Transfer
from replicate.ir.layout import Layout

T = TypeVar("T")
Task = tuple[Step, int | None]  # a step, on one slice or once


def in_turn(steps: Sequence[Step], layout: Layout) -> Iterator[Task]:
    """Yield, of the tasks that are ready, always the one whose turn comes first."""

    def turn(step: Step, part: int | None) -> int:
        if part is None or isinstance(step, Transfer):
            return -1
        # In a full pipeline a micro-batch enters on every second turn, and moves a stage a turn.
        group, enters = step.group, 2 * (part % layout.micro_batches)
        moves = 2 * layout.stages - 1 - group.stage if group.backward_of else group.stage
        # Weights' gradients fill a wait: a stage's after its turn, and any other's for an exchange.
        return 2 * (enters + moves) + group.for_weights * (1 if layout.stages > 1 else -1)

    return by_priority(_dependencies(steps, layout), lambda task, _: (turn(*task),))


def by_priority(
    first: Mapping[T, list[T]], key: Callable[[T, int], tuple[float, ...]]
) -> Iterator[T]:
    """Yield each item after those that come `first`, and otherwise by its key and its position."""
    every, sorter = list(first), graphlib.TopologicalSorter(first)
    positions = {each: position for position, each in enumerate(every)}
    ready: list[tuple[tuple[float, ...], int]] = []
    sorter.prepare()
    while sorter.is_active():
        for each in sorter.get_ready():
            heapq.heappush(ready, (key(each, positions[each]), positions[each]))
        each = every[heapq.heappop(ready)[1]]
        yield each
        sorter.done(each)


def _dependencies(steps: Sequence[Step], layout: Layout) -> dict[Task, list[Task]]:
    def parts(step: Step) -> Sequence[int | None]:
        sliced = isinstance(step, Subgraph) and step.group.site is Site.SLICES
        return layout.slices if sliced else [None]

    makers = {value: step for step in steps for value in step.outputs}
    earlier: dict[Task, list[Task]] = {}
    collective: list[Step] = []
    for step in steps:
        sources = list(dict.fromkeys(makers[value] for value in step.inputs if value in makers))
        # Processes differ in their devices, and must still meet in one order.
        if isinstance(step, Transfer) and not step.way.scatters:
            sources, collective = sources + collective, [step]
        for part in parts(step):
            earlier[step, part] = [
                (source, other)
                for source in sources
                for other in (
                    [part] if part is not None and part in parts(source) else parts(source)
                )
            ]
    return earlier
