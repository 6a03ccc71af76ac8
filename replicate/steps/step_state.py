"""Find all that a training step may change, and keep its values."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs, keras_variables, tf_functions, tf_graphs, tf_variables
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import training_variables
from replicate.tracing import ops, tf_random, user_code

_Self = TypeVar("_Self")
_BUILT = keras.Layer, keras.Metric, keras.Optimizer, keras.Variable, tf.Variable
_TABLE_WRITES = frozenset({"LookupTableImportV2", "LookupTableInsertV2", "LookupTableRemoveV2"})


class Resource(NamedTuple):
    """A variable or a mutable lookup table, known by its handle."""

    handle: tf.Tensor
    dtypes: tuple[tf.DType, ...]  # A variable has one. A table has its keys' and its values'.

    @classmethod
    def of(cls, variable: keras.Variable) -> "Resource":
        store = keras_variables.storage(variable)
        return cls(store.handle, (store.dtype,))

    def read(self) -> list[np.ndarray]:
        with tf.init_scope(), tf.device(self.handle.device):
            if len(self.dtypes) == 1:
                found = [tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtypes[0])]
            else:
                keys, values = self.dtypes
                found = tf.raw_ops.LookupTableExportV2(
                    table_handle=self.handle, Tkeys=keys, Tvalues=values
                )
            return [tensor.numpy() for tensor in found]

    def write(self, arrays: Sequence[np.ndarray]) -> None:
        with tf.init_scope(), tf.device(self.handle.device):
            first, *others = map(tf.constant, arrays, self.dtypes)
            if others:
                tf.raw_ops.LookupTableImportV2(
                    table_handle=self.handle, keys=first, values=others[0]
                )
            else:
                tf.raw_ops.AssignVariableOp(resource=self.handle, value=first)


def variables_of(template: keras.Model) -> list[keras.Variable]:
    """Return every Keras variable that a training step may change."""
    found = [*layer_traits.variables_of(template), *training_variables(template)]
    return list({id(v): v for v in [*found, *_seeds()]}.values())


def _seeds() -> list[keras.Variable]:
    return [keras_variables.global_seed(), tf_random.state()]


def written_in(graph: tf.Graph) -> list[Resource]:
    """Return the variables and tables that a finished graph may write."""
    found = []
    for captured, inner in tf_variables.state_in(graph):
        if tf_variables.writers(inner) and (handle := _eager(captured)) is not None:
            dtypes = _dtypes_of_table(inner) or (tf_variables.variable_dtype(handle),)
            found += [Resource(handle, dtypes)] if all(dtypes) else []
    return found


def _eager(handle: tf.Tensor | None) -> tf.Tensor | None:
    """Follow a handle out of the graphs that pass it in, unless one of them has made it."""
    while handle is not None and tf.is_symbolic_tensor(handle):
        handle = next((outer for outer, own in handle.graph.captures if own is handle), None)
    return handle


def _dtypes_of_table(handle: tf.Tensor) -> tuple[tf.DType, ...]:
    """Return the types of a table's keys and values, if the graph writes to one by that handle."""
    users = list(_users_of(handle))
    if _TABLE_WRITES.isdisjoint(op.type for op in users):
        return ()
    typed = (op for op in users if "Tout" in op.node_def.attr)
    return next(((op.get_attr("Tin"), op.get_attr("Tout")) for op in typed), ())


def _users_of(handle: tf.Tensor) -> Iterator[tf.Operation]:
    for op in handle.consumers():
        if op.type not in ops.CONTAINERS:
            yield op
            continue
        from_end = [i - len(op.inputs) for i, given in enumerate(op.inputs) if given is handle]
        for graph in tf_graphs.called_graphs(op):
            for position in from_end:
                yield from _users_of(graph.inputs[position])


class SavedState:
    """This keeps values in the host's memory, and puts them back at its exit."""

    def __init__(self, template: keras.Model) -> None:
        self._template = template
        self._values: dict[int, tuple[Resource, list[np.ndarray]]] = {}

    def add(self, graph: tf.Graph | None = None) -> None:
        """Save what the graph may write, or with none the model's variables, unless that is done.

        Call it before a graph's first run, since a step may build variables as it is traced.
        """
        is_all_seen = graph and ops.PYTHON.isdisjoint(tf_functions.op_types_in(graph))
        listed = map(Resource.of, _seeds() if is_all_seen else variables_of(self._template))
        for resource in [*listed, *(written_in(graph) if graph else [])]:
            if id(resource.handle) not in self._values:
                self._values[id(resource.handle)] = resource, resource.read()

    def restore(self) -> None:
        for resource, arrays in self._values.values():
            resource.write(arrays)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


@contextlib.contextmanager
def keeping_attributes(template: keras.Model) -> Iterator[None]:
    """Put back what a step's Python code sets on the model's own layers, such as a counter.

    It is for a step that the user has asked to try. What lies outside the model is left as it is,
    since other threads may use that.
    """
    code = user_code.of_training(template)
    layers = [layer for layer in keras_graphs.layers_in(template) if code.effect and layer.built]
    attributes = [
        (vars(layer), {name: vars(layer)[name] for name in code.assigned & vars(layer).keys()})
        for layer in layers
    ]
    containers = [
        (held, list(held.items() if isinstance(held, dict) else held))
        for layer in filter(layer_traits.runs_own_code, layers)
        for name, held in vars(layer).items()
        if name in code.mutated and isinstance(held, list | dict)
    ]
    try:
        yield
    finally:
        for own, before in attributes:
            for name in (code.assigned & own.keys()) - before.keys():
                if not isinstance(own[name], _BUILT):
                    del own[name]
            own.update(before)
        for held, items in containers:
            held.clear()
            (held.update if isinstance(held, dict) else held.extend)(items)
