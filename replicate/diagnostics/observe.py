"""Run one step, note all that it computes, and put everything back."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, keras_variables, tf_graphs, tf_profiles
from replicate.diagnostics import fairness
from replicate.frontend import routing
from replicate.frontend.steps import Steps
from replicate.frontend.trials import SavedState
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_of
from replicate.runtime import calls
from replicate.runtime.engine import Engine
from replicate.runtime.options import Request
from replicate.runtime.tape import recorded_outputs
from replicate.tracing.tensors import tensors_in
from replicate.tracing.trace import finish_building
from replicate.util.overrides import Scope, current, overridden


@dataclasses.dataclass
class Observed:
    kind: str
    layer: str | None
    numbers: np.ndarray


@dataclasses.dataclass
class Observation:
    values: dict[Any, Observed]  # in the order in which a difference spreads
    nodes: list[Any]


class Observer:
    def __init__(self, engine: Engine, jit_compile: bool | str, data: Any) -> None:
        self._engine, self._template, self._data = engine, engine.template, data
        # Apart from the model's own, which must not keep traces that have no noise.
        self._steps = Steps(engine, jit_compile)
        self._x = keras.utils.unpack_x_y_sample_weight(data)[0]
        with routing.of_template(engine, Request()):
            finish_building(self._template, self._template, self._x, device=engine.layout.host)
        rows = next(t.shape[0] for t in tf.nest.flatten(self._x) if t is not None and t.shape.rank)
        self._slices = engine.slices(rows)
        self._layers = keras_graphs.layers_in(self._template)
        self._layer_names = {
            id(variable): layer.name
            for layer in self._layers
            for variable in layer_traits.variables_of(layer)
        }

    def on_one_device(self) -> Observation:
        def step(name: str, data: Any) -> Any:
            return getattr(self._template, name)(data)

        sizes = [self._slices.rows] if self._engine.options.sync_batch_norm else self._slices.sizes
        with fairness.normalizing_slices(self._template, sizes):
            placed = functools.partial(tf.device, self._engine.layout.devices[0])
            return self._observe(step, placed, lambda function: function(self._x))

    def on_replicas(self) -> Observation:
        def spread(function: Callable[[Any], Any]) -> Any:
            run = calls.prepare(
                self._engine, function, (self._x,), Request(), self._template, penalties=False
            )
            return recorded_outputs(run, differentiable=False)

        return self._observe(
            self._steps.run, lambda: routing.of_template(self._engine, Request()), spread
        )

    def _observe(
        self,
        step: Callable[[str, Any], Any],
        placed: Callable[[], Scope],
        run: Callable[..., Any],
    ) -> Observation:
        template, values = self._template, {}
        keys: list[list[tuple[Any, ...]]] = []

        def note(kind: str, found: dict[tuple[Any, ...], Any]) -> None:
            for (layer, *key), value in found.items():
                for i, tensor in enumerate(_dense(value)):
                    values[(kind, layer, *key, i)] = Observed(kind, layer, _numbers(tensor))

        def by_layer(x: Any) -> Any:
            with self._recording_layers() as outputs:
                result = keras_calls.call_as_keras_does(template, x, True)
            losses = {(layer.name, id(layer)): layer.losses for layer in reversed(self._layers)}
            sums = {key: sum(map(_sum, own)) for key, own in losses.items() if own}
            keys[:] = list(outputs), list(sums)
            return list(outputs.values()), result, list(sums.values())

        def forward() -> Any:
            with placed():
                return run(by_layer)

        def train() -> Any:
            if template.compiled and optimizers_of(template):
                with self._keeping_gradients() as gradients, placed():
                    return step("train_step", self._data), gradients
            with placed(), tf.GradientTape() as tape:
                outputs = _dense(keras_calls.call_as_keras_does(template, self._x, True))
                loss = sum(
                    _sum(t * t) / _sum(tf.ones_like(t)) for t in outputs if t.dtype.is_floating
                )
                loss = tf.add(loss, sum(map(_sum, template.losses), 0.0))
            weights = template.trainable_weights
            return {"loss": loss}, list(
                zip(map(id, weights), tape.gradient(loss, weights), strict=True)
            )

        def predict() -> Any:
            with placed():
                return step("predict_step", (self._x,))

        with self._restoring():
            outputs, result, penalties = _run(forward)
        note("layer outputs", dict(zip(keys[0], outputs, strict=True)))
        note("penalties", dict(zip(keys[1], penalties, strict=True)))
        note("outputs", {(None, "training"): result})
        with self._restoring():
            note("outputs", {(None, "inference"): _run(predict)})
        with self._restoring():
            results: list[Any] = []
            nodes = tf_profiles.executed_nodes(lambda: results.extend(_run(train)))
            state = [
                v for v in layer_traits.variables_of(template) if not keras_variables.is_seed(v)
            ]
            metrics = set(map(id, template.metrics_variables))
            after = {
                (self._layer_names.get(id(v)), id(v)): v.value
                for v in state
                if id(v) not in metrics
            }
            note("state", after)
        logs, gradients = results
        note("loss and metrics", {(None, name): value for name, value in logs.items()})
        backward = reversed(list(enumerate(gradients)))
        note("gradients", {(self._layer_names.get(key), i): value for i, (key, value) in backward})
        return Observation(values, nodes)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        with SavedState(self._template) as saved:
            saved.add()
            try:
                yield
            finally:
                self._template.reset_metrics()  # some may have been built just now

    @contextlib.contextmanager
    def _keeping_gradients(self) -> Iterator[list[Any]]:
        kept: list[Any] = []

        def keep(grads: Any, trainable_variables: Any = None) -> None:
            variables = trainable_variables or self._template.trainable_weights
            kept.extend(zip(map(id, variables), grads, strict=True))

        with contextlib.ExitStack() as stack:
            for optimizer in optimizers_of(self._template):
                stack.enter_context(overridden(optimizer, apply=keep))
            yield kept

    @contextlib.contextmanager
    def _recording_layers(self) -> Iterator[dict[tuple[str, int, int], list[tf.Tensor]]]:
        """Record each call's outputs, by the layer's name, its id and the number of the call."""
        found = {}
        uses: collections.Counter[int] = collections.Counter()
        graph = tf.compat.v1.get_default_graph()

        def record(
            layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
        ) -> Any:
            outputs = call(*args, **kwargs)
            if tf_graphs.is_tracing(graph):  # not in a loop
                uses[id(layer)] += 1
                found[layer.name, id(layer), uses[id(layer)]] = _dense(outputs)
            return outputs

        with contextlib.ExitStack() as stack:
            for layer in self._layers[1:]:
                stack.enter_context(
                    overridden(layer, call=functools.partial(record, layer, current(layer, "call")))
                )
            yield found


def _run(function: Callable[[], Any]) -> Any:
    """Run the function as a graph with no noise. What is not a tensor comes back as it was."""
    structure = []

    def verified() -> Any:
        structure.append(function())
        return [leaf for leaf in tf.nest.flatten(structure[-1]) if tf.is_tensor(leaf)]

    with fairness.without_noise({"verified", "subgraph"}):
        concrete = tf.function(verified, autograph=False).get_concrete_function()
    results = iter(concrete())
    return tf.nest.map_structure(lambda x: next(results) if tf.is_tensor(x) else x, structure[-1])


def _dense(structure: Any) -> list[Any]:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, tf.RaggedTensor):
            return leaf.flat_values
        if isinstance(leaf, tf.SparseTensor):
            return leaf.values
        return tf.convert_to_tensor(leaf) if tf.is_tensor(leaf) else None

    found = tensors_in([convert(leaf) for leaf in tf.nest.flatten(structure)])
    return [tensor for tensor in found if tensor.dtype != tf.string]


def _numbers(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor)
    return array if np.iscomplexobj(array) else array.astype("float32")


def _sum(tensor: Any) -> Any:
    return tf.reduce_sum(tf.cast(tensor, tf.float32))
