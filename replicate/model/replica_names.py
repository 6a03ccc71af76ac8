"""Name the copies of layers that replicas make."""

from collections.abc import Iterable


class NameUniquifier:
    """This gives out readable names that are new, and that depend on its inputs alone."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def for_replica(self, name: str, replica: int) -> str:
        wanted = unique = f"{name}_replica_{replica}"
        attempt = 1
        while unique in self._taken:
            attempt += 1
            unique = f"{wanted}_{attempt}"
        self._taken.add(unique)
        return unique
