"""Find the secret that a cluster's workers prove to each other."""

import contextlib
import dataclasses
import os
import secrets
import tempfile
from pathlib import Path

VARIABLE = "REPLICATE_SECRET"


@dataclasses.dataclass(frozen=True)
class Secret:
    """Its `repr` leaves the text out, so that no log or traceback shows it."""

    text: str = dataclasses.field(repr=False)
    source: str = VARIABLE


def draw() -> Secret:
    return Secret(secrets.token_hex(32))


def find() -> Secret:
    """Return the variable's secret, or else the user's own, which is made at its first use."""
    if text := os.environ.get(VARIABLE, "").strip():
        return Secret(text)
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(folder, "keras-replicate", "secret")
    try:
        if not path.exists():
            _create(path)
        status, text = path.stat(), os.fsdecode(path.read_bytes()).strip()
    except OSError as error:
        raise OSError(
            f"The workers need a secret, and {path} cannot be made or read ({error}). Set "
            f"{VARIABLE} to the same long, random text on all of them."
        ) from error
    if status.st_mode & 0o077 or status.st_uid != os.getuid():
        raise PermissionError(
            f"Expected the workers' secret to be in a file that you own, and that only you can "
            f"read. Received: {path}, with mode {status.st_mode & 0o777:o} and owner "
            f"{status.st_uid}. Delete it to have a new one made, or set {VARIABLE}."
        )
    if not text:
        raise ValueError(f"Expected a secret in {path}, which is empty. Delete it.")
    return Secret(text, str(path))


def _create(path: Path) -> None:
    """Workers that share a home may all come here at once. The first one's file stands."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(draw().text, file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
