"""Send the next batch's inputs to the GPUs during this step.

A step's graph reads its slices of an input from a variable on each GPU, and leaves the next
batch's there. If they are not this batch's, as at the start of an epoch, they are sent first.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from replicate._compat import keras_variables, tf_functions, tf_tapes
from replicate.emit.slices import Count, Slices
from replicate.feeding import lookahead
from replicate.tracing.tensors import Nest
from replicate.util import devices

SOURCE = "CPU:0"  # where tf.data leaves its batches
_LEAST_BYTES = 2**14  # a shorter copy takes no less time
_BYTES = (tf.int8, tf.uint8, tf.int64)  # as well as floats. No GPU holds a variable of int32.


class _RunningStep(NamedTuple):
    batch: Nest
    stack: contextlib.ExitStack


class Prefetcher:
    """This prefetches for one of Keras's step functions."""

    def __init__(self, gpus: Sequence[str], slices: Callable[[Count], Slices]) -> None:
        self.gpus, self.slices = gpus, slices
        self._inputs: dict[tuple[int, tf.DType], Prefetched] = {}
        self._thread, self._lock = threading.local(), threading.RLock()

    @contextlib.contextmanager
    def stepping(self, batch: Nest) -> Iterator[None]:
        """Enter this around the call of the step's graph on that batch."""
        with contextlib.ExitStack() as stack:
            self._thread.step = _RunningStep(batch, stack)
            stack.callback(delattr, self._thread, "step")
            yield

    def inputs(self, data: Nest) -> dict[int, "Prefetched"]:
        """Return the inputs that are worth sending ahead, by id, while the step is traced."""
        step, found = getattr(self._thread, "step", None), {}
        traced, real = tf.nest.flatten(data), tf.nest.flatten(step.batch) if step else []
        for position, (tensor, given) in enumerate(zip(traced, real, strict=False)):
            if len(traced) == len(real) and _can_be_sent_ahead(tensor, given):
                key = position, tensor.dtype
                if key not in self._inputs:
                    self._inputs[key] = Prefetched(self, *key)
                found[id(tensor)] = self._inputs[key]
        return found

    def step(self) -> _RunningStep:
        """Return the step that this thread is in.

        It has the GPUs' variables to itself until it ends.
        """
        step = self._thread.step
        step.stack.enter_context(self._lock)
        return step


class Prefetched:
    """One prefetched input, such as the images."""

    def __init__(self, prefetcher: Prefetcher, position: int, dtype: tf.DType) -> None:
        self._prefetcher, self._position, self._dtype = prefetcher, position, dtype
        self._stores = []
        for gpu in prefetcher.gpus:
            with tf.init_scope(), tf.device(gpu):
                self._stores.append(keras_variables.new_store(dtype.name))
        self._held: Nest = None  # the input whose slices they hold
        self._senders: dict[int, Callable[[tf.Tensor], None]] = {}  # by the input's rank

    def slices(self) -> list[tf.Tensor]:
        """Read this batch's slices, in the step's graph."""
        found = []
        for store in self._stores:
            with tf.device(store.device), tf_tapes.stop_recording():
                found.append(tf.raw_ops.ReadVariableOp(resource=store.handle, dtype=self._dtype))
        return found

    def upcoming(self, like: tf.Tensor) -> tf.Tensor:
        """Return the next batch's input, in the step's graph.

        It has no rows if it is not to be sent.
        """
        spec = tf.TensorSpec([None, *like.shape[1:]], self._dtype)
        return tf_functions.fed_at_each_call(self._before_step, spec)

    def store(self, slices: Sequence[tf.Tensor]) -> None:
        for store, own in zip(self._stores, slices, strict=True):
            with tf.device(store.device), tf_tapes.stop_recording():
                tf.raw_ops.AssignVariableOp(resource=store.handle, value=own)

    def _send(self, whole: tf.Tensor) -> None:
        if (rank := whole.shape.rank) not in self._senders:
            function = tf.function(self._split_and_store, autograph=False)
            spec = tf.TensorSpec([None] * rank, self._dtype)
            self._senders[rank] = function.get_concrete_function(spec)
        self._senders[rank](whole)

    def _split_and_store(self, whole: tf.Tensor) -> None:
        with tf.device(SOURCE):
            self.store(self._prefetcher.slices(tf.shape(whole)[0]).split(whole, copy=True))

    def _before_step(self) -> tf.Tensor:
        step = self._prefetcher.step()
        given, held, self._held = tf.nest.flatten(step.batch)[self._position], self._held, None
        with tf.device(SOURCE):
            if given is not held:
                self._send(tf.convert_to_tensor(given, self._dtype))
            following = lookahead.after(step.batch)
            coming = None if following is None else tf.nest.flatten(following)[self._position]
            # The step splits it as it does its own batch.
            if coming is None or coming.shape != given.shape:
                return tf.zeros([0, *given.shape[1:]], self._dtype)

        def note_arrival(kind: type[BaseException] | None, *_: object) -> None:
            self._held = None if kind else coming

        step.stack.push(note_arrival)
        return coming


def _can_be_sent_ahead(tensor: Nest, given: Nest) -> bool:
    if not isinstance(tensor, tf.Tensor) or not tensor.shape.rank:
        return False
    on_host = not tf.is_tensor(given) or devices.short_name(given.device) == SOURCE
    size = (tf.TensorShape(given.shape).num_elements() or 0) * tensor.dtype.size
    return on_host and is_worthwhile(tensor, size)


def is_worthwhile(tensor: tf.Tensor, size: int) -> bool:
    return size >= _LEAST_BYTES and (tensor.dtype.is_floating or tensor.dtype in _BYTES)
