"""Make the connections between the chief and the others, for those who prove the secret.

Only `multiprocessing`'s challenge is used, and none of its pickles. What follows it is JSON.
"""

import collections
import contextlib
import json
import multiprocessing.connection
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from replicate.cluster.secret import Secret
from replicate.util.notices import logger

_SECONDS = 10.0  # for the whole handshake
_MOST_PENDING = 128  # A further one ends the oldest, so that strangers cannot use up the files.
# Python's older versions check a challenge's form with `assert`, and its length with an OSError.
_FAILURES = (AssertionError, EOFError, OSError, ValueError)


class Line:
    """A line is a connection that carries JSON. Any thread may cut it."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket = connected
        self._messages = multiprocessing.connection.Connection(os.dup(connected.fileno()))

    def send(self, value: object) -> None:
        self._messages.send_bytes(json.dumps(value).encode())

    def receive(self) -> Any:
        return json.loads(self._messages.recv_bytes())

    def prove(self, secret: Secret, is_chief: bool) -> None:
        """Have each end prove the secret. The chief asks first, so a stranger learns nothing."""
        turns = [
            multiprocessing.connection.deliver_challenge,
            multiprocessing.connection.answer_challenge,
        ]
        timer = threading.Timer(_SECONDS, self.cut)
        timer.daemon = True
        timer.start()
        try:
            for turn in turns if is_chief else reversed(turns):
                turn(self._messages, os.fsencode(secret.text))
        finally:
            timer.cancel()
        self._socket.close()  # The chief has a line for each worker, and only so many files.

    def cut(self) -> None:
        with contextlib.suppress(OSError):  # It has ended, or passed its handshake.
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        self._messages.close()


def call(address: str, port: int, secret: Secret) -> Line:
    """Connect to the chief. A wrong secret raises `multiprocessing.AuthenticationError`."""
    line = Line(socket.create_connection((address, port), _SECONDS))
    with contextlib.ExitStack() as stack:
        stack.callback(line.close)
        try:
            line.prove(secret, is_chief=False)
        except _FAILURES as error:
            raise ConnectionError("what listens there is not a chief") from error
        stack.pop_all()
    return line


class Door:
    """The chief's door gives each caller a thread, so that none can hold up another."""

    def __init__(
        self, listener: socket.socket, secret: Secret, serve: Callable[[Line], None]
    ) -> None:
        self._listener, self._secret, self._serve = listener, secret, serve
        self._pending: collections.deque[Line] = collections.deque()
        self.wrong_secrets = 0
        listener.settimeout(0.05)

    def answer(self) -> None:
        """Take one call, if one comes in a moment."""
        try:
            line = Line(self._listener.accept()[0])
        except (TimeoutError, ConnectionError):
            return
        self._pending.append(line)
        if len(self._pending) > _MOST_PENDING:
            self._pending.popleft().cut()
        threading.Thread(target=self._receive, args=[line], daemon=True).start()

    def close(self) -> None:
        for line in self._pending:
            line.cut()

    def _receive(self, line: Line) -> None:
        with contextlib.closing(line):
            try:
                line.prove(self._secret, is_chief=True)
            except (multiprocessing.AuthenticationError, *_FAILURES) as error:
                self.wrong_secrets += isinstance(error, multiprocessing.AuthenticationError)
                logger.info("A caller did not prove the secret (%s).", type(error).__name__)
                return
            self._serve(line)
