"""Have users' own steps draw as spread layers do: Keras's numbers, from seeds that are saved."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from replicate._compat import keras_calls, keras_variables, tf_datasets, tf_graphs
from replicate.tracing import ops, tf_random
from replicate.tracing.draws import Draw, Numbers
from replicate.util.changes import Scope


def rewritten(numbers: Numbers, is_scratch: Callable[[tf.Graph], bool] = lambda _: False) -> Scope:
    """Rewrite the draws that are traced meanwhile, other than in our own traces.

    `is_scratch` tells of a layer's function whether it is thrown away. Any other is kept, and could
    not be exported if it held our seed.
    """
    twins, step = tf_random.Twins(), tf_graphs.function_of(tf.compat.v1.get_default_graph())
    # This code is never compiled as a whole.
    numbers = numbers if numbers is Numbers.XLA else Numbers.PLAIN

    def rewrite(
        kind: str | bytes, inputs: Any, _: Any, outputs: Any, graph: tf.Graph | None, **__: Any
    ) -> Sequence[tf.Tensor] | None:
        op = outputs[0].op if graph is not None and outputs else None
        # An enclosing scope may have rewritten it already.
        if op is None or op.type != tf.compat.as_str(kind) or not ops.is_draw(op):
            return None
        is_elsewhere = tf_graphs.is_compiling() or tf_datasets.is_in_dataset()
        if is_elsewhere or tf_graphs.is_within_own(graph):
            return None
        if not tf_graphs.is_stateful(op):
            made = numbers is Numbers.XLA and numbers.allows_xla(op.type)
            return [_shaped(Draw.of(op, list(op.inputs)).made(numbers), op)] if made else None
        function = tf_graphs.function_of(graph)
        is_kept = function is not step and keras_calls.is_in_call() and not is_scratch(function)
        if is_kept or not tf_random.has_twin(op):
            return None
        return [twins.of(op, list(op.inputs), _take_state, numbers)]

    return tf_graphs.rewriting_ops(rewrite)


def _shaped(made: tf.Tensor, op: tf.Operation) -> tf.Tensor:
    made.set_shape(op.outputs[0].shape)
    return made


def _take_state() -> tf.Tensor:
    store = keras_variables.storage(tf_random.state())
    with tf.device(store.device):
        value = store.read_value()
        store.assign(tf_random.advanced(value))
    return value
