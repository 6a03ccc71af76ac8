"""Put off a SIGTERM until the work can stop with nothing lost."""

import contextlib
import faulthandler
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from types import FrameType
from typing import IO

EXIT_CODE = 128 + signal.SIGTERM  # as a shell reports the signal itself, and schedulers retry

# What the signal would have raised. None if the program's own handler let it pass.
_pending: list[BaseException | None] = []


class _Listener:
    """This hears the signal for threads other than the main one, where Python sets no handler.

    `faulthandler` sets one from any thread. It writes to a file, and the file's size tells.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._file: IO[bytes] | None = None
        os.register_at_fork(after_in_child=self._stop)  # Data loaders are stopped by this signal.

    def has_heard(self) -> bool:
        with self._lock:
            return bool(self._file and os.fstat(self._file.fileno()).st_size)

    def forget(self) -> None:
        with self._lock:
            if self._file:
                self._file.truncate(0)

    def _stop(self) -> None:
        if self._file:
            faulthandler.unregister(signal.SIGTERM)
            self._file = None

    @contextlib.contextmanager
    def listening(self, has_own_handler: bool) -> Iterator[None]:
        """Once the last thread leaves, a signal that the program does not handle ends it."""
        with self._lock:
            self._users += 1
            if not self._file:
                self._file = tempfile.TemporaryFile()
                faulthandler.register(signal.SIGTERM, self._file, False, chain=has_own_handler)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and (file := self._file):
                    with file:
                        self._stop()
                        if os.fstat(file.fileno()).st_size and not has_own_handler:
                            signal.raise_signal(signal.SIGTERM)


_listener = _Listener()


def is_requested() -> bool:
    return bool(_pending) or _listener.has_heard()


def yield_to_own_handler() -> None:
    """Forget the signal if the program has answered it in its own way."""
    if _pending == [None]:
        _pending.clear()
    if callable(signal.getsignal(signal.SIGTERM)):
        _listener.forget()


def ending() -> BaseException:
    """Return what to raise, once it is safe to."""
    return next(filter(None, _pending), SystemExit(EXIT_CODE))


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Put off SIGTERM until the code inside ends.

    A handler of the program's own still runs at once, but what it raises waits.
    """
    before, pid = signal.getsignal(signal.SIGTERM), os.getpid()
    if before in (None, signal.SIG_IGN):
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        with _listener.listening(has_own_handler=callable(before)):
            yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() != pid:  # a forked data loader, which is stopped by this signal
            signal.signal(number, before)
            return signal.raise_signal(number)
        _pending[:] = [None if callable(before) else SystemExit(EXIT_CODE)]
        try:
            if callable(before):
                before(number, frame)
        except BaseException as error:
            _pending[:] = [error]

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        late = _pending.pop() if _pending else None
    if late:
        raise late
