"""Find the tensors that a traced call has left on objects, and put others in their places.

Only an entry that holds such a tensor is written, so what other threads do meanwhile stays done.
"""

import collections
import types
from collections.abc import Callable, Hashable
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_calls, tf_graphs

Change = Callable[[tf.Tensor], tf.Tensor]

_CLOSED = (keras.Variable, tf.Variable, keras.Layer, keras.Metric, tf.Graph, tf.Operation)


class Leftovers:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[object, dict[Hashable, object]]] = {}

    def watch(self, holder: object) -> None:
        """Note what an object or a container holds before the call."""
        self._watched.setdefault(id(holder), (holder, _entries(holder)))

    def replace(self, results: object, change: Change) -> None:
        """Change the tensors that have been left anywhere, and those inside returned objects."""
        seen = set(self._watched)
        for holder, before in self._watched.values():
            for key, value in _entries(holder).items():
                if value is not before.get(key):
                    _replace_entry(holder, key, value, change, seen)
        for leaf in tf.nest.flatten(results):
            if not isinstance(leaf, tf.Tensor | tf_graphs.CompositeTensor):
                _replaced(leaf, change, seen)


def _entries(holder: Any) -> dict[Hashable, object]:
    if isinstance(holder, dict):
        return dict(list(holder.items()))
    if isinstance(holder, list | collections.deque):
        return dict(enumerate(list(holder)))
    if isinstance(holder, types.CellType):
        return {} if holder == types.CellType() else {"cell_contents": holder.cell_contents}
    slots = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
    found = {name: getattr(holder, name, None) for name in slots if not name.startswith("__")}
    found |= dict(getattr(holder, "__dict__", {}))
    is_layer = isinstance(holder, keras.Operation)
    return {k: v for k, v in found.items() if not (is_layer and keras_calls.is_set_by_a_call(k))}


def _replace_entry(holder: Any, key: Any, value: object, change: Change, seen: set[int]) -> None:
    if (new := _replaced(value, change, seen)) is value:
        return
    if isinstance(holder, dict | list | collections.deque):
        holder[key] = new
    elif isinstance(holder, type):
        setattr(holder, key, new)
    elif key in getattr(holder, "__dict__", ()):  # past any `__setattr__` of its own
        vars(holder)[key] = new
    else:
        object.__setattr__(holder, key, new)


def _replaced(thing: Any, change: Change, seen: set[int]) -> Any:
    """Return the thing with its tensors changed. A mutable thing is changed in place."""
    if isinstance(thing, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
        return change(thing)
    if isinstance(thing, tuple):
        new = [_replaced(item, change, seen) for item in thing]
        is_same = all(a is b for a, b in zip(new, thing, strict=True))
        return thing if is_same else getattr(type(thing), "_make", type(thing))(new)
    if id(thing) in seen or isinstance(thing, (*_CLOSED, type, types.ModuleType)):
        return thing
    seen.add(id(thing))
    if isinstance(thing, types.FunctionType):
        _replaced(thing.__closure__, change, seen)
    else:
        for key, value in _entries(thing).items():
            _replace_entry(thing, key, value, change, seen)
    return thing
