"""Test this machine, and print what was found as Markdown.

Each part has a process of its own, since faulty hardware may hang or abort it.
"""

import os
import subprocess
import sys

from replicate.diagnostics import hardware, shortcut_trial, small_model
from replicate.util import devices, shortcuts

PARTS = {
    "Versions and GPUs": hardware.describe,
    "Links": hardware.time_links,
    "The update": hardware.time_update,
    "Does a copy overlap a kernel?": hardware.time_overlap,
    "The same result as one device?": small_model.compare,
    "Every shortcut": shortcut_trial.compare,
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
        if not is_sound and PARTS[title] in (small_model.compare, shortcut_trial.compare):
            print(f"\n{_way_out(title)}", flush=True)
    print(f"\n**Failed: {'; '.join(failed)}**" if failed else "\n**Every part passed.**")
    return not failed


def _way_out(part: str) -> str:
    """Find which shortcuts make the part fail, by turning off ever fewer of them."""
    before = [shortcut.value for shortcut in shortcuts.Shortcut if shortcut in shortcuts.disabled()]
    suspects = [shortcut.value for shortcut in shortcuts.Shortcut if shortcut.value not in before]

    def cures(names: list[str]) -> bool:
        return _in_own_process(part, {shortcuts.VARIABLE: ",".join(before + names)})[0]

    if not cures(suspects):
        return "It fails with every shortcut off too, so the cause is elsewhere."
    while middle := len(suspects) // 2:
        if not (half := next(filter(cures, (suspects[:middle], suspects[middle:])), None)):
            break
        suspects = half
    return f"**It passes with `{shortcuts.VARIABLE}={','.join(before + suspects)}`.** Set that."


def _in_own_process(part: str, settings: dict[str, str] | None = None) -> tuple[bool, str]:
    command = [sys.executable, "-c", _PROGRAM, part]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        env=os.environ | (settings or {}),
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
