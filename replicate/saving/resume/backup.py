"""Read and write a `BackupAndRestore`'s files, with the run's progress beside the weights.

Both are in one file, so one rename publishes them, and no kill can leave them at odds.
"""

import functools
import json
import zlib
from collections.abc import Callable

import h5py
import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_loops
from replicate.saving import checkpoints, file_claims, savers
from replicate.saving.resume.progress import Progress
from replicate.util.changes import Scope, overridden
from replicate.util.notices import logger, summary_of, warn

_DATASET, _CHECKSUM = "replicate_progress", "crc32"


class Backup:
    def __init__(self, callback: keras.callbacks.BackupAndRestore, template: keras.Model) -> None:
        self.callback, self._template = callback, template
        self._deletes = callback.delete_checkpoint
        self.weights, self._metadata = keras_loops.backup_paths(callback)

    def exists(self) -> bool:
        return tf.io.gfile.exists(self.weights)

    def progress(self) -> bytes | None:
        """Return the saved progress. A backup that plain Keras made has none."""
        with tf.io.gfile.GFile(self.weights, "rb") as file, h5py.File(file) as stored:
            return np.asarray(stored[_DATASET]).tobytes() if _DATASET in stored else None

    def make_ready(self) -> str:
        """Clear away what killed saves left. Return the error message if it cannot be used."""
        if refusal := self._claim():
            return refusal
        folder = str(self.callback.backup_dir)
        names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
        for name in names:
            if name.startswith(checkpoints.DRAFTS):
                tf.io.gfile.rmtree(tf.io.gfile.join(folder, name))
        latest = (self.weights, self._metadata)
        earlier = keras_loops.earlier_backup_paths(self.callback)
        damage = _damage(*latest)
        if damage and all(map(tf.io.gfile.exists, earlier)) and not _damage(*earlier):
            warn(f"{damage} The run goes on from the backup before it.")
            for source, target in zip(earlier, latest, strict=True):
                tf.io.gfile.copy(source, target, overwrite=True)
            return ""
        return damage and (
            f"{damage} Put a whole copy in its place, or delete the folder {folder} to train from "
            "the start. With `double_checkpoint=True` the backup before it is kept too."
        )

    def _claim(self) -> str:
        """Claim its files, or return why they are another process's."""
        refusals = map(file_claims.claim_backup, (self.weights, self._metadata))
        return next(filter(None, refusals), "")

    def delete(self) -> None:
        """Delete the backup, as the callback would have done at the end of `fit`."""
        with overridden(self.callback, delete_checkpoint=self._deletes and not self._claim()):
            keras.callbacks.BackupAndRestore.on_train_end(self.callback)

    def kept(self) -> Scope:
        """Keep the callback from deleting anything."""
        return overridden(self.callback, delete_checkpoint=False)

    def saving(self, progress: Callable[[], Progress]) -> Scope:
        """Have each of the callback's backups hold `progress()`."""
        return keras_loops.around_backups(self.callback, lambda save: self._save(save, progress()))

    def _save(self, save: Callable[[], None], progress: Progress) -> None:
        def save_weights(filepath: str, overwrite: bool = True) -> None:
            room = savers.size_of_file(self._template) + len(noted := progress.to_bytes())
            checkpoints.save_atomically(functools.partial(self._write, noted), filepath, room=room)

        def write(metadata: str) -> None:
            if metadata != self._metadata and tf.io.gfile.exists(self._metadata):
                tf.io.gfile.copy(self._metadata, metadata)  # for `double_checkpoint` to keep
            with keras_loops.backing_up_as(self.callback, metadata, progress.epoch):
                with overridden(self.callback.model, save_weights=save_weights):
                    save()

        checkpoints.save_atomically(write, self._metadata)

    def _write(self, progress: bytes, path: str) -> None:
        # This is past the template's own method, which tells of variables that a backup does hold.
        with tf.device("CPU:0"):
            type(self._template).save_weights(self._template, path)
        with h5py.File(path, "r+") as stored:
            stored[_DATASET] = np.frombuffer(progress, "uint8")
            stored[_DATASET].attrs[_CHECKSUM] = _checksum(stored)


def _checksum(stored: h5py.File) -> int:
    """Return a checksum of all the file's arrays. HDF5 itself would not notice a change in one."""
    total = 0

    def add(_: str, item: h5py.HLObject) -> None:
        nonlocal total
        if isinstance(item, h5py.Dataset) and not item.dtype.hasobject:
            total = zlib.crc32(np.asarray(item[()]).tobytes(), total)

    stored.visititems(add)
    return total


def _damage(weights: str, metadata: str) -> str:
    """Say what is wrong with the first of these files that exists and cannot be read."""
    for path, check in (weights, _check_weights), (metadata, _check_metadata):
        try:
            if tf.io.gfile.exists(path):
                with tf.io.gfile.GFile(path, "rb") as file:
                    check(file)
        except (tf.errors.OpError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            logger.info("The backup %s cannot be read.", path, exc_info=True)
            return f"The backup {path} is damaged ({summary_of(error)})."
    return ""


def _check_weights(file: tf.io.gfile.GFile) -> None:
    with h5py.File(file) as stored:
        found = _checksum(stored)
        if _DATASET in stored and stored[_DATASET].attrs.get(_CHECKSUM, found) != found:
            raise ValueError("its contents are not those that were saved")


def _check_metadata(file: tf.io.gfile.GFile) -> None:
    int(json.load(file)["epoch"])
