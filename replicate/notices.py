"""Warnings that a model gives once, however often it is traced or called."""

import warnings


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, UserWarning, stacklevel=2)
