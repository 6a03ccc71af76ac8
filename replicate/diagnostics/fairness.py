"""Take the two intended differences out of a comparison with one device."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, tf_graphs
from replicate.parameters import layer_traits
from replicate.util.overrides import Scope, current, overridden


def function_name(graph: tf.Graph | None) -> str:
    """Return the name of the function that the graph belongs to, as a loop's body may."""
    while graph is not None and tf_graphs.is_control_flow(graph):
        graph = graph.outer_graph
    return getattr(graph, "name", "")


def without_noise(own_functions: Collection[str]) -> Scope:
    """Have the random ops that are traced in these functions give a constant."""

    def rewrite(
        op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        name = tf.compat.as_text(op_type)
        # A layer's own tf.function is cached, and would stay without noise for good.
        if "Random" not in name or function_name(graph) not in own_functions:
            return None
        (draw, *others) = outputs
        if "UniformInt" in name:
            return [tf.zeros_like(draw) + inputs[-2]]  # its lowest value
        if draw.dtype.is_floating and not others and "Shuffle" not in name:
            return [tf.ones_like(draw) * 0.875]  # high, so that dropout keeps the signal
        return None

    return tf_graphs.rewriting_ops(rewrite)


@contextlib.contextmanager
def normalizing_slices(model: keras.Model, sizes: list[int]) -> Iterator[None]:
    """Have batch norm normalise these slices apart. Its statistics still follow the whole batch."""
    with contextlib.ExitStack() as stack:
        for layer in keras_graphs.layers_in(model):
            if layer_traits.may_normalize_slices(layer) and layer.trainable:
                call = functools.partial(
                    _by_slice, current(layer, "call"), [size for size in sizes if size]
                )
                stack.enter_context(overridden(layer, call=call))
        yield


def _by_slice(
    call: Any, sizes: list[int], inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    whole = call(inputs, training=training, mask=mask)
    if not training:
        return whole
    lengths = tf.shape(inputs)[0] // sum(sizes) * tf.constant(sizes)
    masks = [None] * len(sizes) if mask is None else tf.split(mask, lengths)
    with keras.StatelessScope():
        pairs = zip(tf.split(inputs, lengths), masks, strict=True)
        parts = [call(part, training=True, mask=own) for part, own in pairs]
    return tf.ensure_shape(tf.concat(parts, 0), whole.shape)
