"""Set XLA's flags in a running process. TensorFlow reads them from the environment just once."""

import ctypes
import functools
import itertools
import os
from pathlib import Path

import tensorflow as tf

_VECTOR = "St6vectorIN3tsl4FlagESaIS2_EE"
# These C++ functions list the flags that each environment variable takes.
_LISTERS = {
    "TF_XLA_FLAGS": f"_ZN10tensorflow33AppendMarkForCompilationPassFlagsEP{_VECTOR}",
    "XLA_FLAGS": f"_ZN3xla23AppendDebugOptionsFlagsEP{_VECTOR}PNS_12DebugOptionsE",
}
_PARSER = (
    "_ZN3xla33ParseFlagsFromEnvAndIgnoreUnknownESt17basic_string_viewIcSt11char_traitsIcEE"
    "RKSt6vectorIN3tsl4FlagESaIS6_EE"
)
_serials = itertools.count()


@functools.cache
def _library(part: str = "cc") -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), f"libtensorflow_{part}.so.2")))


@functools.cache
def _flags(variable: str) -> ctypes.Array[ctypes.c_void_p]:
    """List the flags where TensorFlow reads them. In 2.19 the other library has an unread copy."""
    name, vector = _LISTERS[variable], (ctypes.c_void_p * 3)()  # an empty std::vector
    _library("framework" if hasattr(_library("framework"), name) else "cc")[name](vector, None)
    return vector


def _parser() -> str | None:
    """Return the parser's name. Later versions take one more argument."""
    return next((name for name in (f"{_PARSER}b", _PARSER) if hasattr(_library(), name)), None)


def can_be_set() -> bool:
    """Tell whether this build of TensorFlow exports what it takes. Ask only on Linux."""
    return bool(_parser()) and all(hasattr(_library(), name) for name in _LISTERS.values())


def is_set_by_user(variable: str, *words: str) -> bool:
    """Tell whether the environment variable has one of the words, or names a file of flags."""
    given = os.environ.get(variable, "").strip()
    return any(word in given for word in words) or given[:1] not in ("", "-")


def set_flags(variable: str, text: str) -> None:
    """Do as if the `text` had stood in that environment variable."""
    name = f"REPLICATE_FLAGS_{next(_serials)}"  # XLA remembers each variable that it has read.
    os.environ[name] = text
    try:
        parse = _library()[_parser() or _PARSER]
        parse(ctypes.c_size_t(len(name)), name.encode(), _flags(variable), ctypes.c_bool(False))
    finally:
        del os.environ[name]
