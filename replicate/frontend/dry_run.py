"""Trace the template as plain Keras would, and run nothing. That builds all its parts."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_training
from replicate.frontend.paper import specs_of
from replicate.lowering.autodiff import Gradient
from replicate.parameters.optimizer_state import optimizers_of, place_training_state
from replicate.runtime.engine import Engine
from replicate.runtime.update import OptimizerApply
from replicate.tracing import trace
from replicate.tracing.tensors import Nest, tensors_in
from replicate.util.notices import logger
from replicate.util.overrides import overridden


def dry_run(engine: Engine, function: Callable[[Nest], Nest], data: Nest) -> tf.Graph | None:
    """Return a graph whose outputs are the function's results and the gradients that it applied.

    Return None if the function cannot be traced. `data` holds tensors or their specs. Optimizers
    are built, but their updates are left out.
    """
    template, host, gradients = engine.template, engine.layout.host, list[Gradient | None]()

    def apply(
        optimizer: keras.Optimizer,
        grads: Sequence[Gradient | None],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        gradients.extend(grads)
        if trainable_variables and not optimizer.built:
            OptimizerApply(optimizer, host).build(list(trainable_variables))

    def traced(data: Nest) -> list[tf.Tensor]:
        gradients.clear()
        with tf.device(host), trace.inside():
            return tensors_in([function(data), gradients])

    graph, code = None, keras_training.scoring_code(template)
    state = trace.state_of(template, template, *code, entries=("train_step", "test_step"))
    with contextlib.ExitStack() as stack:
        stack.callback(state.restore)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for optimizer in optimizers_of(template):
            stack.enter_context(overridden(optimizer, apply=functools.partial(apply, optimizer)))
        specs = specs_of(data)
        try:
            graph = tf.function(traced, autograph=False).get_concrete_function(specs).graph
        except Exception:  # the real step will run eagerly, or raise it again
            logger.info("The step of '%s' cannot be traced.", template.name, exc_info=True)
    engine.place_variables()
    place_training_state(template, host)
    return graph
