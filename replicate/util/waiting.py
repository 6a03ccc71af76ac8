"""Show what a long wait is for, while a step is traced and compiled."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator

from replicate.util.changes import holding

PATIENCE = 2.0  # seconds


class _Wait:
    """This prints a line for each stage of a wait that grows long, and a dot as time goes by."""

    def __init__(self, stage: str) -> None:
        self.stage, self._start, self._over = stage, time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)
        self._thread.start()

    def _show(self) -> None:
        shown = ""
        while not self._over.wait(PATIENCE):
            stage = self.stage
            print("." if stage == shown else f"\nreplicate: {stage} ", end="", flush=True)
            shown = stage
        if shown:
            print(f" done after {time.monotonic() - self._start:.0f} s", flush=True)

    def end(self) -> None:
        self._over.set()
        self._thread.join()


# This holds the wait that is going on, in a loop that shows its waits.
_waits: contextvars.ContextVar[list[_Wait] | None] = contextvars.ContextVar("waits")


@contextlib.contextmanager
def in_loop(verbose: bool) -> Iterator[None]:
    """Show the waits of a `fit`, `evaluate` or `predict`. One inside a silent one is silent."""
    is_shown = verbose and _waits.get([]) is not None
    with holding(_waits, [] if is_shown else None):
        try:
            yield
        finally:
            end()


def begin(stage: str) -> None:
    """Say what is being waited for, from now until `end`."""
    if waits := _waits.get(None):
        waits[0].stage = stage
    elif waits is not None:
        waits.append(_Wait(stage))


def end() -> None:
    if waits := _waits.get(None):
        waits.pop().end()
