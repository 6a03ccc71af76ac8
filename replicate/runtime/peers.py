"""The other processes that work on a batch."""

from typing import Any


class Peers:
    """With no others, every exchange gives back what it was given."""

    index = 0
    count = 1

    def replica_counts(self, own: int, settings: Any) -> list[int]:
        """How many replicas each process has. Their `settings` must be the same."""
        return [own]

    def adopt(self, template: Any) -> None:
        """Take the first process's values, if the template has new variables."""

    def total(self, structure: Any) -> Any:
        """Each tensor's sum over the processes. Gradients reach this process's part."""
        return structure

    def gather(self, structure: Any) -> list[Any]:
        """Every process's structure, in order. Gradients reach this process's part."""
        return [structure]

    def common(self, structure: Any) -> Any:
        """Mark gathered values as the same in every process, for second derivatives."""
        return structure

    def total_gradients(self, gradients: list[Any]) -> list[Any]:
        return gradients
