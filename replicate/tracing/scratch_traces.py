"""Trace a model's step in an altered form, and leave none of that in users' own `tf.function`s."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_of
from replicate.tracing.tensors import Gradient
from replicate.util.changes import overridden

Weights = Sequence[keras.Variable] | None
Apply = Callable[[keras.Optimizer, Sequence[Gradient | None], Weights], None]


@contextlib.contextmanager
def uncached(model: keras.Model) -> Iterator[set[str]]:
    """Put a new `tf.function` in the place of each that a layer has. Yield their graphs' names."""
    names = set()
    with contextlib.ExitStack() as stack:
        for layer in layer_traits.own_layers(model):
            holders = [*reversed(type(layer).__mro__), layer]
            attributes = {name: value for each in holders for name, value in vars(each).items()}
            for name, found in attributes.items():
                if isinstance(found, tf.types.experimental.PolymorphicFunction):
                    code = found.python_function
                    code = code if name in vars(layer) else code.__get__(layer)
                    names.add(getattr(code, "__name__", name))
                    fresh = tf.function(code, found.input_signature)
                    stack.enter_context(overridden(layer, **{name: fresh}))
        yield names


@contextlib.contextmanager
def updating_by(model: keras.Model, apply: Apply) -> Iterator[list[keras.Optimizer]]:
    """Have `apply` take the place of the optimizers' updates, in the graph that is being traced.

    A function within it may be kept, so it gets the real update. Those optimizers are yielded.
    """
    graph, updated = tf.compat.v1.get_default_graph(), []

    def either(
        optimizer: keras.Optimizer,
        grads: Sequence[Gradient | None],
        trainable_variables: Weights = None,
    ) -> None:
        if tf_graphs.is_tracing(graph):
            return apply(optimizer, grads, trainable_variables)
        updated.append(optimizer)
        type(optimizer).apply(optimizer, grads, trainable_variables)

    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(model):
            stack.enter_context(overridden(optimizer, apply=functools.partial(either, optimizer)))
        yield updated
