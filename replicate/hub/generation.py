"""Run KerasHub's `generate` with a slice of the prompts on each device.

Its loop stops on the whole batch, so neither routing nor the rules for rows can spread it.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, keras_variables, tf_variables
from replicate.driver import capacity, recipe
from replicate.driver.calls import Captures, Request, Writes
from replicate.driver.engine import Engine
from replicate.driver.tape import recorded_outputs
from replicate.emit.slices import slice_sizes
from replicate.estimates import out_of_memory, paper
from replicate.feeding.weight_cache import CacheUser
from replicate.hub import sampling, staged_generation
from replicate.hub.sampling import Outcome, Part, Stops
from replicate.ir.layout import Layout
from replicate.parameters import layer_traits, owners, xla_support
from replicate.steps import routing
from replicate.tracing import trace
from replicate.tracing.body import Body, Mode
from replicate.tracing.tensors import Nest, tensors_in
from replicate.tracing.user_code import UserCode

MAKER = "make_generate_function"
FUNCTION = "generate_function"


def generates_text(model: keras.Model | None) -> bool:
    hub = sys.modules.get("keras_hub")
    maker = getattr(type(model), MAKER, None)
    return hub is not None and maker is getattr(hub.models.CausalLM, MAKER)


class Generator:
    """This takes the place of a causal language model's `generate_function`."""

    def __init__(self, engine: Engine, jit_compile: bool | str) -> None:
        self._engine, self._template, self._jit_compile = engine, engine.template, jit_compile
        self._state: Hashable = None
        self._functions: dict[Hashable, Callable[..., Outcome]] = {}
        self._user = CacheUser()
        self._seed_copies: dict[int, list[tf.Variable]] = {}  # by the number of the slice

    def __call__(self, inputs: Nest, stop_token_ids: Sequence[int] | None = None) -> Nest:
        engine, template = self._engine, self._template
        engine.place_variables()
        state = template.sampler, engine.target, *((id(v), owners.of(v)) for v in template.weights)
        if state != self._state:  # as after `enable_lora` or `quantize`
            self._state, self._functions, self._user = state, {}, CacheUser()
            self._seed_copies = {}
        work = paper.Workload("predict_step", (inputs,), self._jit_compile)
        with out_of_memory.explained(engine, lambda: work), tf.device(engine.host):
            inputs = keras.tree.map_structure(_as_tensor, inputs)
            stops = None if stop_token_ids is None else tuple(map(int, stop_token_ids))
            if template.run_eagerly:
                with routing.of_own_code(engine, Request(), "generate"):
                    return template.generate_step(inputs, stops)
            replicas = self._replicas(inputs, stops)
            rows = tensors_in(inputs)[0].shape[0]
            shares = engine.target.own_shares if replicas[1:] else None
            counts = tuple(filter(None, slice_sizes(rows, len(replicas), shares=shares)))
            if (key := (stops, counts)) not in self._functions:
                by_slice = functools.partial(self._by_slice, stops, counts, replicas)
                self._functions[key] = tf.function(by_slice, autograph=False)
            with engine.weight_cache.running(self._user):
                return sampling.as_one_loop(template, inputs, counts, self._functions[key])

    def _replicas(self, inputs: Nest, stops: Stops) -> Sequence[tuple[str, ...]]:
        """Return the replicas that can each take a slice of these prompts."""
        engine, template = self._engine, self._template
        if effect := UserCode(template).effect:  # Each replica may need a trace of its own.
            cause = f"The Python code of '{template.name}' {effect}"
            way_out = "keep side effects out of `call`"
        elif not layer_traits.is_stock_code(type(template.sampler)):
            cause = f"The sampler {type(template.sampler).__name__} may look at the whole batch"
            way_out = "use one of KerasHub's own"
        elif sampling.stops_in_padding(inputs, stops):
            cause = "The prompts' padding holds a stop token, which would end a slice early"
            way_out = "pad with another token"
        else:
            return engine.target.layout.replicas
        first, *others = engine.target.layout.replicas
        if others:
            engine.notices.give(
                f"{cause}, so `generate` runs once, on {first[0]}. To spread it, {way_out}."
            )
        return [first]

    def _by_slice(
        self,
        stops: Stops,
        counts: tuple[int, ...],
        replicas: Sequence[tuple[str, ...]],
        inputs: Nest,
        shortest: tf.Tensor | None,
        least_turns: tf.Tensor,
    ) -> Outcome:
        engine, target = self._engine, self._engine.target
        with tf.device(engine.host):
            slices = sampling.parts(inputs, counts, shortest, least_turns)
        needed = _bytes_in_a_loop(self._template)
        fits = needed <= capacity.FULL * target.capacity.total and not target.recompute
        run = self._as_one_call if fits and target.layout.stages == 1 else self._token_by_token
        try:
            results = run(slices, stops, replicas)
        except trace.Untraceable as failure:  # Keras would trace it too, and show this error.
            raise failure.__cause__ or failure from None
        with tf.device(engine.host):
            return sampling.joined(self._template.sampler, results, counts)

    def _token_by_token(
        self, slices: list[Part], stops: Stops, replicas: Sequence[tuple[str, ...]]
    ) -> list[Outcome]:
        results, mode = [], self._mode()
        # Loops that shared the sampler's seeds would run one after another.
        seeds = [[], *(self._own_seeds(number) for number in range(1, len(slices)))]
        for own, stages, own_seeds in zip(slices, replicas, seeds, strict=False):
            request = self._request(mode, stages)
            step = functools.partial(sampling.generate_step, self._template, stops, own)
            with keras_variables.stored_in(own_seeds):
                results.append(staged_generation.generate_step(self._engine, request, step))
        return results

    def _own_seeds(self, number: int) -> list[tuple[keras.Variable, tf.Variable]]:
        """Pair each of the sampler's seeds with a copy for that slice."""
        seeds = self._template.sampler.variables
        if number not in self._seed_copies:
            with tf.init_scope(), tf.device(self._engine.host):
                copies = map(keras_variables.copy_of, seeds)
                self._seed_copies[number] = list(map(tf_variables.mark_as_scratch, copies))
        pairs = list(zip(seeds, self._seed_copies[number], strict=True))
        for seed, copy in pairs:
            copy.assign(tf.convert_to_tensor(seed))
        return pairs

    def _as_one_call(
        self, slices: list[Part], stops: Stops, replicas: Sequence[tuple[str, ...]]
    ) -> list[Outcome]:
        """Plan each slice's whole loop as one call, on a GPU that holds all the weights."""
        engine, runs, captures = self._engine, [], Captures()  # Slices of one shape share a trace.
        mode = self._mode()._replace(tables_on_device=True)  # The loop needs them there anyway.
        step = functools.partial(sampling.generate_step, self._template, stops)
        with engine.lock, tf.device(engine.host):
            # All read the sampler's seed before the first assigns it, so none waits for another.
            for own, stages in zip(slices, replicas, strict=False):
                request = dataclasses.replace(self._request(mode, stages), captures=captures)
                body = Body(self._template, step, (own,))
                runs.append(recipe.run(engine, request, body, finish=lambda run: run))
            return [recorded_outputs(run, assigns=run is runs[0]) for run in runs]

    def _mode(self) -> Mode:
        return Mode(self._compiles(), differentiated=False, is_undivided=True)

    def _request(self, mode: Mode, stages: tuple[str, ...]) -> Request:
        """Ask for calls that run whole on that replica, with weights that stay there."""
        layout = Layout(self._engine.host, (stages,))
        return Request(mode, lambda target: target.on_one_replica(layout), Writes())

    def _compiles(self) -> bool:
        if self._template.sampler.variables:  # XLA draws other tokens from a seed.
            return xla_support.keras_would_compile(self._template, self._jit_compile)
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


def _as_tensor(leaf: Nest) -> tf.Tensor | None:
    return None if leaf is None else tf.convert_to_tensor(leaf)
