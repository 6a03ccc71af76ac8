"""Generate on one replica's stages, or with its weights streamed in, by a plan for each token.

KerasHub's own `generate_step` and sampler run as they are. Their calls of the model go through the
engine, and the key-value cache is handed on as a tensor for each layer, on that layer's GPU.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import tf_graphs, tf_xla
from replicate.driver import recipe
from replicate.driver.calls import Request
from replicate.driver.engine import Engine
from replicate.driver.tape import recorded_outputs
from replicate.steps import methods, routing
from replicate.tracing import trace
from replicate.tracing.body import Body
from replicate.tracing.tensors import Nest
from replicate.update.device_functions import BesideInputs
from replicate.util.changes import current, overridden

_CACHE_RANK = 6  # It has axes for rows, layers, key or value, positions, heads and features.


def generate_step(engine: Engine, request: Request, step: Callable[[], Nest]) -> Nest:
    """Trace a `step` that calls the template's `generate_step`, on the request's replica."""
    template, graph = engine.template, tf.compat.v1.get_default_graph()
    names = [
        n for n in dir(type(template)) if n.startswith("call_") and methods.is_own(template, n)
    ]
    planned = {
        name: functools.partial(_planned, engine, request, current(template, name), name)
        for name in names
    }
    sampler = template.sampler
    compiled = ("compute_probabilities", "get_next_token") if request.mode.jit_compile else ()
    sampling = {n: functools.partial(_compiled, sampler, current(sampler, n)) for n in compiled}
    with (
        overridden(template, **planned),
        overridden(sampler, run_loop=_run_loop, **sampling),
        routing.of_layers(engine, request),
        tf.device(None),
        graph.device(BesideInputs(engine.host)),
    ):
        return step()


class _LayerCaches:
    """This takes the place of the cache, for a model that reads it as `cache[:, layer, ...]`."""

    def __init__(self, parts: list[tf.Tensor]) -> None:
        self.parts, self.dtype = parts, parts[0].dtype
        self.shape = tf.TensorShape([parts[0].shape[0], len(parts), *parts[0].shape[1:]])

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.stack(self.parts, 1)

    def __getitem__(self, index: Any) -> tf.Tensor:
        if isinstance(index, tuple) and index[0] == slice(None) and isinstance(index[1], int):
            return self.parts[index[1]][(index[0], *index[2:])]
        return self.__tf_tensor__()[index]


def _planned(
    engine: Engine,
    request: Request,
    plain: Callable[..., Nest],
    name: str,
    /,
    *args: Nest,
    **kwargs: Nest,
) -> Nest:
    """Run a method of the template's, such as `call_with_cache`, as a plan."""
    if trace.is_inside():
        return plain(*args, **kwargs)
    given = inspect.signature(plain).bind(*args, **kwargs)
    caches = [n for n in given.arguments if n.endswith("cache") and name.endswith("with_cache")]
    # Before 0.32, KerasHub repeats a cross-attention cache itself, and so needs one tensor.
    if "cross_attention_cache" in caches and _version_of_keras_hub() < (0, 32):
        caches = []
    # A loop's variables must keep the form that they had before it.
    if not tf_graphs.is_control_flow(tf.compat.v1.get_default_graph()):
        given.arguments.update({n: _by_layer(given.arguments[n]) for n in caches})

    def call(args: Nest, kwargs: Nest) -> Nest:
        own = inspect.signature(plain).bind(*args, **kwargs)
        own.arguments.update({n: _as_the_model_reads(own.arguments[n]) for n in caches})
        is_layered = any(isinstance(x, _LayerCaches) for x in tf.nest.flatten(own.arguments))
        with tf_xla.dynamic_slices() if request.mode.jit_compile else contextlib.nullcontext():
            results = plain(*own.args, **own.kwargs)
        return _by_layer(results) if is_layered else results

    with engine.lock, tf.device(engine.host):
        body = Body(engine.template, call, (given.args, given.kwargs))
        return recipe.run(engine, request, body, recorded_outputs)


def _version_of_keras_hub() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["keras_hub"].__version__.split(".")[:2]))


def _by_layer(values: Nest) -> Nest:
    """Replace each cache among the values by a list that has a tensor for each layer."""

    def parts(value: Nest) -> Nest:
        if isinstance(value, _LayerCaches):
            return value.parts
        is_cache = isinstance(value, tf.Tensor) and value.shape.rank == _CACHE_RANK
        if not is_cache or not value.shape[1]:
            return value
        is_stack = value.op.type == "Pack" and value.op.get_attr("axis") == 1
        return list(value.op.inputs) if is_stack else tf.unstack(value, axis=1)

    return tf.nest.map_structure(parts, values)


def _as_the_model_reads(cache: Nest) -> Nest:
    """Undo `_by_layer`, for a cache or for a seq2seq model's pair of them."""
    if type(cache) is tuple:
        return tuple(map(_as_the_model_reads, cache))
    ranks = {len(getattr(t, "shape", ())) for t in cache} if isinstance(cache, list) else None
    return _LayerCaches(list(cache)) if ranks == {_CACHE_RANK - 1} else cache


def _compiled(
    sampler: Any, method: Callable[[tf.Tensor], tf.Tensor], scores: tf.Tensor
) -> tf.Tensor:
    """Run a sampler's method as one program where the scores lie. Its seed stays on the host."""

    @tf.function(jit_compile=True, autograph=False)
    def pure(scores: tf.Tensor, seeds: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with keras.StatelessScope(list(zip(sampler.variables, seeds, strict=True))) as scope:
            return method(scores), list(map(scope.get_current_value, sampler.variables))

    with tf.device(scores.device):
        result, seeds = pure(scores, [tf.convert_to_tensor(seed) for seed in sampler.variables])
    for variable, seed in zip(sampler.variables, seeds, strict=True):
        variable.assign(seed)
    return result


def _run_loop(
    cond: Callable[..., tf.Tensor],
    body: Callable[..., Nest],
    model: keras.Model | None = None,
    loop_vars: Nest = None,
    maximum_iterations: tf.Tensor | None = None,
) -> Nest:
    """Run a sampler's loop with each of its variables on the device where it began."""
    devices = [tensor.device for tensor in tf.nest.flatten(loop_vars)]

    def placed(values: Nest) -> Nest:
        tensors = []
        for tensor, device in zip(tf.nest.flatten(values), devices, strict=True):
            with tf.device(device):
                tensors.append(tf.identity(tensor))
        return tf.nest.pack_sequence_as(values, tensors)

    # One turn at a time, or later ones would fetch their weights ahead and fill the GPU.
    return tf.while_loop(
        cond,
        lambda *values: placed(body(*placed(values))),
        tuple(loop_vars),
        parallel_iterations=1,
        maximum_iterations=maximum_iterations,
    )
