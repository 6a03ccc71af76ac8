"""Cache weights on the devices from step to step, for as long as nothing assigns them.

TensorFlow never writes into a buffer that a tensor still holds: an assignment of any kind, from
any graph, gives the variable a new one. So to hold the value that was sent, and to compare its
address with the variable's, sees every assignment and reads no weight. That is done
before each step, and waits for the GPUs that own such weights.

An assignment within the step is found in its finished graph, which then sends those weights itself.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate._compat import keras_variables, tf_functions, tf_graphs, tf_tapes, tf_variables
from replicate.emit.emitter import Executable
from replicate.emit.process_group import ALONE
from replicate.emit.slices import Slices
from replicate.ir.actions import Slot
from replicate.ir.layout import Layout, Policy
from replicate.ir.parameters import FlatParameter
from replicate.lowering.kernels import Function, plain_function
from replicate.plan import scheduler
from replicate.tracing import ops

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
        return executable.run(values, Slices(1, 1), ALONE, keep=False)

    handles = [tf.TensorSpec((), tf.resource)] * len(places)
    weights = [
        tf.TensorSpec(p.block.whole_shape if p.block else p.shape, p.dtype) for p, _ in places
    ]
    return plain_function(read, handles), plain_function(send, weights)


class CacheUser:
    """A kind of step. The copies that it reads are cached for as long as it lives."""

    def __init__(self) -> None:
        self.assigned: set[int] = set()  # the variables that its graphs may write, by their ids


class _CachedCopies:
    """The copies of one flat parameter, one on each of its devices."""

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
        self.variables = variables
        # Without their names, the weights of equal sections travel by the same functions.
        parameters = (p._replace(weight=str(i)) for i, p in enumerate(flat_parameter.parameters))
        nameless = flat_parameter._replace(parameters=tuple(parameters))
        self._read, self.send = _functions(nameless, layout, policy)

    def release(self) -> None:
        if not self._seen[0]:
            return
        for store in self.stores:
            with tf.device(store.device):
                store.assign(tf.zeros([0], store.dtype))
        self._seen = [], []

    def refresh(self) -> None:
        weights = self._read(*(keras_variables.storage(v).handle for v in self.variables))
        addresses = list(map(address, weights))
        if addresses != self._seen[0]:
            with tf_functions.without_grappler():  # It finds nothing to improve in these copies.
                copies = self.send(*weights)
            for store, copy in zip(self.stores, copies, strict=True):
                with tf.device(store.device):
                    store.assign(copy)
            self._seen = addresses, list(weights)


class _Reading(NamedTuple):
    """A graph's reading of cached copies."""

    copies: _CachedCopies
    weights: Sequence[tf.Tensor]  # as the step itself has read them from their variables
    landings: list[tf.Tensor]  # There is an `Identity` of the copy on each device.


class WeightCache:
    def __init__(self, layout: Layout, policy: Policy) -> None:
        self._layout, self._policy, self._lock = layout, policy, threading.RLock()
        self.eager_calls = {False: CacheUser(), True: CacheUser()}  # by whether a tape is open
        self._copies: dict[Hashable, _CachedCopies] = {}
        self._running: dict[int, list[CacheUser]] = {}  # by thread, from the outermost
        self._unsettled: dict[tf.Graph, list[_Reading]] = {}  # of graphs that are being traced

    @contextlib.contextmanager
    def running(self, user: CacheUser) -> Iterator[None]:
        """Bring up to date the copies that this kind of step reads, and free the others."""
        with self._lock:
            own = self._running.setdefault(threading.get_ident(), [])
            own.append(user)
        try:
            with self._lock, tf_tapes.stop_recording():
                active = {each for users in self._running.values() for each in users}
                self._copies = {key: own for key, own in self._copies.items() if own.users}
                for copies in self._copies.values():
                    if copies.users.isdisjoint(active):
                        copies.release()
                for copies in self._copies.values():
                    if user in copies.graphs:
                        copies.refresh()
            yield
        finally:
            with self._lock:
                own.pop()

    def tensors(
        self,
        flat_parameter: FlatParameter,
        variables: Sequence[keras.Variable],
        weights: Sequence[tf.Tensor],
    ) -> list[tf.Tensor]:
        """Return the flat parameter on each device. The call read `weights` from `variables`."""
        wire, is_eager = flat_parameter.parameters[0].wire, tf.executing_eagerly()
        starts = tuple(p.block and p.block.start for p in flat_parameter.parameters)
        key = tuple(map(id, variables)), starts, flat_parameter.owners, flat_parameter.devices, wire
        with self._lock, tf.init_scope(), tf_tapes.stop_recording():
            if key not in self._copies:
                self._copies[key] = _CachedCopies(
                    flat_parameter, variables, self._layout, self._policy
                )
            copies = self._copies[key]
            copies.users.update(self._user())
            if is_eager:
                copies.refresh()
        found = []
        for store in copies.stores:
            with tf.device(store.device), tf_tapes.stop_recording():
                flat = tf.raw_ops.ReadVariableOp(resource=store.handle, dtype=wire)
                flat.set_shape([flat_parameter.elements])
                found.append(flat if is_eager else tf.identity(flat))
        if not is_eager:
            self._settle_later(_Reading(copies, weights, found))
        return found

    def _user(self) -> list[CacheUser]:
        """Return the kind of step that this thread is running, if there is one."""
        return self._running.get(threading.get_ident(), [])[-1:]

    def _settle_later(self, reading: _Reading) -> None:
        graph = tf.compat.v1.get_default_graph()
        readings = self._unsettled.setdefault(graph, [])
        readings.append(reading)
        if len(readings) == 1:
            tf_functions.after_tracing(graph, functools.partial(self._settle, graph))

    def _settle(self, graph: tf.Graph, effects: Collection[tf.Operation] | None) -> None:
        """Let a finished graph read the copies of what it never writes. It sends the others."""
        users, state = self._user(), tf_variables.state_in(graph)
        written = {id(handle) for handle, inner in state if tf_variables.writers(inner)}
        # Python code may assign anything, unseen.
        is_known = effects is not None and ops.PYTHON.isdisjoint(tf_functions.op_types_in(graph))
        for copies, weights, landings in self._unsettled.pop(graph):
            assigned = {
                id(variable)
                for variable, weight in zip(copies.variables, weights, strict=True)
                if not (is_known and users and getattr(weight, "graph", None) is graph)
                or id(keras_variables.storage(variable).handle) in written
            }
            for user in users:
                user.assigned |= assigned
            with tf_tapes.stop_recording():
                if assigned:
                    for landing, sent in zip(landings, copies.send(*weights), strict=True):
                        tf_graphs.set_input(landing.op, 0, sent)
                else:
                    with self._lock, tf.init_scope():
                        copies.graphs.update(users)
                        copies.refresh()
