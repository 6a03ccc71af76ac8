"""Show Keras's variables to a trace as inputs that it is handed, and values that it returns.

So the host assigns a variable once, where the replicas would each have done so.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import keras
import tensorflow as tf

from replicate._compat import keras_variables, tf_graphs


class Variables(keras.StatelessScope):
    """Those in `direct` are read and assigned in place, by ops that then run once."""

    def __init__(self, graph: tf.Graph, direct: Collection[int] | None) -> None:
        """With `direct=None`, all the variables are used in place."""
        super().__init__(collect_losses=True)
        self._graph, self._direct = graph, direct
        self._values: dict[int, tf.Tensor] = {}
        self.inputs: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        self.updates: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        self.reads: list[keras.Variable] = []
        self.assigned_inside: set[int] = set()  # in a loop or a conditional
        # Seeds that those draw from are held so, until `seed_threading` turns them into values.
        self._held_seeds: dict[int, tuple[keras.Variable, tf.Tensor]] = {}

    def _enclosing_graphs(self, variable: keras.Variable) -> list[tf.Graph] | None:
        """Return the loops and conditionals that are open in the trace.

        Return None if the variable itself is needed.
        """
        if self._direct is None or id(variable) in self._direct or tf.executing_eagerly():
            return None
        graphs, graph = [], tf.compat.v1.get_default_graph()
        while tf_graphs.is_control_flow(graph):
            graphs.append(graph)
            graph = graph.outer_graph
        # A layer's own tf.function is cached: it must hold the variable, and not today's value.
        return graphs if graph is self._graph else None

    def declare(self, variable: keras.Variable, shape: list[int | None]) -> tf.Tensor:
        with contextlib.ExitStack() as stack:
            if not tf_graphs.is_tracing(self._graph):
                stack.enter_context(self._graph.as_default())
            dtype = keras_variables.stored_dtype(variable)
            placeholder = tf.compat.v1.placeholder(dtype, shape, "variable")
        self.inputs[id(variable)] = variable, placeholder
        self._values[id(variable)] = placeholder
        return placeholder

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        self.reads.append(variable)
        graphs = self._enclosing_graphs(variable)
        if graphs is None:
            given = self.original_scope and self.original_scope.get_current_value(variable)
            return keras_variables.storage(variable) if given is None else given
        if id(variable) not in self._values:
            self.declare(variable, list(variable.shape))
        keras_variables.note_access(variable)
        if (handle := self._handle_of(variable, graphs)) is not None:
            return _read(handle, variable)
        return self._values[id(variable)]

    def _handle_of(self, variable: keras.Variable, graphs: list[tf.Graph]) -> tf.Tensor | None:
        """Return the handle that holds a seed, from its first use in a loop or a conditional on."""
        key = id(variable)
        if graphs and key not in self._held_seeds and keras_variables.is_seed(variable):
            if key not in self._values:
                self.declare(variable, list(variable.shape))
            with self._graph.as_default():
                handle = tf_graphs.new_variable(self._values[key])
                tf.raw_ops.AssignVariableOp(resource=handle, value=self._values[key])
            self._held_seeds[key] = variable, handle
        return self._held_seeds[key][1] if key in self._held_seeds else None

    @property
    def seed_handles(self) -> dict[int, tf.Tensor]:
        return {key: handle for key, (_, handle) in self._held_seeds.items()}

    def read_held_seeds(self) -> None:
        """Note their last values among the updates. Call this once the trace has ended."""
        for variable, handle in self._held_seeds.values():
            self._set(variable, _read(handle, variable))

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        graphs = self._enclosing_graphs(variable)
        if graphs is None and self.original_scope:
            raise ValueError(f"'{variable.path}' is assigned in place, under a stateless scope.")
        if graphs is None:
            keras_variables.storage(variable).assign(value)
        elif keras_variables.storage(variable) is None and id(variable) not in self.inputs:
            raise ValueError(f"'{variable.path}' is given its first value inside a step.")
        elif (handle := self._handle_of(variable, graphs)) is not None:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        elif graphs:
            self.assigned_inside.add(id(variable))
        else:
            self._set(variable, tf.stop_gradient(value))

    def _set(self, variable: keras.Variable, value: tf.Tensor) -> None:
        self.updates[id(variable)] = variable, value
        if variable.trainable and value.dtype.is_floating:
            # As with a real variable, later uses give a gradient to the variable itself.
            if id(variable) not in self.inputs:
                self.declare(variable, list(variable.shape))
            given = self.inputs[id(variable)][1]
            value += given - tf.stop_gradient(given)
        self._values[id(variable)] = value

    @contextlib.contextmanager
    def showing(self, values: Mapping[int, tf.Tensor]) -> Iterator[None]:
        """Have the variables with these ids seem to hold those values meanwhile."""
        before = {key: self._values[key] for key in values}
        self._values.update(values)
        try:
            yield
        finally:
            self._values.update(before)

    def undo(self, variable: keras.Variable, value: tf.Tensor | tf.Variable) -> None:
        """Forget what was assigned since the variable held `value`."""
        if id(variable) in self._values:
            self._values[id(variable)] = value

    def needed_directly(self) -> set[int]:
        """Return the variables that cannot be stood in for, as the trace also reaches them."""
        captured = {id(handle) for handle, _ in self._graph.captures}
        stores = {
            key: keras_variables.storage(v) for key, (v, _) in (self.inputs | self.updates).items()
        }
        both = {
            key for key, own in stores.items() if own is not None and id(own.handle) in captured
        }
        return both | self.assigned_inside


def _read(handle: tf.Tensor, variable: keras.Variable) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    return value
