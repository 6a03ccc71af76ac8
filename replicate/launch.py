"""Run a script as several workers on this machine: python -m replicate.launch -w 2 train.py"""

import argparse
import signal
import subprocess
import sys
import time

from replicate.cluster.processes import local_environments

__all__: list[str] = []


def main() -> int:
    parser = argparse.ArgumentParser("python -m replicate.launch", description=__doc__)
    parser.add_argument("-w", "--workers", type=int, required=True)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.workers < 1:
        parser.error(f"--workers must be at least 1. Received: {given.workers}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    command = [sys.executable, given.script, *given.arguments]
    workers = [subprocess.Popen(command, env=own) for own in local_environments(given.workers)]
    try:
        while True:
            codes = [worker.poll() for worker in workers]
            if any(codes) or None not in codes:
                return next(filter(None, codes), 0)
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    sys.exit(main())
