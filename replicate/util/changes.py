"""Change an attribute of one object, or a context variable, for a while."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Scope = contextlib.AbstractContextManager[object]

_lock = threading.Lock()
_ABSENT = object()
T = TypeVar("T")


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Have the context variable hold this value meanwhile."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def overridden(target: object, **attributes: Any) -> Iterator[None]:
    """Shadow attributes on this instance alone, unseen by Keras's attribute tracking.

    A method is shadowed for this thread alone, whatever other threads do meanwhile.
    """
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            stack.enter_context((_method if callable(value) else _value)(target, name, value))
        yield


@contextlib.contextmanager
def _value(target: object, name: str, value: object) -> Iterator[None]:
    before = vars(target).get(name, _ABSENT)
    vars(target)[name] = value
    try:
        yield
    finally:
        _restore(target, name, before)


def _restore(target: object, name: str, before: object) -> None:
    vars(target).pop(name, None)
    if before is not _ABSENT:
        vars(target)[name] = before


class _ByThread:
    def __init__(self, target: object, name: str) -> None:
        self.before, self.original = vars(target).get(name, _ABSENT), getattr(target, name)
        functools.update_wrapper(self, self.original, updated=())
        vars(self).update(getattr(self.original, "__dict__", {}) | vars(self))
        self.stacks: dict[int, list[Callable[..., Any]]] = {}

    def current(self) -> Callable[..., Any]:
        return (self.stacks.get(threading.get_ident()) or [self.original])[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.current()(*args, **kwargs)


def without_overrides(value: object) -> object:
    """Return what an instance's attribute holds of its own. A mere override holds None."""
    if not isinstance(value, _ByThread):
        return value
    return None if value.before is _ABSENT else value.before


def current(target: object, name: str) -> Callable[..., Any]:
    """Return the method as this thread sees it now, for an override that is to call it."""
    method = getattr(target, name)
    return method.current() if isinstance(method, _ByThread) else method


@contextlib.contextmanager
def _method(target: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        shadow = vars(target).get(name)
        if not isinstance(shadow, _ByThread):
            shadow = vars(target)[name] = _ByThread(target, name)
        shadow.stacks.setdefault(thread, []).append(method)
    try:
        yield
    finally:
        with _lock:
            shadow.stacks[thread].pop()
            if not any(shadow.stacks.values()):
                _restore(target, name, shadow.before)
