"""Watch this process's memory, less the pages of mapped files, which the system can take back.

Another process takes the samples, because a thread would miss whatever holds Python's lock.
"""

import contextlib
import dataclasses
import os
import select
import subprocess
import sys
from collections.abc import Iterator

import psutil


@dataclasses.dataclass
class Seen:
    first: int
    peak: int = 0
    last: int = 0


def _bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


@contextlib.contextmanager
def watched() -> Iterator[Seen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-I", __file__], **pipes) as watcher:
        seen = Seen(int(watcher.stdout.readline()))
        yield seen
        seen.last, seen.peak = _bytes(psutil.Process()), int(watcher.communicate()[0])


if __name__ == "__main__":
    parent = psutil.Process(os.getppid())
    print(peak := _bytes(parent), flush=True)
    while not select.select([sys.stdin], [], [], 0.001)[0]:
        peak = max(peak, _bytes(parent))
    print(peak)
