"""Wait for the other workers, and name the one that is to blame if they never come."""

import atexit
import os
import sys
import time
from collections.abc import Callable

from replicate.cluster.rendezvous import Rendezvous

_EAGER_POLLS = 8  # with no pause between
_PAUSE_SHARE, _LONGEST_PAUSE = 1 / 32, 0.002  # of the time waited so far, and in seconds
_LAST_DATA = 2.0  # seconds for what a peer sent before it ended
_FAREWELL = 10.0  # seconds at most


class Liveness:
    """After one failure, every later wait raises it again: the workers are no longer in step."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self.failure: Exception | None = None
        # MPI sends only while it is called.
        self.make_progress: Callable[[], object] = lambda: None
        self._pid = os.getpid()
        atexit.register(self.leave)

    def wait(self, is_over: Callable[[], bool], exchange: int = 1) -> None:
        """Poll until it is over. `exchange` is the number of the one that is waited for."""
        if self.failure:
            raise self.failure
        rendezvous, start, polls, gone_since = self.rendezvous, time.monotonic(), 0, None
        while not is_over():
            polls += 1
            if polls <= _EAGER_POLLS:
                continue
            now = time.monotonic()
            if gone := rendezvous.gone(exchange):
                gone_since = gone_since or now
            if now - (gone_since or now) > _LAST_DATA or now - start > rendezvous.timeout:
                raise self.fail(self._explain(gone or rendezvous.silent()))
            time.sleep(min(_LONGEST_PAUSE, _PAUSE_SHARE * (now - start)))

    def cause_of(self, error: Exception, exchange: int) -> Exception:
        """Return the loss of a peer, if that soon turns out to lie behind the error."""
        deadline = time.monotonic() + _LAST_DATA
        while not (gone := self.rendezvous.gone(exchange)) and time.monotonic() < deadline:
            time.sleep(_LONGEST_PAUSE)
        return self._explain(gone) if gone else error

    def _explain(self, lost: list[int]) -> Exception:
        if not lost:
            return TimeoutError(
                f"Waited {self.rendezvous.timeout:g} s for the other workers, which are alive. All "
                "must make the same calls; use `.template` for work on one alone. If one is only "
                "slow, raise `join_cluster(timeout=...)`. If they have only just joined, a "
                "firewall may be closing their ports to each other."
            )
        with self.rendezvous.reporting() as report:
            report.blames = lost
        return self.lost(lost)

    def lost(self, indices: list[int]) -> ConnectionError:
        return ConnectionError(
            f"Lost {self.rendezvous.names_of(indices)}: it is dead, frozen or cut off. See its "
            "log, then restart every worker; `BackupAndRestore` resumes from the last backup."
        )

    def fail(self, error: Exception) -> Exception:
        self.failure = self.failure or error
        with self.rendezvous.reporting() as report:
            report.has_failed = True
        return self.failure

    def gather(self, own: dict[str, str]) -> list[dict[str, str]]:
        """Return what each worker offers, by way of the chief. It needs no MPI."""
        with self.rendezvous.reporting() as report:
            report.offers.append(own)
            report.awaits_offers = True
        self.wait(lambda: self.rendezvous.news.round == len(report.offers))
        offers = self.rendezvous.news.offers
        with self.rendezvous.reporting() as report:
            report.awaits_offers = False
        return offers

    def leave(self) -> None:
        """Tell the others that this process is ending, and stay while they need it."""
        if os.getpid() != self._pid or self.rendezvous.report.has_left:
            return
        with self.rendezvous.reporting() as report:
            report.has_left = True
            report.has_failed |= hasattr(sys, "last_value")  # An exception has ended the program.
        deadline = time.monotonic() + _FAREWELL
        while not self.rendezvous.may_go() and time.monotonic() < deadline:
            if not self.failure:
                self.make_progress()
            time.sleep(_LONGEST_PAUSE)
