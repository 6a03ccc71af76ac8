"""Change a user's object in a way that can be undone, for a while or for good.

A change returns its own undo. Attributes are set on the instance, unseen by Keras's tracking.
"""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Scope = contextlib.AbstractContextManager[object]
Undo = Callable[[Any], object]  # It is given the object again, so that it need not keep that alive.
Change = Callable[[Any], Undo]
T = TypeVar("T")

_ABSENT = object()
_lock = threading.Lock()
_lasting: dict[int, dict[str, Undo]] = {}  # by the object's id, and the change's name


def setting(name: str, value: object) -> Change:
    def change(target: object) -> Undo:
        before, vars(target)[name] = vars(target).get(name, _ABSENT), value
        return functools.partial(_restore, name, before)

    return change


def _restore(name: str, before: object, target: object) -> None:
    vars(target).pop(name, None)
    if before is not _ABSENT:
        vars(target)[name] = before


def keep(target: object, name: str, change: Change) -> None:
    """Make a change that lasts. If one of that name was made before, its undo serves for both."""
    undo = change(target)
    if id(target) not in _lasting:
        weakref.finalize(target, _lasting.pop, id(target), None)
    _lasting.setdefault(id(target), {}).setdefault(name, undo)


def kept(target: object) -> set[str]:
    return set(_lasting.get(id(target), ()))


def undo(target: object, name: str) -> None:
    _lasting[id(target)].pop(name)(target)


@contextlib.contextmanager
def undone_on_error(targets: Sequence[object]) -> Iterator[None]:
    """If the code inside fails, undo the lasting changes that it was the first to make."""
    before = list(map(kept, targets))
    try:
        yield
    except Exception:
        for target, names in zip(targets, before, strict=True):
            for name in kept(target) - names:
                undo(target, name)
        raise


@contextlib.contextmanager
def overridden(target: object, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while. A method is set for this thread alone."""
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            change = (_setting_by_thread if callable(value) else setting)(name, value)
            stack.callback(change(target), target)
        yield


@contextlib.contextmanager
def around(name: str, targets: Sequence[object], wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, have each target's method call `wrapper(target, method, ...)`."""
    with contextlib.ExitStack() as stack:
        for target in targets:
            wrapped = functools.partial(wrapper, target, current(target, name))
            stack.enter_context(overridden(target, **{name: wrapped}))
        yield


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


def _setting_by_thread(name: str, method: Callable[..., Any]) -> Change:
    def change(target: object) -> Undo:
        with _lock:
            shadow = vars(target).get(name)
            if not isinstance(shadow, _ByThread):
                shadow = vars(target)[name] = _ByThread(target, name)
            own = shadow.stacks.setdefault(threading.get_ident(), [])
            own.append(method)

        def undo(target: object) -> None:
            with _lock:
                own.pop()
                if not any(shadow.stacks.values()):
                    _restore(name, shadow.before, target)

        return undo

    return change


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
def holding(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Have the context variable hold this value meanwhile."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
