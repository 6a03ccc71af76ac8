"""Rebuild the template for each replica. Layers with weights are shared, and others copied."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import keras

from replicate._compat import keras_calls, keras_graphs
from replicate.driver.engine import Engine
from replicate.driver.target import Target
from replicate.steps import routing
from replicate.tracing.tensors import Nest

Runner = tuple[str, Callable[..., Nest]]  # a replica's first device, and what runs a call there


class GraphReplica(keras_graphs.Functional):
    """The template's graph, rebuilt for one replica. It runs on that replica's devices."""

    device: str
    run: Callable[..., Nest]

    def call(self, inputs: Nest, training: bool | None = None, mask: Nest = None) -> Nest:
        return self.run(inputs, training=training, mask=mask)


class OwnCodeReplica(keras.Model):
    """This runs a subclassed template, which has no graph to rebuild, on one replica's devices."""

    def __init__(self, template: keras.Model, runner: Runner, name: str) -> None:
        super().__init__(name=name, autocast=False)
        keras_calls.accept_any_arguments(self)
        self.template, self.built = template, True
        self.device, self.run = runner

    def call(self, inputs: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        return self.run(inputs, *args, **kwargs)


class Replicas:
    """What `parallel.replicas` gives. Training never uses them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._graph: keras.Model | None = None
        self._models: list[keras.Model] = []

    def models(self) -> list[keras.Model]:
        """Return a model for each replica, rebuilt if the template's graph has changed."""
        template = self._engine.template
        graph = keras_graphs.functional_of(template)
        if not self._models or graph is not self._graph:
            runners = list(map(self._runner, self._engine.target.layout.replicas))
            self._graph, self._models = graph, _rebuilt(template, runners)
        return list(self._models)

    def _runner(self, stages: tuple[str, ...]) -> Runner:
        """Return what runs a whole batch on those devices, and leaves the outputs on the last."""
        layout = dataclasses.replace(self._engine.target.layout, replicas=(stages,))
        alone = functools.partial(Target.on_one_replica, layout=layout, results_device=stages[-1])
        return stages[0], functools.partial(routing.call, self._engine, alone)


def _rebuilt(template: keras.Model, runners: Sequence[Runner]) -> list[keras.Model]:
    """Return a model for each replica."""
    taken = {operation.name for operation in keras_graphs.operations_in(template)}
    models = []
    for replica, runner in enumerate(runners):
        name = functools.partial(new_name, taken, replica)
        if keras_graphs.functional_of(template) is None:
            models.append(OwnCodeReplica(template, runner, name(template.name)))
        else:
            with keras_graphs.temporary_nodes() as connect:
                models.append(_Rebuilder(name, connect).model(template, GraphReplica))
            models[-1].device, models[-1].run = runner
        models[-1].supports_jit = False  # XLA ignores placement
    return models


def new_name(taken: set[str], replica: int, name: str) -> str:
    """Take a readable name that is new, and that depends on the arguments alone."""
    wanted = f"{name}_replica_{replica}"
    candidates = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
    taken.add(found := next(each for each in candidates if each not in taken))
    return found


class _Rebuilder:
    def __init__(self, name: Callable[[str], str], connect: Callable[..., None]) -> None:
        self._name, self._connect = name, connect
        self._made: dict[int, keras.Operation] = {}

    def model(self, model: keras.Model, kind: type[keras.Model]) -> keras.Model:
        graph = keras_graphs.functional_of(model)
        assert graph is not None
        tensors = {id(tensor): _input_like(tensor) for tensor in graph.inputs}
        for node in keras_graphs.nodes_in_order(graph):
            if id(node.operation) not in self._made:
                self._made[id(node.operation)] = self._operation(node.operation)
            outputs = [
                keras.KerasTensor(t.shape, t.dtype, sparse=t.sparse, ragged=t.ragged)
                for t in node.outputs
            ]
            self._connect(self._made[id(node.operation)], *node.arguments.fill_in(tensors), outputs)
            tensors.update(zip(map(id, node.outputs), outputs, strict=True))
        ends = keras.tree.map_structure(lambda t: tensors[id(t)], (graph.input, graph.output))
        return kind(*ends, name=self._name(model.name))

    def _operation(self, original: keras.Operation) -> keras.Operation:
        if keras_graphs.functional_of(original) is not None:
            return self.model(original, keras_graphs.Functional)
        layers = keras_graphs.layers_in(original)
        if isinstance(original, keras.Model) or any(x.weights or not x.built for x in layers):
            return original
        # Not through `get_config`: users change attributes, and omit that method.
        copy = object.__new__(type(original))
        keras_graphs.mirror(copy, original, self._name(original.name))
        return copy


def _input_like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    return keras.Input(
        batch_shape=tensor.shape,
        dtype=tensor.dtype,
        sparse=tensor.sparse,
        ragged=tensor.ragged,
        name=tensor.name,
        optional=keras_graphs.is_optional(tensor),
    )
