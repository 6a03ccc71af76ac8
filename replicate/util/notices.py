"""Give each of a model's warnings once, however often the model is traced or called."""

import inspect
import logging
import textwrap
import warnings
from typing import NamedTuple

logger = logging.getLogger("replicate")

# A notice is put down to the nearest caller that is in none of these packages.
_BETWEEN = frozenset(
    "concurrent contextlib functools keras keras_hub replicate tensorflow threading".split()
)


class ReplicateWarning(UserWarning):
    """The class of every warning that replicate gives. It points at your own line.

    Examples:
        >>> import warnings
        >>> warnings.filterwarnings("once", category=replicate.ReplicateWarning)
    """


def warn(message: str) -> None:
    """Give a `ReplicateWarning`, at the line of the user's that led here."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _BETWEEN and "__autograph_generated" not in frame.f_code.co_filename:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ReplicateWarning, stacklevel=level)


class OnOneDevice(NamedTuple):
    """A notice is about a whole call, or its gradient, that runs on one device."""

    case: str = ""


class Notices:
    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._given: set[str | OnOneDevice] = set()

    def give(self, message: str, about: str | OnOneDevice = "") -> None:
        """Warn of work that is not spread, or not exact, once `about` each thing.

        `strict` raises instead.
        """
        if self._strict:
            raise ValueError(f"{message} This is an error because of `strict=True`.")
        self.warn(message, about)

    def has_run_on_one_device(self) -> bool:
        return any(isinstance(about, OnOneDevice) for about in self._given)

    def warn(self, message: str, about: str | OnOneDevice = "") -> None:
        """Warn of an intended difference, which `strict=True` allows."""
        if (about or message) not in self._given:
            self._given.add(about or message)
            warn(message)


def summary_of(error: BaseException) -> str:
    """Return the error's type and what it says, in a line.

    Keras puts that in bold, after its own words.
    """
    text = str(error).strip()
    text = text.rpartition("\x1b[1m")[2].partition("\x1b[0m")[0]
    return f"{type(error).__name__}: {textwrap.shorten(text, 200)}"
