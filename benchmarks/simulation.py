"""Estimate a plan's time by playing it through, under the rules of TensorFlow's streams.

A kernel is done once it is queued. A copy starts when its stream is free, and when all that was
queued before it has run on the GPUs at its ends. Each device, and each direction of a link,
serves one thing at a time.
"""

import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.machines import Machine
from replicate.ir.actions import Action, Exchange, Primitive, Repack, Slot, Stream
from replicate.ir.graph import Subgraph, Transfer, Update
from replicate.ir.layout import is_gpu
from replicate.ir.plans import Plan
from replicate.plan.cost import sized

_EXCHANGE_PASSES = 8  # reads and writes, as a sum is packed, sent, added up and sent again


class Busy(NamedTuple):
    port: str  # a device's arithmetic, or one direction of a link
    start: float
    stop: float


def timeline(
    plan: Plan, machine: Machine, size: Callable[[Slot], int], seconds: Callable[[Action], float]
) -> list[Busy]:
    """Return what is busy when.

    `seconds` is for a subgraph's own arithmetic, and everything else is charged by its bytes.
    """
    return _Simulation(plan, machine, sized(plan, size), seconds).run()


def step_seconds(
    plan: Plan, machine: Machine, size: Callable[[Slot], int], seconds: Callable[[Action], float]
) -> float:
    return max(span.stop for span in timeline(plan, machine, size, seconds))


def memory_traffic(action: Action, size: Callable[[Slot], int]) -> int:
    """Return the bytes that a kernel reads and writes, apart from a subgraph's own arithmetic."""
    work, read = action.work, action.reads
    if isinstance(work, Update):
        return 2 * work.state_bytes + sum(map(size, read))
    if isinstance(work, Subgraph):
        packing = (member for member in action.members if member.work is not work)
        return sum(memory_traffic(member, size) for member in packing)
    if isinstance(work, Exchange):
        return _EXCHANGE_PASSES * sum(map(size, read))
    given, made = sum(map(size, read)), sum(map(size, action.writes))
    if isinstance(work, Transfer) and work.way.scatters:  # it reads only the rows that it takes
        return 2 * made
    if isinstance(work, Repack):  # the parts of one tensor share its memory
        is_view = len(read) == 1 and not work.sends and given == made
    else:  # and so does a sum of one term
        is_view = isinstance(work, Transfer) and len(read) == len(action.writes)
    return 0 if is_view else given + made


class _Copy(NamedTuple):
    action: Action
    slot: Slot
    queues_end: float  # of the GPUs at its ends, when it was issued


class _Simulation:
    def __init__(
        self,
        plan: Plan,
        machine: Machine,
        size: Callable[[Slot], int],
        seconds: Callable[[Action], float],
    ) -> None:
        self._plan, self._machine, self._size, self._seconds = plan, machine, size, seconds
        self._now, self._spans, self._serials = 0.0, list[Busy](), itertools.count()
        self._events: list[tuple[float, int, functools.partial[None]]] = []
        self._free: dict[str, float] = collections.defaultdict(float)
        self._streams: dict[Stream, collections.deque[_Copy]] = {}
        # An action waits for slots to be written, and for other actions to be issued.
        self._waiters: dict[Slot | Action, list[Action]] = collections.defaultdict(list)
        self._missing: dict[Action, int] = {}
        made = {slot for action in plan.actions for slot in action.writes}
        for action in plan.actions:
            awaited = made.intersection(action.reads).union(action.after)
            self._missing[action] = len(awaited)
            for each in awaited:
                self._waiters[each].append(action)

    def run(self) -> list[Busy]:
        for action in self._plan.actions:
            if not self._missing[action]:
                self._start(action)
        while self._events:
            self._now, _, call = heapq.heappop(self._events)
            call()
        return self._spans

    def _at(self, time: float, call: Callable[..., None], *arguments: object) -> None:
        event = max(time, self._now), next(self._serials), functools.partial(call, *arguments)
        heapq.heappush(self._events, event)

    def _book(self, port: str, duration: float) -> float:
        if not duration:
            return self._now
        start = max(self._now, self._free[port])
        self._free[port] = start + duration
        self._spans.append(Busy(port, start, start + duration))
        return start + duration

    def _done(self, *reached: Slot | Action) -> None:
        for action in itertools.chain(*(self._waiters.pop(each, []) for each in reached)):
            self._missing[action] -= 1
            if not self._missing[action]:
                self._start(action)

    def _start(self, action: Action) -> None:
        launch = self._machine.launch if is_gpu(action.issuer) else 0.0
        if action.work is Primitive.COPY:
            self._at(self._now + launch, self._issue, action)
        else:
            rate = self._machine.memory if is_gpu(action.device) else self._machine.host_memory
            duration = memory_traffic(action, self._size) / rate
            duration += self._seconds(action) if isinstance(action.work, Subgraph) else 0
            self._at(self._now + launch * bool(duration), self._queue, action, duration)

    def _queue(self, action: Action, duration: float) -> None:
        end, network = self._book(action.device, duration), self._machine.network
        if is_gpu(action.device):
            end = self._now + self._machine.enqueue * duration
        if isinstance(action.work, Exchange) and network:
            count = sum(map(self._size, action.reads))
            end = max(end, self._book("network", network.seconds(action.work.transfer.way, count)))
        self._at(end, self._done, action, *action.writes)

    def _issue(self, action: Action) -> None:
        queues_end = max((self._free[end] for end in action.ends if is_gpu(end)), default=0.0)
        waiting = self._streams.setdefault(action.stream, collections.deque())
        if not waiting:
            self._at(queues_end, self._move, action.stream)
        waiting.extend(_Copy(action, slot, queues_end) for slot in action.writes)
        self._done(action)

    def _move(self, stream: Stream) -> None:
        copy = self._streams[stream][0]
        end = max(itertools.starmap(self._book, self._ports(copy)))
        self._at(end + self._machine.latency, self._done, copy.slot)
        self._at(end, self._next, stream)

    def _next(self, stream: Stream) -> None:
        self._streams[stream].popleft()
        if self._streams[stream]:
            self._at(self._streams[stream][0].queues_end, self._move, stream)

    def _ports(self, copy: _Copy) -> Iterator[tuple[str, float]]:
        machine, count = self._machine, self._size(copy.slot)
        peer = machine.peer if copy.action.stream.to_peers else None
        for end, way in zip(copy.action.ends, ("out", "in"), strict=True):
            if is_gpu(end):
                yield f"{end} {'peer' if peer else 'link'} {way}", count / (peer or machine.link)
            else:
                yield end, count / machine.host_memory
