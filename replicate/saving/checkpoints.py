"""Save so that a crash or a full disk leaves the earlier file whole."""

import contextlib
import errno
import os
import shutil
import socket
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from replicate._compat import keras_saving
from replicate.saving import file_claims
from replicate.util import units

DRAFTS = ".saving-"  # how the name of a draft's folder begins
_HUBS = "hf://", "kaggle://"  # An upload to one of these is a single commit already.

Write = Callable[[Any], None]
gfile = tf.io.gfile

_in_use: set[str] = set()
_lock = threading.Lock()


def save_atomically(write: Write, filepath: Any, overwrite: bool = True, room: int = 0) -> None:
    """Have `write` save under the same name in a new folder beside the target, then rename.

    The disk must have `room` bytes free, since HDF5 ends the process if it fills up.
    """
    if not isinstance(filepath, str | os.PathLike) or str(filepath).startswith(_HUBS):
        return write(filepath)
    filepath = os.fspath(filepath)
    if any(part.startswith(DRAFTS) for part in Path(filepath).parts):  # within another such save
        _check_room(next(filter(Path.exists, Path(filepath).parents)), room, filepath)
        return write(filepath)
    is_remote = keras_saving.is_remote_path(filepath)
    if not overwrite and (gfile.exists if is_remote else os.path.exists)(filepath):
        if not keras_saving.ask_to_proceed_with_overwrite(filepath):
            return
    (_save_remotely if is_remote else _save_locally)(write, filepath, room)


def _check_room(folder: str | Path, room: int, filepath: str) -> None:
    if (free := shutil.disk_usage(folder).free) < room:
        raise OSError(
            errno.ENOSPC,
            f"No space left on device: saving {Path(filepath).name!r} needs {units.size(room)}, "
            f"and {units.size(free)} is free. Any earlier file is whole. Make room, and save again",
            str(folder),
        )


def _save_remotely(write: Write, filepath: str, room: int) -> None:
    """Write to a local folder, copy that to beside the target, and rename its files there."""
    name = filepath.rstrip("/").rpartition("/")[2]
    with tempfile.TemporaryDirectory(prefix=DRAFTS) as folder:
        _check_room(folder, room, filepath)
        write(str(Path(folder, name)))
        made = sorted(Path(folder).rglob("*"), key=lambda p: (-len(p.parts), p.suffix == ".json"))
        names = {path: path.relative_to(folder).as_posix() for path in made}
        files = [path for path in made if path.is_file()]
        place = file_claims.place_for(filepath)
        parent = place.rstrip("/").rpartition("/")[0]
        gfile.makedirs(draft := f"{parent}/{Path(folder).name}")
        try:
            for number, path in enumerate(files):
                gfile.copy(path, f"{draft}/{number}")
            for path in filter(Path.is_dir, made):
                gfile.makedirs(f"{parent}/{names[path]}")
            for number, path in enumerate(files):
                gfile.rename(f"{draft}/{number}", f"{parent}/{names[path]}", overwrite=True)
        finally:
            if gfile.exists(draft):  # On an object store it ends with its last file.
                gfile.rmtree(draft)
    file_claims.check_saved_as_asked(filepath, place)


def _save_locally(write: Write, filepath: str, room: int) -> None:
    target = Path(os.path.realpath(filepath))
    target.parent.mkdir(parents=True, exist_ok=True)
    _check_room(target.parent, room, filepath)
    with _draft_folder(target) as folder:
        draft = Path(folder, Path(filepath).name)
        write(str(draft))
        if draft.is_dir() and target.is_file():
            raise NotADirectoryError(f"Expected a folder. Received the file {filepath!r}")
        if draft.is_file() and target.is_dir():
            raise IsADirectoryError(f"Expected a file. Received the folder {filepath!r}")
        place = Path(file_claims.place_for(str(target)))
        # Sharded weights are several files. The index that names them goes last.
        for made in sorted(Path(folder).iterdir(), key=lambda path: path.suffix == ".json"):
            _publish(made, place if made == draft else place.with_name(made.name))
    file_claims.check_saved_as_asked(str(target), str(place))


@contextlib.contextmanager
def _draft_folder(target: Path) -> Iterator[str]:
    """Make a folder for a draft of the target.

    A killed save leaves its folder, so the next of that file on this host removes it.
    """
    prefix = f"{DRAFTS}{zlib.crc32(os.fsencode(socket.gethostname() + target.name)):08x}-"
    with _lock:
        for left in target.parent.glob(f"{prefix}*-*"):
            pid = left.name.split("-")[2]
            is_others = pid != str(os.getpid()) and Path("/proc", pid).exists()
            if str(left) not in _in_use and not is_others:
                shutil.rmtree(left, ignore_errors=True)  # another process may be at it too
        folder = tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=target.parent)
        _in_use.add(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
        _in_use.discard(folder)


def _publish(draft: Path, target: Path) -> None:
    if draft.is_dir() and target.is_dir():
        # File by file, as the folder may hold other things of the user's.
        for child in sorted(draft.iterdir(), key=Path.is_file):
            _publish(child, target / child.name)
        return
    for path in [draft, *draft.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if target.is_file():
        shutil.copymode(target, draft)
    draft.replace(target)
