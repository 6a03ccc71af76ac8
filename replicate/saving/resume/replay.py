"""Bring the data to where a stopped run had it, and notice if it comes in another order."""

import itertools
import math
import secrets
import zlib
from collections.abc import Iterator

import tensorflow as tf

from replicate._compat import keras_loops
from replicate.emit.process_group import ProcessGroup
from replicate.saving.resume.progress import Progress
from replicate.steps import short_batches
from replicate.tracing.tensors import Nest, tensors_in
from replicate.util import termination
from replicate.util.notices import warn

_SAMPLED = 2**15  # A digest reads about so many numbers of each tensor.


def digest_of(batch: Nest) -> int:
    """Return a checksum by which a batch is known again. It samples large tensors."""
    total = 0
    for tensor in tensors_in(batch):
        with tf.device(tensor.device):
            flat = tf.reshape(tensor, [-1])
            sample = flat[:: (flat.shape[0] // _SAMPLED) | 1].numpy()
        data = b"\0".join(sample) if sample.dtype == object else sample.tobytes()
        total = zlib.crc32(data, total)
    return total


class Replay:
    def __init__(
        self, epochs: keras_loops.Epochs, group: ProcessGroup, batches_in_a_step: int
    ) -> None:
        self._epochs, self._group, self._batches_in_a_step = epochs, group, batches_in_a_step

    def keep_the_shuffle(self, saved: int | None) -> int | None:
        """Give Keras's own shuffle a seed if it has none, and return that for the backup."""
        seed = secrets.randbits(30) if saved is None else saved
        is_offered = self._epochs.is_unseeded and not self._group.index
        if (seed := self._group.largest("the start of a call", seed if is_offered else -1)) < 0:
            return None
        self._epochs.shuffle_by(itertools.count(seed))
        return seed

    def pass_over_epochs(self, count: int) -> None:
        """Read past the data of the epochs that were done before.

        A seeded shuffle counts the epochs that are begun, so one batch of each will do.

        But a stream goes on where the last epoch ended, and an unknown length has to be found.
        """
        epochs, end = self._epochs, math.inf
        for epoch in range(count):
            reads_all = epochs.is_stream or (epochs.steps is None and not epoch)
            with epochs.ending_with_the_data():
                for first, *_, batches in epochs.as_keras_does():
                    reads = reads_all or not first
                    if not (self.take(batches) is not None if reads else first < end):
                        end = first
                        raise StopIteration

    def take(self, batches: Iterator[Nest]) -> list[Nest] | None:
        """Read one step's batches. Return None if no process has any more."""
        taken = list(itertools.islice(batches, self._batches_in_a_step))
        for batch in taken:
            short_batches.note(batch)
        found = self._group.anywhere("a step that was done before", bool(taken))
        if self._group.stopping:  # the backup is still the latest
            raise termination.ending()
        return taken if found else None

    def were_done(self, resumed: Progress, position: int, digests: list[int]) -> bool:
        """Tell whether the stopped run had batches with these digests at that position."""
        is_whole = (resumed.batch or 0) >= (self._epochs.steps or math.inf)
        is_trusted = resumed.digests is None and not self._epochs.is_unseeded  # an older backup
        differ = digests != (resumed.digests or [])[position:][: len(digests)]
        differ &= not (is_whole or is_trusted or self._group.index)
        if not self._group.anywhere("a step that was done before", differ):
            return True
        warn(
            f"The backup was made {resumed.batch} batches into epoch {resumed.epoch + 1}, but from "
            f"batch {position + 1} on the data is not known to be the same. The epoch goes on from "
            "there, so that no sample is left out, and some are seen twice. For an exact "
            "resumption, give any shuffle and augmentation a seed."
        )
        return False
