"""Trace a functional model on the inputs that it declares, before any batch has come.

With stages, that tells at once whether the cuts are possible, and which stage reads each weight.
"""

import bisect
from collections.abc import Hashable

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, tf_graphs
from replicate.driver.target import Target
from replicate.lowering import stage_cuts
from replicate.parameters.wide_layers import Capacity
from replicate.sharding.fixed_point import propagate
from replicate.sharding.strategies import Sharding
from replicate.tracing import trace, tracer
from replicate.tracing.batch_norm import Statistics
from replicate.tracing.body import Body, Mode
from replicate.tracing.inputs import Inputs, Rows, shared_inputs
from replicate.tracing.tensors import Nest, placeholder_for
from replicate.tracing.user_code import UserCode
from replicate.util import devices
from replicate.util.notices import logger


def is_possible(model: keras.Model) -> bool:
    """Tell whether the model declares its inputs, and has all its variables."""
    graph = keras_graphs.functional_of(model)
    # A preprocessor, or any other layer that the graph does not call, may be unbuilt.
    called = (node.operation for node in keras_graphs.nodes_in_order(graph)) if graph else ()
    inner = (layer for operation in called for layer in keras_graphs.layers_in(operation))
    return graph is not None and all(layer.built for layer in inner)


def traced(model: keras.Model, capacity: Capacity) -> tuple[trace.Trace, Sharding] | None:
    """Return a sharded trace of a training call, or None if only a real call may be traced."""
    graph = keras_graphs.functional_of(model)
    if graph is None or UserCode(model).effect:
        return None

    def call(x: Nest) -> Nest:
        return keras_calls.call_as_keras_does(model, x, training=True)

    with tf_graphs.new_graph("preview").as_default(), keras_calls.calling_with({}):
        arguments = [keras.tree.map_structure(_stand_in, graph.input)]
        told = dict.fromkeys(map(id, keras.tree.flatten(arguments)), Rows.ONE_EACH)
        inputs = Inputs(arguments, told | shared_inputs(model, arguments))
        body, device = Body(model, call, arguments), devices.default()
        request = trace.TraceRequest(body, Mode(), inputs, device, Statistics.AS_WRITTEN, capacity)
        try:
            found = tracer.trace(request)
            return found, propagate(found, found.results(penalties=True), differentiated=False)
        except trace.Untraceable:
            logger.info("'%s' cannot be cut until it is called.", model.name, exc_info=True)
            return None


def _stand_in(declared: keras.KerasTensor) -> Nest:
    """Make a placeholder for a declared input, in the graph at hand."""
    shape = declared.shape
    spec = tf.TensorSpec(shape, declared.dtype)
    if declared.sparse or declared.ragged:
        spec = (tf.SparseTensorSpec if declared.sparse else tf.RaggedTensorSpec)(shape, spec.dtype)
    return placeholder_for(spec)


def stages_of_weights(model: keras.Model, target: Target) -> dict[Hashable, int]:
    """Return the stage of each of the trace's `first_uses`. Refuse cuts that cannot be made.

    Weights that have a stage keep it.
    """
    if not (found := traced(model, target.capacity)):
        return {}
    stage_cuts.check_no_stage_is_empty(target.stages, found[0])
    ends = stage_cuts.stage_ends(target.pipeline, *found)
    ends = stage_cuts.around_weights(ends, dict(target.weights.stages), found[0])
    return {key: bisect.bisect_right(ends, at) for key, at in found[0].first_uses().items()}
