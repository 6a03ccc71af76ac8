"""Give back the batches that were read from a user's generator, which cannot be rewound."""

import collections
import itertools
import types
import weakref
from collections.abc import Generator, Iterator

from replicate.tracing.tensors import Nest

_owed: weakref.WeakKeyDictionary[Iterator[Nest], collections.deque[Nest]]
_owed = weakref.WeakKeyDictionary()


def borrow(generator: Iterator[Nest], count: int) -> Iterator[Nest]:
    """Yield so many of its next batches. The next loop that is given it starts with them."""
    owed = _owed.setdefault(generator, collections.deque())
    for batch in itertools.islice(generator, count):
        owed.append(batch)
        yield batch


def is_owed(data: object) -> bool:
    return isinstance(data, types.GeneratorType) and bool(_owed.get(data))


def given_back(generator: Iterator[Nest]) -> Generator[Nest, None, None]:
    """Yield the batches that were borrowed, and then the rest. To close this leaves it open."""
    owed = _owed[generator]
    while owed:
        yield owed.popleft()
    for batch in generator:  # noqa: UP028
        yield batch
