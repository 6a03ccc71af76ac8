"""The other processes that work on a batch."""

from typing import Any


class Peers:
    """With no others, every exchange gives back what it was given."""

    index = 0
    count = 1

    def replica_counts(self, own: int) -> list[int]:
        """How many replicas each process has."""
        return [own]

    def total(self, structure: Any) -> Any:
        """Each tensor's sum over the processes. Gradients reach this process's part."""
        return structure

    def gather(self, structure: Any) -> list[Any]:
        """Every process's structure, in order. Gradients reach this process's part."""
        return [structure]

    def total_gradients(self, gradients: list[Any]) -> list[Any]:
        return gradients
