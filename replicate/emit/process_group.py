"""Define the group of processes that work on a batch together."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from replicate.util import termination


class ProcessGroup:
    """A group of one process, so every exchange gives back what it was given."""

    index = 0
    count = 1
    sharded = False

    @property
    def stopping(self) -> bool:
        """Tell whether any had been told to terminate when they last met.

        All get the same answer.
        """
        return termination.is_requested()

    def anywhere(self, point: str, own: bool) -> bool:
        """Wait for all the processes to reach that point, and tell whether `own` holds for any."""
        return bool(self.largest(point, own))

    def largest(self, point: str, own: int) -> int:
        """Wait for all the processes to reach that point, and return their largest number."""
        return own

    def everyones(self, own: list[float]) -> list[float]:
        """Return all the processes' numbers, end to end."""
        return own

    def from_chief(self, data: bytes) -> bytes:
        return data

    def take_chiefs(self, template: keras.Model) -> None:
        """Take the first process's variables, those of the optimizers too."""

    def replica_counts(self, own: int, settings: Mapping[str, object]) -> list[int]:
        """Return how many replicas each process has. Their `settings` must be the same."""
        return [own]

    def adopt(self, template: keras.Model) -> None:
        """Take the first process's values, if the template has new variables."""

    def total(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return each tensor's sum over the processes."""
        return tensors

    def gather(self, tensors: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Return every process's tensors, in order."""
        return [tensors]


ALONE = ProcessGroup()
