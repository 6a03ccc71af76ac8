"""Keep files in the user's cache folder. Whatever goes wrong there costs only time."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from replicate.util.notices import logger

VARIABLE = "REPLICATE_CACHE_DIR"
MOST_BYTES = 2**30  # in all
MOST_BYTES_ON_A_SHELF = 2**26  # A shelf is read whole.
_SUFFIX = ".entry.gz"


def root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or f"{caches}/keras-replicate"))


def read(shelf: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the contents of each sound entry on the shelf."""
    folder = root() / shelf
    if not _is_private(folder):
        return
    for path in _entries(folder, "*"):
        try:
            contents = gzip.decompress(path.read_bytes())  # This checks its length and its CRC.
        except (OSError, EOFError, zlib.error) as error:
            logger.info("The cache's entry %s cannot be read, and is not used: %s", path, error)
            continue
        name, _, data = contents.partition(b"\n")
        if data and path.name == f"{name.decode()}{_SUFFIX}":
            yield name.decode(), data
    try:
        os.utime(folder)  # The shelves that were used longest ago are the first to go.
    except OSError as error:
        logger.debug("The cache's shelf %s is not marked as used: %s", folder, error)


def write(shelf: str, entries: dict[str, bytes]) -> None:
    """Add the entries, each at one stroke, and remove the oldest until the cache is in bounds."""
    folder = root() / shelf
    try:
        root().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if not _is_private(folder):
            return
        for name, data in entries.items():
            # A draft that a killed process leaves is an unsound entry, and goes in its turn.
            with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=folder, delete=False) as draft:
                draft.write(gzip.compress(f"{name}\n".encode() + data, compresslevel=1))
            os.replace(draft.name, folder / f"{name}{_SUFFIX}")
        _trim(_entries(folder, "*"), MOST_BYTES_ON_A_SHELF)
        _trim(_entries(root(), "*/*"), MOST_BYTES)
    except OSError as error:
        logger.info("The cache in %s cannot be written: %s", folder, error)


def _is_private(folder: Path) -> bool:
    """Tell whether only this user can write there. An entry is code, which a GPU will run."""
    try:
        status = folder.stat()
    except OSError as error:
        logger.debug("The cache has no shelf %s: %s", folder, error)
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _entries(folder: Path, pattern: str) -> list[Path]:
    return list(folder.glob(pattern + _SUFFIX))


def _trim(paths: list[Path], most: int) -> None:
    newest_first = sorted(paths, key=lambda p: (-p.parent.stat().st_mtime, -p.stat().st_mtime))
    for path in newest_first:
        most -= path.stat().st_size
        if most < 0:
            path.unlink(missing_ok=True)
