"""Run KerasHub's `generate` with a slice of the prompts on each device.

Its loop stops on the whole batch, so neither routing nor the rules for rows can spread it.
"""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs, keras_variables, tf_variables
from replicate.frontend import out_of_memory, paper, routing, staged_generation
from replicate.ir.layout import Layout
from replicate.parameters import owners, xla_support
from replicate.runtime import calls, capacity
from replicate.runtime.engine import Engine
from replicate.runtime.options import Request
from replicate.runtime.slices import slice_sizes
from replicate.runtime.tape import recorded_outputs
from replicate.runtime.weight_cache import CacheUser
from replicate.tracing import noise, trace
from replicate.tracing.tensors import Nest, filled, tensors_in
from replicate.tracing.user_code import UserCode

MAKER = "make_generate_function"
FUNCTION = "generate_function"
Stops = tuple[int, ...] | None


def generates_text(model: keras.Model) -> bool:
    hub = sys.modules.get("keras_hub")
    maker = getattr(type(model), MAKER, None)
    return hub is not None and maker is getattr(hub.models.CausalLM, MAKER)


class Generator:
    """This takes the place of a causal language model's `generate_function`."""

    def __init__(self, engine: Engine, jit_compile: bool | str) -> None:
        self._engine, self._template, self._jit_compile = engine, engine.template, jit_compile
        self._state: Hashable = None
        self._functions: dict[Hashable, Callable[[Nest], Nest]] = {}
        self._user = CacheUser()
        self._seed_copies: dict[int, list[tf.Variable]] = {}  # by the number of the slice

    def __call__(self, inputs: Nest, stop_token_ids: Sequence[int] | None = None) -> Nest:
        engine, template = self._engine, self._template
        engine.place_variables()
        state = template.sampler, engine.options, *((id(v), owners.of(v)) for v in template.weights)
        if state != self._state:  # as after `enable_lora` or `quantize`
            self._state, self._functions, self._user = state, {}, CacheUser()
            self._seed_copies = {}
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
        effect = UserCode(self._template).effect  # Each replica may need a trace of its own.
        replicas = engine.layout.replicas[: 1 if is_coupled or effect else None]
        if effect and len(replicas) < len(engine.layout.replicas):
            engine.notices.give(
                f"The Python code of '{self._template.name}' {effect}, so `generate` runs once, on "
                f"{replicas[0][0]}. To spread it, keep side effects out of `call`."
            )
        elif len(replicas) < len(engine.layout.replicas):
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
        needed = _bytes_in_a_loop(self._template)
        fits = needed <= capacity.FULL * engine.capacity.total and not engine.options.recompute
        run = self._as_one_call if fits and engine.layout.stages == 1 else self._token_by_token
        try:
            results = run(slices, stops, replicas)
        except trace.Untraceable as failure:  # Keras would trace it too, and show this error.
            raise failure.__cause__ or failure from None
        with tf.device(engine.layout.host):
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def _token_by_token(
        self, slices: list[Nest], stops: Stops, replicas: Sequence[tuple[str, ...]]
    ) -> list[Nest]:
        host, results, compiled = self._engine.layout.host, [], self._compiles()
        # Loops that shared the sampler's seeds would run one after another.
        seeds = [[], *(self._own_seeds(number) for number in range(1, len(slices)))]
        for own, stages, own_seeds in zip(slices, replicas, seeds, strict=False):
            engine = self._engine.of_one_replica(Layout(host, (stages,)), host)
            with keras_variables.stored_in(own_seeds):
                results.append(staged_generation.generate_step(engine, own, stops, compiled))
        return results

    def _own_seeds(self, number: int) -> list[tuple[keras.Variable, tf.Variable]]:
        """Pair each of the sampler's seeds with a copy that is set to that slice's stream."""
        seeds = self._template.sampler.variables
        if number not in self._seed_copies:
            with tf.init_scope(), tf.device(self._engine.layout.host):
                copies = map(keras_variables.copy_of, seeds)
                self._seed_copies[number] = list(map(tf_variables.mark_as_scratch, copies))
        pairs = list(zip(seeds, self._seed_copies[number], strict=True))
        for seed, copy in pairs:
            copy.assign(noise.on_stream(tf.convert_to_tensor(seed), number))
        return pairs

    def _as_one_call(
        self, slices: list[Nest], stops: Stops, replicas: Sequence[tuple[str, ...]]
    ) -> list[Nest]:
        """Plan each slice's whole loop as one call, on a GPU that holds all the weights."""
        host, template = self._engine.layout.host, self._template
        layouts = [Layout(host, (stages,)) for stages in replicas]
        engine, runs = self._engine.of_one_replica(layouts[0], host), []
        request = staged_generation.request_for(self._compiles())
        request.planners = {}  # Slices of one shape share a trace.
        request.tables_on_device = True  # The loop needs them there anyway.
        step = functools.partial(template.generate_step, stop_token_ids=stops)
        with engine.lock, tf.device(host):
            # All read the sampler's seed before any assigns it, so none waits for another.
            for number, (own, layout) in enumerate(zip(slices, layouts, strict=False)):
                lowered = calls.lower(engine, step, (own,), request, template).as_twin(
                    number, layout
                )
                runs.append(calls.run_of(engine, lowered, request))
            return [recorded_outputs(run, differentiable=False) for run in runs]

    def _compiles(self) -> bool:
        layers = keras_graphs.layers_in(self._template)
        return bool(self._jit_compile) and all(map(xla_support.supports_xla, layers))


def _bytes_in_a_loop(model: keras.Model) -> int:
    """Return the memory that the weights may take in a program that runs the whole loop.

    XLA may dequantize, cast or merge them all once, before the loop, and transpose those copies.
    """
    layers = keras_graphs.layers_in(model)  # Each comes before those that it holds.
    reader = {id(weight): layer for layer in layers for weight in layer.weights}
    total = 0
    for weight in model.weights:
        layer = reader[id(weight)]
        total += owners.bytes_of(weight)
        if weight.dtype != layer.compute_dtype or getattr(layer, "lora_enabled", False):
            total += 2 * math.prod(weight.shape) * tf.as_dtype(layer.compute_dtype).size
    return total


def _stops_in_padding(inputs: Nest, stops: Stops) -> bool:
    """Tell whether a prompt's padding holds a stop token.

    KerasHub takes such a row for finished, until it has been written over.
    """
    prefix = "decoder_" if "decoder_token_ids" in inputs else ""
    tokens, mask = inputs.get(f"{prefix}token_ids"), inputs.get(f"{prefix}padding_mask")
    tokens = inputs.get("predict_token_ids", tokens)  # RWKV7's sampler fills these.
    if stops is None or tokens is None or mask is None:
        return False
    return bool(np.isin(tokens.numpy()[mask.numpy() == 0], stops).any())


def _as_tensor(leaf: Nest) -> tf.Tensor | None:
    return None if leaf is None else tf.convert_to_tensor(leaf)
