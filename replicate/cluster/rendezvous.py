"""Bring the workers together at the chief, and keep each one told of the others.

MPI cannot do this: an exchange with a peer that has died neither ends nor fails. So each worker
keeps its line to the chief, and sends a heartbeat on it.
"""

import contextlib
import copy
import dataclasses
import functools
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from replicate.cluster import addresses, handshake, secret
from replicate.cluster.config import Config
from replicate.cluster.handshake import Line
from replicate.cluster.roster import Heartbeat, News, Roster
from replicate.util.notices import logger

_BEAT = 0.2  # seconds. It is longer where the chief would get more than `_MOST_BEATS` a second.
_MOST_BEATS = 100
_RETRY = 0.1  # seconds


class Rendezvous:
    """Making one waits until all the workers have come.

    Attributes:
        report: What this worker says of itself. Change it inside `reporting`.
        news: What the chief last said of all.
    """

    def __init__(self, config: Config, timeout: float) -> None:
        self.config, self.timeout = config, timeout
        count = len(config.names)
        self.report, self.news = Heartbeat(), News([i for i in range(count) if i != config.index])
        self._pace = max(_BEAT, count / _MOST_BEATS)
        self._patience = min(3 + 3 * self._pace, timeout / 2)
        self._roster = Roster(count, self._patience)
        self._lock, self._has_changed = threading.Lock(), threading.Event()
        self._heard, self._is_cut_off = time.monotonic(), False
        self._secret, self._deadline = secret.find(), time.monotonic() + timeout
        self.address = self._own_address()
        try:
            listener = addresses.listener(self.address, config.ports[config.index])
        except OSError as error:
            raise ConnectionError(
                f"Could not start {config.names[config.index]} on {self.address}. Check that its "
                "port is free."
            ) from error
        with listener:  # On the others it only keeps the port for MPI.
            if config.index:
                self._join()
            else:
                self._admit_all(handshake.Door(listener, self._secret, self._serve))

    # Joining

    def _own_address(self) -> str:
        while not (address := addresses.choose(self.config.hosts, self.config.index)):
            self._check_deadline(self.news.absent, " Their names have no address.")
            time.sleep(_RETRY)
        return address

    def _check_deadline(self, absent: Iterable[int], hint: str = "") -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(
                f"After {self.timeout:g} s, no answer from {self.names_of(absent)}: it never "
                f"started, or cannot be reached.{hint} Check its log and TF_CONFIG, or allow "
                "longer with `join_cluster(timeout=...)`."
            )

    def _admit_all(self, door: handshake.Door) -> None:
        with contextlib.closing(door):
            while absent := self._roster.answer(0, Heartbeat()).absent:
                hint = " A caller had the wrong secret." if door.wrong_secrets else ""
                self._check_deadline(absent, hint)
                door.answer()
        self.news = self._roster.answer(0, Heartbeat())
        self._start_beating(functools.partial(self._roster.answer, 0))

    def _serve(self, line: Line) -> None:
        """Answer one worker's heartbeats, on the chief."""
        with contextlib.ExitStack() as stack:
            try:
                index, count = line.receive()
                if not (refusal := self._roster.admit(index, count)):
                    stack.callback(self._roster.drop, index)
                line.send(refusal)
                while not refusal:
                    news = self._roster.answer(index, Heartbeat(**line.receive()))
                    line.send(dataclasses.asdict(news))
                    self._roster.note_told(index, news)
            except (EOFError, OSError) as error:
                logger.info("A worker's line has ended: %r", error)

    def _join(self) -> None:
        """Join, and again if the chief starts anew before all have come."""
        config, missing = self.config, [0]
        while self.news.absent:
            self._check_deadline(missing)
            try:
                line = self._call()
            except (EOFError, OSError) as error:
                logger.debug("No answer from %s: %r", config.names[0], error)
                time.sleep(_RETRY)
                continue
            self._is_cut_off = False
            self._start_beating(functools.partial(_ask, line))
            while self.news.absent and not self._is_cut_off:
                self._check_deadline([0] if self._is_chief_silent() else self.news.absent)
                time.sleep(_RETRY / 10)
            missing = sorted({0, *self.news.absent})

    def _call(self) -> Line:
        config = self.config
        address = addresses.of_chief(config.hosts[0], self.address)
        try:
            line = handshake.call(address, config.ports[0], self._secret)
        except multiprocessing.AuthenticationError:
            raise ValueError(
                f"{config.names[0]} has refused this worker's secret, which came from "
                f"{self._secret.source}. All the workers need the same one: set {secret.VARIABLE} "
                "on each, or let them share a home folder."
            ) from None
        line.send([config.index, len(config.names)])
        if refusal := line.receive():
            line.close()
            raise ValueError(
                f"{config.names[0]} has refused {config.names[config.index]}: {refusal}. Give "
                "every worker the same cluster in TF_CONFIG, and an index of its own."
            )
        return line

    # Keeping in touch

    def _start_beating(self, ask: Callable[[Heartbeat], News]) -> None:
        def beat() -> None:
            try:
                while True:
                    self._has_changed.clear()
                    with self._lock:
                        report = copy.deepcopy(self.report)
                    self.news, self._heard = ask(report), time.monotonic()
                    is_waiting = self.news.absent or report.awaits_offers or report.has_left
                    self._has_changed.wait(self._pace / 4 if is_waiting else self._pace)
            except (EOFError, OSError) as error:
                logger.info("The line to the chief has ended: %r", error)
            finally:
                self._is_cut_off = True

        self._heard = time.monotonic()
        threading.Thread(target=beat, name="replicate heartbeat", daemon=True).start()

    @contextlib.contextmanager
    def reporting(self) -> Iterator[Heartbeat]:
        """Give the report to change, and then send it at once."""
        with self._lock:
            yield self.report
        self._has_changed.set()

    def _is_chief_silent(self) -> bool:
        return time.monotonic() - self._heard > self._patience

    def gone(self, exchange: int) -> list[int]:
        """Return the workers to blame if that exchange can never end, and otherwise none."""
        is_cut_off, news = self._is_cut_off, self.news  # In this order, no last news is missed.
        if dead := [i for i in news.dead if i != self.config.index]:
            return dead
        if is_cut_off and not news.chief.has_left:
            return [0]
        return [i for i, done in news.left if done < exchange]

    def silent(self) -> list[int]:
        found = [0] if self._is_chief_silent() else self.news.silent
        return [i for i in found if i != self.config.index]

    def may_go(self) -> bool:
        """Tell whether the others have heard that this worker has left, and need no more of it."""
        news, report = self.news, self.report
        if self.config.index and (self._is_cut_off or self._is_chief_silent()):
            return True
        is_known = self.config.index in dict(news.left)
        is_known &= bool(self.config.index) or self._roster.have_all_been_told()
        return is_known and (report.has_failed or news.least_done >= report.done)

    def names_of(self, indices: Iterable[int]) -> str:
        return ", ".join(self.config.names[i] for i in indices)


def _ask(line: Line, report: Heartbeat) -> News:
    line.send(dataclasses.asdict(report))
    news = line.receive()
    return News(**news | {"chief": Heartbeat(**news["chief"])})
