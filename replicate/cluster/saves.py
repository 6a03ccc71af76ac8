"""Only the chief saves. The others wait for its file, but it never waits for them.

A program may save on the chief alone, so this cannot be an exchange. The chief's heartbeat lists
what it has saved, and how that ended.
"""

import contextlib
import os
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import keras

from replicate.cluster import pieces
from replicate.cluster.liveness import Liveness
from replicate.util.notices import summary_of, warn

_POLL_SECONDS = 0.02


class _Save(NamedTuple):
    """These fields tell a shared save from one that the chief has made alone."""

    begun: int  # exchanges
    weights: int  # their digest
    path: int  # its checksum


class Saves:
    def __init__(self, liveness: Liveness) -> None:
        self._liveness, self._rendezvous = liveness, liveness.rendezvous
        self._since_an_exchange: list[_Save] = []

    def _add(self, template: keras.Model, filepath: object) -> str:
        """Record this save, and return a name that it has on every worker that makes it."""
        path = b""  # for an open file
        if isinstance(filepath, str | os.PathLike):
            path = os.fsencode(os.path.abspath(filepath))
        begun = self._rendezvous.report.begun
        new = _Save(begun, pieces.digest_of_all(template.weights), zlib.crc32(path))
        self._since_an_exchange = [*(s for s in self._since_an_exchange if s.begun == begun), new]
        return str([*new, self._since_an_exchange.count(new)])

    @contextlib.contextmanager
    def writing(self, template: keras.Model, filepath: object) -> Iterator[None]:
        name, failure = self._add(template, filepath), ""
        try:
            yield
        except BaseException as error:
            failure = summary_of(error)
            raise
        finally:
            with self._rendezvous.reporting() as report:
                earlier = report.saves if self._since_an_exchange[1:] else {}
                report.saves = earlier | {name: failure}

    def wait_for(self, template: keras.Model, filepath: object) -> None:
        """Wait until the chief has saved the file, gone on to a later exchange, or ended well."""
        name, rendezvous = self._add(template, filepath), self._rendezvous
        deadline = time.monotonic() + rendezvous.timeout
        while True:
            is_gone, chief = 0 in rendezvous.gone(0), rendezvous.news.chief
            if failure := chief.saves.get(name):
                raise OSError(f"{rendezvous.names_of([0])} failed to save {filepath!r}. {failure}")
            if name in chief.saves or chief.begun > rendezvous.report.begun:
                return
            if chief.has_left and not chief.has_failed:
                return
            is_late = time.monotonic() > deadline
            if is_gone or chief.has_left or (is_late and 0 in rendezvous.silent()):
                raise self._liveness.fail(self._liveness.lost([0]))
            if is_late:
                return warn(
                    f"After {rendezvous.timeout:g} s the chief has not saved {filepath!r}, so the "
                    "file may be missing or old. Save under one path on all workers, or allow "
                    "longer with `join_cluster(timeout=...)`."
                )
            self._liveness.make_progress()
            time.sleep(_POLL_SECONDS)
