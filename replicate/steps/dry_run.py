"""Trace the template as plain Keras would, and run nothing. That builds all its parts."""

import warnings
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.driver.engine import Engine
from replicate.estimates.paper import specs_of
from replicate.parameters.optimizer_state import place_training_state
from replicate.tracing import scratch_traces, trace
from replicate.tracing.tensors import Gradient, Nest, tensors_in
from replicate.update.apply import OptimizerApply
from replicate.util.notices import logger


def dry_run(
    engine: Engine, function: Callable[[Nest], Nest], data: Nest, updates: bool = False
) -> tf.Graph | None:
    """Return a graph whose outputs are the function's results and the gradients that it applied.

    Return None if the function cannot be traced. `data` holds tensors or their specs. Optimizers
    are built, but their `updates` are left out unless they are asked for.
    """
    template, host, gradients = engine.template, engine.host, list[Gradient | None]()

    def apply(
        optimizer: keras.Optimizer,
        grads: Sequence[Gradient | None],
        trainable_variables: scratch_traces.Weights,
    ) -> None:
        gradients.extend(grads)
        if trainable_variables and not optimizer.built:
            OptimizerApply(optimizer, host).build(list(trainable_variables))
        if updates:
            type(optimizer).apply(optimizer, grads, trainable_variables)

    def traced(data: Nest) -> list[tf.Tensor]:
        gradients.clear()
        with tf.device(host), trace.inside(), keras_variables.created_at_once():
            with scratch_traces.updating_by(template, apply):
                return tensors_in([function(data), gradients])

    graph = None
    with warnings.catch_warnings(), scratch_traces.uncached(template):
        warnings.simplefilter("ignore")
        specs = specs_of(data)
        try:
            graph = tf.function(traced, autograph=False).get_concrete_function(specs).graph
        except Exception:  # the real step will run eagerly, or raise it again
            logger.info("The step of '%s' cannot be traced.", template.name, exc_info=True)
    engine.place_variables()
    place_training_state(template, host)
    return graph
