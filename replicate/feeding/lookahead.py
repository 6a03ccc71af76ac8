"""Let a step see the next batch, while Keras's loop takes its batches as it always does."""

import concurrent.futures
import contextvars
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import tf_datasets
from replicate.tracing import ops
from replicate.tracing.tensors import Nest
from replicate.util.changes import Scope, holding

# The next batch may be waiting for a callback of this step, so a step does not wait long for it.
_PATIENCE = 0.01  # seconds


@dataclasses.dataclass
class Loop:
    """A loop of Keras's. Outside one, no step looks ahead and no batch is short."""

    model: keras.Model | None = None  # if its steps may look ahead
    steps: int | None = None  # in an epoch, if the user has said
    has_epochs: bool = False  # which may end in a short batch
    first: Nest = None  # the specs of its first batch
    batches: "Batches | None" = None  # the iterator that was read last


_loop: contextvars.ContextVar[Loop] = contextvars.ContextVar("loop")


def in_loop(loop: Loop) -> Scope:
    return holding(_loop, loop)


def ongoing() -> Loop:
    return _loop.get(Loop())


def strategy_of(model: keras.Model, strategy: tf.distribute.Strategy) -> Any:
    """Return a strategy whose datasets can be peeked into.

    Keras hands each dataset to the model's strategy, and iterates over what comes back.
    """
    return _Strategy(strategy) if ongoing().model is model else strategy


def after(batch: Nest) -> Nest:
    """Return the batch that follows this one in its epoch, or None if there is none yet."""
    loop = ongoing()
    if not loop.batches or loop.batches.last is not batch:
        return None
    return None if loop.steps and not loop.batches.taken % loop.steps else loop.batches.peek()


class Batches:
    """An iterator that can be peeked into. An error in the data is raised in its turn."""

    def __init__(self, iterator: Iterator[Nest], element_spec: Nest) -> None:
        self._iterator, self.element_spec = iterator, element_spec
        self._next: concurrent.futures.Future[Nest] | None = None
        self.last: Nest = None
        self.taken = 0

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Nest:
        peeked, self._next = self._next, None
        self.last = peeked.result() if peeked else next(self._iterator)
        self.taken += 1
        if (loop := ongoing()).model is not None:
            loop.batches = self
        return self.last

    def peek(self) -> Nest:
        if self._next is None:
            self._next = concurrent.futures.Future()
            # An executor's thread would keep Python from exiting while a generator is blocked.
            threading.Thread(target=self._read, args=[self._next], daemon=True).start()
        done, _ = concurrent.futures.wait([self._next], _PATIENCE)
        return self._next.result() if done and not self._next.exception() else None

    def _read(self, into: "concurrent.futures.Future[Nest]") -> None:
        try:
            into.set_result(next(self._iterator))
        except Exception as error:
            into.set_exception(error)


class Watched:
    """An iterator that shows each batch to `see`, as a step takes it."""

    def __init__(
        self, iterator: Iterator[Nest], element_spec: Nest, see: Callable[[Nest], None]
    ) -> None:
        self._iterator, self.element_spec, self._see = iterator, element_spec, see

    def __iter__(self) -> "Watched":
        return self

    def __next__(self) -> Nest:
        self._see(batch := next(self._iterator))
        return batch


class Taken(list[Nest]):
    """The batches of one step, taken out of Keras's iterator ahead of it."""

    def __init__(self, data: Iterable[Nest], count: int, source: object = None) -> None:
        """`source` is that iterator, if `data` is made from it."""
        super().__init__(itertools.islice(data, count))
        self.element_spec = getattr(data if source is None else source, "element_spec", None)
        if not self:
            raise StopIteration


class _Wrapper:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Dataset(_Wrapper):
    def __iter__(self) -> Batches:
        return Batches(iter(self._inner), self._inner.element_spec)


class _Strategy(_Wrapper):
    def experimental_distribute_dataset(self, dataset: tf.data.Dataset, *args: Any) -> Any:
        dataset = self._inner.experimental_distribute_dataset(dataset, *args)
        return _Dataset(dataset) if _may_be_read_early(dataset) else dataset


def _may_be_read_early(dataset: tf.data.Dataset) -> bool:
    """Tell whether the dataset is prefetched anyway, or reads nothing a callback could change."""
    if tf_datasets.is_prefetched(dataset):
        return True
    inner = ops.within(
        op for graph in tf_datasets.graphs_of(dataset) for op in graph.get_operations()
    )
    if any(op.type in ops.PYTHON or any(t.dtype == tf.resource for t in op.inputs) for op in inner):
        return False
    return all(map(_may_be_read_early, tf_datasets.inputs_of(dataset)))
