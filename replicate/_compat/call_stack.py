"""Look up the call stack, for what TensorFlow does not tell the code that it calls."""

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

T = TypeVar("T")
_MOST_ITEMS = 100  # A larger container holds data.


def callers() -> Iterator[tuple[tuple[str, str], types.FrameType]]:
    """Yield each caller's module and function, with its frame, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield (frame.f_globals.get("__name__", ""), frame.f_code.co_name), frame


def held_by_callers(kind: type[T]) -> list[T]:
    """Return the objects of that class that the callers name, or that such an object holds."""
    named: list[object] = []
    for (module, _), frame in callers():
        if not module.startswith(("keras.", "replicate.", "tensorflow.")):
            names, own = frame.f_code.co_names, frame.f_locals
            named += [frame.f_globals.get(name) for name in names]
            named += [] if own is frame.f_globals else list(own.values())
    members = [member for thing in named for member in _members(thing)]
    found = [*named, *members, *(inner for member in members for inner in _members(member))]
    by_id = {id(each): cast(T, each) for each in found if issubclass(type(each), kind)}
    return list(by_id.values())


def _members(thing: object) -> Iterable[object]:
    """Return a container's items, or an object's attributes. None of the object's code runs."""
    kind = type(thing)
    if issubclass(kind, types.ModuleType | type):
        return ()
    if not issubclass(kind, dict | list | tuple):
        has_attributes = kind.__dictoffset__ and kind.__getattribute__ is object.__getattribute__
        return list(vars(thing).values()) if has_attributes else ()
    assert isinstance(thing, dict | list | tuple)
    items = thing.values() if isinstance(thing, dict) else thing
    return list(items) if len(items) <= _MOST_ITEMS else ()
