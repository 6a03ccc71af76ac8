"""Cache weights on the devices from step to step, for as long as nothing assigns them.

TensorFlow never writes into a buffer that a tensor still holds: an assignment of any kind, from
any graph, gives the variable a new one. So to hold the value that was sent, and to compare its
address with the variable's, sees every assignment and reads no weight. On a GPU that would
synchronise it, so there the addresses are compared only if something has touched a weight.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_variables, tf_functions, tf_tapes
from replicate.ir.actions import Slot
from replicate.ir.layout import Layout, Policy, is_gpu
from replicate.ir.parameters import FlatParameter
from replicate.lowering.kernels import Function, plain_function
from replicate.plan import scheduler
from replicate.runtime import assignments
from replicate.runtime.emitter import Executable
from replicate.runtime.process_group import ProcessGroup
from replicate.runtime.slices import Slices

_pointer_in = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(tensor: tf.Tensor) -> int:
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return _pointer_in(capsule, b"dltensor")[0]  # DLPack's first field


@functools.lru_cache(maxsize=256)
def _functions(
    flat_parameter: FlatParameter, layout: Layout, policy: Policy
) -> tuple[Function, Function]:
    """Return a function that reads the weights, and one that sends them to each device."""
    executable = Executable(scheduler.refill(flat_parameter, layout, policy), {}, recompute=False)
    places = list(zip(flat_parameter.parameters, flat_parameter.owners, strict=True))

    def read(handles: list[tf.Tensor]) -> list[tf.Tensor]:
        weights = []
        for handle, (parameter, owner) in zip(handles, places, strict=True):
            # After a sparse update TensorFlow gives every read a copy, at a new address.
            with (
                tf.device(owner),
                tf.control_dependencies([tf.raw_ops.DisableCopyOnRead(resource=handle)]),
            ):
                weights.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=parameter.dtype))
        return weights

    def send(weights: list[tf.Tensor]) -> list[tf.Tensor]:
        values = {}
        for weight, (parameter, owner) in zip(weights, places, strict=True):
            if block := parameter.block:
                start = [block.start * (axis == block.axis) for axis in range(len(parameter.shape))]
                with tf.device(owner):
                    weight = tf.slice(weight, start, parameter.shape)
            values[Slot(parameter.weight, None, owner)] = weight
        return executable.run(values, Slices(1, 1), ProcessGroup(), keep=False)

    handles = [tf.TensorSpec((), tf.resource)] * len(places)
    weights = [
        tf.TensorSpec(p.block.whole_shape if p.block else p.shape, p.dtype) for p, _ in places
    ]
    return plain_function(read, handles), plain_function(send, weights)


class CacheUser:
    """This stands for a kind of step.

    The copies that it reads are cached for as long as it lives.
    """


class _CachedCopies:
    """These are the copies of one flat parameter, one on each of its devices."""

    def __init__(
        self,
        flat_parameter: FlatParameter,
        variables: Sequence[keras.Variable],
        layout: Layout,
        policy: Policy,
    ) -> None:
        self.users: weakref.WeakSet[CacheUser] = weakref.WeakSet()
        self.graphs: weakref.WeakSet[CacheUser] = weakref.WeakSet()  # they read it without asking
        self._seen: tuple[list[int], list[tf.Tensor]] = [], []
        self.stores = []
        for device in flat_parameter.devices:
            with tf.device(device):
                self.stores.append(keras_variables.new_store(flat_parameter.parameters[0].wire))
        self._variables = variables
        self._is_on_gpus = any(map(is_gpu, flat_parameter.owners))
        self._handles: set[int] | None = None
        # Without their names, the weights of equal sections travel by the same functions.
        parameters = (p._replace(weight=str(i)) for i, p in enumerate(flat_parameter.parameters))
        nameless = flat_parameter._replace(parameters=tuple(parameters))
        self._read, self._send = _functions(nameless, layout, policy)

    @property
    def is_guarded(self) -> bool:
        """Tell whether it is filled, and any assignment since would have been heard of."""
        return bool(self._seen[0] and self._handles and not assignments.is_exposed(self._handles))

    def release(self) -> None:
        for store in self.stores if self._seen[0] else []:
            with tf.device(store.device):
                store.assign(tf.zeros([0], store.dtype))
        self._seen = [], []

    def refresh(self) -> None:
        weights = self._read(*(keras_variables.storage(v).handle for v in self._variables))
        addresses = list(map(address, weights))
        if addresses != self._seen[0]:
            with tf_functions.without_grappler():  # It finds nothing to improve in these copies.
                copies = self._send(*weights)
            for store, copy in zip(self.stores, copies, strict=True):
                with tf.device(store.device):
                    store.assign(copy)
            self._seen = addresses, list(weights)
            # The variables may have moved since the last time, and have other handles now.
            self._handles = assignments.watch(self._variables) if self._is_on_gpus else None


class WeightCache:
    def __init__(self, layout: Layout, policy: Policy) -> None:
        self._layout, self._policy, self._lock = layout, policy, threading.RLock()
        self.monitor = assignments.WriteMonitor()
        self._copies: dict[Hashable, _CachedCopies] = {}
        self._running: dict[int, list[CacheUser]] = {}  # by thread, from the outermost

    @contextlib.contextmanager
    def running(self, user: CacheUser) -> Iterator[None]:
        """Bring up to date the copies that this kind of step reads, and free the others."""
        with self._lock:
            own = self._running.setdefault(threading.get_ident(), [])
            own.append(user)
            active = {each for users in self._running.values() for each in users}
        try:
            with self._lock, tf_tapes.stop_recording():
                self._copies = {key: own for key, own in self._copies.items() if own.users}
                for copies in self._copies.values():
                    if copies.users.isdisjoint(active):
                        copies.release()
                is_quiet = self.monitor.saw_no_write_since(user)
                for copies in self._copies.values():
                    if user in copies.graphs and not (is_quiet and copies.is_guarded):
                        copies.refresh()
                self.monitor.note(user)
            yield
        finally:
            own.pop()

    def tensors(
        self, flat_parameter: FlatParameter, variables: Sequence[keras.Variable]
    ) -> list[tf.Tensor]:
        """Return the cached flat parameter on each device."""
        wire, is_eager = flat_parameter.parameters[0].wire, tf.executing_eagerly()
        starts = tuple(p.block and p.block.start for p in flat_parameter.parameters)
        key = tuple(map(id, variables)), starts, flat_parameter.owners, flat_parameter.devices, wire
        with self._lock, tf.init_scope(), tf_tapes.stop_recording():
            if key not in self._copies:
                self._copies[key] = _CachedCopies(
                    flat_parameter, variables, self._layout, self._policy
                )
            copies, user = self._copies[key], self._running.get(threading.get_ident(), [])[-1:]
            copies.users.update(user)
            copies.graphs.update([] if is_eager else user)
            copies.refresh()
        found = []
        for store in copies.stores:
            with tf.device(store.device), tf_tapes.stop_recording():
                flat = tf.raw_ops.ReadVariableOp(resource=store.handle, dtype=wire)
                flat.set_shape([flat_parameter.elements])
                found.append(flat)
        return found
