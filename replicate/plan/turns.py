"""List the forward and backward passes in the order of 1F1B: one forward, one backward.

With one stage that is a micro-batch at a time. Only a pass whose inputs are ready gets its turn, so
the order decides speed and memory, and can neither deadlock nor change a result.
"""

import graphlib
import heapq
from collections.abc import Iterator, Sequence

from replicate.ir.graph import Site, Step, Subgraph, Transfer
from replicate.ir.layout import Layout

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

    earlier = _dependencies(steps, layout)
    tasks = list(earlier)
    rank = {task: i for i, task in enumerate(tasks)}
    sorter = graphlib.TopologicalSorter(earlier)
    sorter.prepare()
    ready: list[tuple[int, int]] = []
    while sorter.is_active():
        for task in sorter.get_ready():
            heapq.heappush(ready, (turn(*task), rank[task]))
        task = tasks[heapq.heappop(ready)[1]]
        yield task
        sorter.done(task)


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
