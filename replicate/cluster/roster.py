"""Keep, on the chief, what each worker last said of itself, and sum that up for all of them."""

import dataclasses
import threading
import time


@dataclasses.dataclass
class Heartbeat:
    """A worker reports this to the chief, several times a second."""

    begun: int = 0  # exchanges
    done: int = 0
    offers: list[dict[str, str]] = dataclasses.field(default_factory=list)  # one for each round
    awaits_offers: bool = False
    saves: dict[str, str] = dataclasses.field(default_factory=dict)  # each with its error, if any
    has_left: bool = False
    has_failed: bool = False
    blames: list[int] = dataclasses.field(default_factory=list)  # the workers that it has lost


@dataclasses.dataclass
class News:
    """The chief answers each heartbeat with this. Workers are given by their indices."""

    absent: list[int]  # They have not joined yet.
    chief: Heartbeat = dataclasses.field(default_factory=Heartbeat)
    dead: list[int] = dataclasses.field(default_factory=list)
    silent: list[int] = dataclasses.field(default_factory=list)
    left: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # after so many exchanges
    least_done: int = 0  # among those that are still at work
    round: int = 0  # If it is not 0, `offers` has everyone's for that round.
    offers: list[dict[str, str]] = dataclasses.field(default_factory=list)


class Roster:
    def __init__(self, count: int, patience: float) -> None:
        """A worker counts as silent after `patience` seconds."""
        self._count, self._patience = count, patience
        self._lock = threading.Lock()
        self._reports: dict[int, Heartbeat] = {0: Heartbeat()}
        self._heard: dict[int, float] = {}
        self._closed: set[int] = set()
        self._told: set[int] = set()  # that the chief has left

    @property
    def is_whole(self) -> bool:
        return len(self._reports) == self._count

    def admit(self, index: int, count: int) -> str:
        """Enter a worker that has proved the secret, or return the reason to refuse it."""
        with self._lock:
            if count != self._count:
                return f"the chief's cluster has {self._count} workers, and this one's has {count}"
            if index in self._reports:
                return "another process has joined under this one's index"
            self._reports[index], self._heard[index] = Heartbeat(), time.monotonic()
            return ""

    def drop(self, index: int) -> None:
        """Note that a worker's connection has ended. Until all have joined it may come back."""
        with self._lock:
            if self.is_whole:
                self._closed.add(index)
            else:
                del self._reports[index], self._heard[index]

    def answer(self, index: int, report: Heartbeat) -> News:
        with self._lock:
            self._reports[index], self._heard[index] = report, time.monotonic()
            news = self._news()
            turn, everyones = len(report.offers), self._reports.values()
            if report.awaits_offers and all(len(own.offers) >= turn for own in everyones):
                news.round = turn
                news.offers = [self._reports[i].offers[turn - 1] for i in range(self._count)]
            return news

    def note_told(self, index: int, news: News) -> None:
        if news.chief.has_left:
            self._told.add(index)

    def have_all_been_told(self) -> bool:
        """Tell whether every worker that still answers knows that the chief has left."""
        with self._lock:
            return set(self._reports) <= {0, *self._told, *self._closed, *self._news().silent}

    def _news(self) -> News:
        reports, since = self._reports, time.monotonic() - self._patience
        left = {i: own.done for i, own in reports.items() if own.has_left}
        dead = self._closed.difference(left).union(*(own.blames for own in reports.values()))
        silent = {i for i, heard in self._heard.items() if heard < since}.difference(dead, left)
        away = dead | silent
        return News(
            absent=[i for i in range(self._count) if i not in reports],
            chief=reports[0],
            dead=sorted(dead),
            silent=sorted(silent),
            left=sorted(left.items()),
            least_done=min(
                (own.done for i, own in reports.items() if i not in away and not own.has_failed),
                default=0,
            ),
        )
