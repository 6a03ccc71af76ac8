"""Test this machine, and print what was found as Markdown.

Each part has a process of its own, since faulty hardware may hang or abort it.
"""

import subprocess
import sys

from replicate.diagnostics import hardware, small_model
from replicate.util import devices

PARTS = {
    "Versions and GPUs": hardware.describe,
    "Links": hardware.time_links,
    "The update": hardware.time_update,
    "Does a copy overlap a kernel?": hardware.time_overlap,
    "The same result as one device?": small_model.compare,
    "A race with MirroredStrategy": small_model.race,
}
_TIMEOUT = 180  # seconds for each part
_ERROR_LINES = 12
_FOUND_A_FAULT = 3  # A part that exits with this code has printed all there is to say.
_PROGRAM = f"import sys, {__name__} as check; sys.exit(check.run_part(sys.argv[1]))"


def print_report() -> bool:
    """Print each part as soon as it ends, and tell whether all passed."""
    print("# keras-replicate check", flush=True)
    failed = []
    for title in PARTS:
        is_sound, text = _in_own_process(title)
        failed += [] if is_sound else [title]
        print(f"\n## {title}{'' if is_sound else ' (FAILED)'}\n\n{text}", flush=True)
    print(f"\n**Failed: {'; '.join(failed)}**" if failed else "\n**Every part passed.**")
    return not failed


def _in_own_process(part: str) -> tuple[bool, str]:
    command = [sys.executable, "-c", _PROGRAM, part]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        try:
            printed, errors = process.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            printed = process.communicate()[0].strip()
            return False, f"{printed}\n\nIt was stopped after {_TIMEOUT} s.".strip()
    if process.returncode in (0, _FOUND_A_FAULT):
        return not process.returncode, printed.strip()
    last = "\n".join(errors.strip().splitlines()[-_ERROR_LINES:])
    ending = f"It ended with code {process.returncode}:\n\n```\n{last}\n```"
    return False, f"{printed.strip()}\n\n{ending}".strip()


def run_part(part: str) -> int:
    """Run one part in this process, and return its exit code."""
    devices.grow_into_memory()
    gpus = devices.available("GPU")
    if not gpus and PARTS[part] is not hardware.describe:
        print("This part needs a GPU.")
        return 0
    return 0 if PARTS[part](gpus) else _FOUND_A_FAULT
