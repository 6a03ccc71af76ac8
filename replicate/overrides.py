"""Change an attribute of one object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Shadow attributes on this instance alone, unseen by Keras's attribute tracking."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
