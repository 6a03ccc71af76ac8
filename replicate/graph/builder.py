"""Rebuild the template for each replica: shared layers where there are weights, else copies."""

from typing import Any

import keras
import tensorflow as tf

from replicate import private
from replicate.graph.names import NameUniquifier


class GraphReplica(private.Functional):
    """The template's graph, rebuilt for one device."""

    device: str

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        with tf.device(self.device):
            return super().call(inputs, training=training, mask=mask)


class OwnCodeReplica(keras.Model):
    """A subclassed template, which has no graph to rebuild, on one device."""

    def __init__(self, template: keras.Model, device: str, name: str) -> None:
        super().__init__(name=name, autocast=False)
        private.accept_any_arguments(self)
        self.template, self.device, self.built = template, device, True

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with tf.device(self.device):
            return self.template(inputs, *args, **kwargs)


class Builder:
    """Holds the operations that each replica runs."""

    def __init__(self, template: keras.Model, replicas: int) -> None:
        self._template = template
        graph = private.functional_of(template)
        operations = _operations_in(graph) if graph else []
        names = NameUniquifier(op.name for op in operations + private.layers_in(template))
        self._names = {
            (id(op), replica): names.for_replica(op.name, replica)
            for replica in range(replicas)
            for op in [template, *operations]
        }
        self._copied = {id(op) for op in operations if _is_stateless(op)}
        self._copies: dict[tuple[int, int], Any] = {}
        self._models: list[keras.Model] = []

    def operation(self, original: Any, replica: int) -> Any:
        """What `replica` runs in place of `original`."""
        if id(original) not in self._copied:
            return original
        key = id(original), replica
        if key not in self._copies:
            self._copies[key] = object.__new__(type(original))
        # Copied afresh, not through `get_config`: users change attributes, and omit that method.
        private.mirror(self._copies[key], original, self._names[key])
        return self._copies[key]

    def models(self, devices: list[str]) -> list[keras.Model]:
        """Each replica as a model of its own. Steps need only its operations, so made late."""
        if not self._models:
            self._models = [self._model(replica, device) for replica, device in enumerate(devices)]
        return self._models[:]

    def _model(self, replica: int, device: str) -> keras.Model:
        if private.functional_of(self._template) is None:
            return OwnCodeReplica(self._template, device, self._names[id(self._template), replica])
        with private.temporary_nodes() as connect:
            return self._rebuild(self._template, replica, device, connect, {})

    def _rebuild(
        self, model: Any, replica: int, device: str, connect: Any, made: dict[int, Any]
    ) -> keras.Model:
        graph = private.functional_of(model)
        tensors = {id(tensor): _input_like(tensor) for tensor in graph.inputs}
        for node in private.nodes_in_order(graph):
            original = node.operation
            if id(original) not in made:
                made[id(original)] = (
                    self._rebuild(original, replica, device, connect, made)
                    if _graph_of(original)
                    else self.operation(original, replica)
                )
            outputs = [
                keras.KerasTensor(t.shape, t.dtype, sparse=t.sparse, ragged=t.ragged)
                for t in node.outputs
            ]
            connect(made[id(original)], *node.arguments.fill_in(tensors), outputs)
            tensors.update(zip(map(id, node.outputs), outputs, strict=True))
        ends = keras.tree.map_structure(lambda t: tensors[id(t)], (graph.input, graph.output))
        rebuilt = GraphReplica(*ends, name=self._names[id(model), replica])
        rebuilt.device = device
        return rebuilt


def _input_like(tensor: Any) -> Any:
    return keras.Input(
        batch_shape=tensor.shape,
        dtype=tensor.dtype,
        sparse=tensor.sparse,
        ragged=tensor.ragged,
        name=tensor.name,
        optional=private.is_optional(tensor),
    )


def _graph_of(operation: Any) -> Any:
    return private.functional_of(operation) if isinstance(operation, keras.Model) else None


def _operations_in(graph: Any) -> list[Any]:
    found = {}
    for operation in graph.operations:
        inner = _graph_of(operation)
        found.update({id(op): op for op in [operation, *(_operations_in(inner) if inner else [])]})
    return list(found.values())


def _is_stateless(operation: Any) -> bool:
    if isinstance(operation, keras.Model):
        return False
    return all(layer.built and not layer.weights for layer in private.layers_in(operation))
