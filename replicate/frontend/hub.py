"""Run KerasHub's `generate` with a slice of the prompts on each device.

Its loop stops on the whole batch, so neither routing nor the rules for rows can spread it.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Hashable, Sequence

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs, tf_functions, tf_graphs
from replicate.frontend import out_of_memory, paper, routing, staged_generation
from replicate.ir.actions import Repack
from replicate.ir.layout import Layout
from replicate.ir.parameters import ParameterInfo
from replicate.parameters import layer_traits, owners, xla_support
from replicate.plan.collectives import flat_parameters
from replicate.runtime import capacity, packing
from replicate.runtime.engine import Engine
from replicate.runtime.options import Request
from replicate.runtime.slices import slice_sizes
from replicate.runtime.weight_cache import CacheUser
from replicate.tracing import trace
from replicate.tracing.tensors import Nest, filled, tensors_in
from replicate.tracing.variables import Variables

MAKER = "make_generate_function"
Stops = tuple[int, ...] | None


def generates_text(model: keras.Model) -> bool:
    hub = sys.modules.get("keras_hub")
    maker = getattr(type(model), MAKER, None)
    return hub is not None and maker is getattr(hub.models.CausalLM, MAKER)


@dataclasses.dataclass
class _GenerateStep:
    """This is `generate_step` for one shape of slice, as a function that reaches no variable."""

    function: Callable[..., Sequence[tf.Tensor]]
    read: list[keras.Variable]
    assigned: list[keras.Variable]
    captured: list[tf.Tensor]
    outputs: Nest


class Generator:
    """This takes the place of a causal language model's `generate_function`."""

    def __init__(self, engine: Engine, jit_compile: bool | str) -> None:
        self._engine, self._template, self._jit_compile = engine, engine.template, jit_compile
        self._state: Hashable = None
        self._functions: dict[Hashable, Callable[[Nest], Nest]] = {}
        self._user = CacheUser()

    def __call__(self, inputs: Nest, stop_token_ids: Sequence[int] | None = None) -> Nest:
        engine, template = self._engine, self._template
        engine.place_variables()
        state = template.sampler, engine.options, *((id(v), owners.of(v)) for v in template.weights)
        if state != self._state:  # as after `enable_lora` or `quantize`
            self._state, self._functions, self._user = state, {}, CacheUser()
        work = paper.Workload("predict_step", (inputs,), self._jit_compile)
        with out_of_memory.explained(engine, lambda: work), tf.device(engine.layout.host):
            inputs = keras.tree.map_structure(_as_tensor, inputs)
            stops = None if stop_token_ids is None else tuple(map(int, stop_token_ids))
            key = stops, _stops_in_padding(inputs, stops)
            if key not in self._functions:
                self._functions[key] = self._function(*key)
            with engine.weight_cache.running(self._user):
                return self._functions[key](inputs)

    def _function(self, stops: Stops, is_coupled: bool) -> Callable[[Nest], Nest]:
        engine = self._engine

        def layer_by_layer(inputs: Nest) -> Nest:
            with routing.of_own_code(engine, Request(), "generate"):
                return self._template.generate_step(inputs, stops)

        if self._template.run_eagerly:
            return layer_by_layer
        replicas = engine.layout.replicas[: 1 if is_coupled else None]
        if len(replicas) < len(engine.layout.replicas):
            engine.notices.give(
                f"The prompts' padding holds a stop token, which would end a slice early, so "
                f"`generate` runs once, on {replicas[0][0]}. To spread it, pad with another token."
            )
        return tf.function(lambda inputs: self._by_slice(inputs, stops, replicas), autograph=False)

    def _by_slice(self, inputs: Nest, stops: Stops, replicas: Sequence[tuple[str, ...]]) -> Nest:
        engine, rows = self._engine, tensors_in(inputs)[0].shape[0]
        counts = [count for count in slice_sizes(rows, len(replicas), 1) if count]
        with tf.device(engine.layout.host):
            columns = [
                tf.split(t, counts) if t.shape[:1] == [rows] else [t] * len(counts)
                for t in tensors_in(inputs)
            ]
        slices = [filled(inputs, own) for own in zip(*columns, strict=True)]
        weights = sum(map(owners.bytes_of, self._template.weights))
        fits = weights <= capacity.FULL * engine.capacity.total and not engine.options.recompute
        run = self._on_whole_models if fits and engine.layout.stages == 1 else self._by_plans
        results = run(slices, stops, replicas)
        with tf.device(engine.layout.host):
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def _by_plans(
        self, slices: list[Nest], stops: Stops, replicas: Sequence[tuple[str, ...]]
    ) -> list[Nest]:
        host, results = self._engine.layout.host, []
        for own, stages in zip(slices, replicas, strict=False):
            engine = self._engine.of_one_replica(Layout(host, (stages,)), host)
            results.append(staged_generation.generate_step(engine, own, stops, self._compiles()))
        return results

    def _on_whole_models(
        self, slices: list[Nest], stops: Stops, replicas: Sequence[tuple[str, ...]]
    ) -> list[Nest]:
        """Run each slice's whole loop as one program, on a GPU that holds all the weights."""
        by_count = {tensors_in(own)[0].shape[0]: own for own in slices}
        steps = {count: self._trace(own, stops) for count, own in by_count.items()}
        first = next(iter(steps.values()))
        weights, results, outputs = self._weights(first.read), [], len(tensors_in(first.outputs))
        for stream, (own, (device,)) in enumerate(zip(slices, replicas, strict=False)):
            step = steps[tensors_in(own)[0].shape[0]]
            with tf.device(device):
                given = [weights[id(variable), device] for variable in step.read]
                number = tf.constant(stream, tf.int64)
                results.append(step.function(number, *tensors_in(own), *given, *step.captured))
        with tf.device(self._engine.layout.host):
            for variable, value in zip(first.assigned, results[0][outputs:], strict=True):
                variable.assign(value)
        return [filled(first.outputs, own[:outputs]) for own in results]

    def _compiles(self) -> bool:
        layers = keras_graphs.layers_in(self._template)
        return bool(self._jit_compile) and all(map(xla_support.supports_xla, layers))

    def _trace(self, inputs: Nest, stops: Stops) -> _GenerateStep:
        graph, compiled = tf_graphs.new_graph("generate"), self._compiles()
        with graph.as_default(), tf.device(None), trace.inside():
            stream = tf.compat.v1.placeholder(tf.int64, [])
            given = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in tensors_in(inputs)]
            with tf_graphs.as_for_xla(graph) if compiled else contextlib.nullcontext():
                with Variables(graph, stream, set()) as variables:
                    outputs = self._template.generate_step(filled(inputs, given), stops)
            updates = list(variables.updates.values())
            results = list(map(tf.identity, tensors_in(outputs) + [value for _, value in updates]))
        read = list(variables.inputs.values())
        given = [stream, *given, *(t for _, t in read), *(inner for _, inner in graph.captures)]
        operations = [op for op in graph.get_operations() if op.type != "Placeholder"]
        return _GenerateStep(
            tf_functions.function_of(
                graph, operations, given, results, [], compiled, inlined=False
            ),
            [variable for variable, _ in read],
            [variable for variable, _ in updates],
            [outer for outer, _ in graph.captures],
            outputs,
        )

    def _weights(self, variables: list[keras.Variable]) -> dict[tuple[int, str], tf.Tensor]:
        """Return each weight on each device, by id.

        The devices cache them, embedding tables too.
        """
        devices, found = self._engine.layout.devices, dict[tuple[int, str], tf.Tensor]()
        kept = [v for v in variables if layer_traits.is_packable(tf.as_dtype(v.dtype), v.shape)]
        kept = kept if self._engine.policy.packs else []
        parameters = [
            ParameterInfo(str(id(v)), tuple(v.shape), v.dtype, v.dtype, True) for v in kept
        ]
        for flat_parameter, own in flat_parameters(
            parameters, {str(id(v)): owners.of(v) for v in kept}, devices
        ):
            members = [kept[i] for i in own]
            unpack = Repack(
                members[0].dtype, tuple(parameter.shape for parameter in flat_parameter.parameters)
            )
            for device, flat in zip(
                devices, self._engine.weight_cache.tensors(flat_parameter, members), strict=True
            ):
                with tf.device(device):
                    keys = ((id(variable), device) for variable in members)
                    found.update(
                        zip(keys, packing.repack(unpack, [flat], from_cache=True), strict=True)
                    )
        for variable in variables:
            if (id(variable), devices[0]) not in found:
                value = tf.convert_to_tensor(variable.value)
                found.update(((id(variable), device), value) for device in devices)
        return found


def _stops_in_padding(inputs: Nest, stops: Stops) -> bool:
    """Tell whether a prompt's padding holds a stop token.

    KerasHub takes such a row for finished, until it has been written over.
    """
    prefix = "decoder_" if "decoder_token_ids" in inputs else ""
    tokens, mask = inputs.get(f"{prefix}token_ids"), inputs.get(f"{prefix}padding_mask")
    if stops is None or tokens is None or mask is None:
        return False
    return bool(np.isin(tokens.numpy()[mask.numpy() == 0], stops).any())


def _as_tensor(leaf: Nest) -> tf.Tensor | None:
    return None if leaf is None else tf.convert_to_tensor(leaf)
