"""Only the chief saves. The others wait for its file, but it never waits for them.

A program may save on the chief alone, so this cannot be a collective. The chief keeps a list of
what it has saved, and the others read that through TensorFlow's server.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate._compat import tf_servers
from replicate.cluster import state
from replicate.cluster.connection import BEGUN, Connection
from replicate.util.notices import warn

_SAVED = "replicate_saves"
_POLL_SECONDS = 0.05


class _Save(NamedTuple):
    """These fields tell a shared save from one that the chief has made alone."""

    begun: int  # collectives
    weights: int  # their digest
    path: bytes

    def entry(self, turn: int) -> bytes:
        return b"%d %d %d %b" % (turn, *self)


class Saves:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._since_a_collective = connection, list[_Save]()
        with tf.device("CPU:0"):
            self._saved = tf_servers.named_variable(_SAVED, tf.constant(b""))

    def _add(self, template: keras.Model, filepath: object) -> list[bytes]:
        """Record this save, and return the entries so far, with this one last."""
        path = b""  # for an open file
        if isinstance(filepath, str | os.PathLike):
            path = os.fsencode(os.path.abspath(filepath))
        new = _Save(int(self._connection.begun), state.digest(template.weights), path)
        saves = [*(save for save in self._since_a_collective if save.begun == new.begun), new]
        self._since_a_collective = saves
        return [save.entry(saves[:i].count(save)) for i, save in enumerate(saves)]

    @contextlib.contextmanager
    def writing(self, template: keras.Model, filepath: object) -> Iterator[None]:
        try:
            yield
        finally:
            with tf.device("CPU:0"):
                self._saved.assign(b"\0".join(self._add(template, filepath)))

    def wait_for(self, template: keras.Model, filepath: object) -> None:
        """Wait until the chief has saved the file, gone on to a later collective, or left."""
        entry, deadline = (
            self._add(template, filepath)[-1],
            time.monotonic() + self._connection.timeout,
        )
        with self._connection.reading_chief({BEGUN: tf.int64, _SAVED: tf.string}) as read:
            while self._connection.answers(0):
                begun, saved = read() or (0, b"")
                if begun > int(self._connection.begun) or entry in saved.split(b"\0"):
                    return
                if time.monotonic() > deadline:
                    return warn(
                        f"After {self._connection.timeout:g} s the chief has not saved "
                        f"{filepath!r}, so the file may be missing or old. Save under one path on "
                        "all workers, or allow longer with `join_cluster(timeout=...)`."
                    )
                time.sleep(_POLL_SECONDS)
