"""Read what `compile` leaves on a model: its losses, metrics, optimizers and choice of XLA."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit

from replicate._compat.keras_graphs import is_stock
from replicate.util.changes import Scope, current, overridden

METRIC_FUNCTION = "_fn"  # A metric that wraps a function keeps it under this name.
JIT_COMPILE = "_jit_compile"  # None until it is chosen
COMPILED_STATE = ("_run_eagerly", "_compile_loss", "_compile_metrics", "_loss_tracker")


def compiled_metrics(model: keras.Model) -> keras.Metric | None:
    return model._compile_metrics


def given_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return the metrics passed to `compile`, which Keras lists only after the first batch."""
    return [metric for metric in _metrics_as_given(model) if isinstance(metric, keras.Metric)]


def _metrics_as_given(model: keras.Model) -> list[object]:
    own = model._compile_metrics
    return keras.tree.flatten([own._user_metrics, own._user_weighted_metrics] if own else [])


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """Return the `tf.distribute` strategy in whose scope the model, or a part of it, was made."""
    stores = (variable._value for variable in model.variables)
    made = [model._distribute_strategy, *(getattr(s, "_distribute_strategy", None) for s in stores)]
    return next(filter(None, made), None)


def allows_xla() -> bool:
    """Tell whether XLA may be used. It may not under op determinism, or on Apple's GPUs."""
    return model_supports_jit(keras.layers.Identity(name="any"))


def chooses_xla_by_itself(model: keras.Model) -> bool:
    """Return what `jit_compile="auto"` becomes in `compile`."""
    return model._resolve_auto_jit_compile()


def variables_trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return vars(optimizer).get("_trainable_variables", [])


def decays(optimizer: keras.Optimizer, weight: keras.Variable) -> bool:
    return optimizer._use_weight_decay(weight)


def without_all_reduce(optimizer: keras.Optimizer) -> Scope:
    """Leave out the optimizer's all-reduce.

    With no strategy it changes nothing, but it passes all the gradients through one op.
    """
    return overridden(optimizer, _all_reduce_sum_gradients=list)


def loss_tracker(model: keras.Model) -> keras.Metric:
    """Return the metric that tracks the loss. It is a new object after every `compile`."""
    return model._loss_tracker


def loss_as_keras_does(
    model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
) -> tf.Tensor:
    return model._compute_loss(x, y, y_pred, sample_weight, training)


@contextlib.contextmanager
def weighing_output_losses(model: keras.Model, weight: tf.Tensor) -> Iterator[None]:
    """Weigh each output's logged loss by `weight`.

    Keras weighs each output's logged loss by the batch's static size, which a trace hides.
    """
    loss = model._compile_loss

    def weigh() -> None:
        for metric in loss.metrics:
            update = functools.partial(current(metric, "update_state"), sample_weight=weight)
            weighed = functools.partial(lambda to, value, **_: to(value), update)
            stack.enter_context(overridden(metric, update_state=weighed))

    def build(*args: Any) -> None:
        type(loss).build(loss, *args)
        weigh()

    with contextlib.ExitStack() as stack:
        if loss is not None and loss.built:
            weigh()
        elif loss is not None:
            stack.enter_context(overridden(loss, build=build))
        yield


def has_stock_loss(model: keras.Model) -> bool:
    """Tell whether only Keras's own losses read the targets. They pair each with a row."""
    functions = [getattr(loss, "fn", loss) for loss in given_losses(model)]
    is_compiled = model._compile_loss is not None
    return is_compiled and is_stock(type(model).compute_loss) and all(map(is_stock, functions))


def given_losses(model: keras.Model) -> list[object]:
    """Return the functions and objects passed to `compile`."""
    given = keras.tree.flatten(model._compile_loss._user_loss) if model._compile_loss else []
    return [loss for loss in given if loss is not None and not isinstance(loss, str)]


def scoring_code(model: keras.Model) -> list[object]:
    """Return those of its losses and metrics that are not Keras's own."""
    return _own_code(given_losses(model)) + metric_code(model)


def metric_code(model: keras.Model) -> list[object]:
    """Return those of its metrics that are not Keras's own."""
    return _own_code(m for m in _metrics_as_given(model) if not isinstance(m, str | None))


def _own_code(given: Iterable[object]) -> list[object]:
    found = (
        getattr(each, "fn", getattr(each, METRIC_FUNCTION, each)) if is_stock(each) else each
        for each in given
    )
    return [each for each in found if not is_stock(each)]


def config_with_constant_rate(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return the optimizer's config, without asking its learning rate for one."""
    with overridden(optimizer, _learning_rate=None):
        return {**optimizer.get_config(), "learning_rate": 1.0}


def running_in_graphs(model: keras.Model) -> Scope:
    """Have the model's steps traced for a while, even if it was compiled to run eagerly."""
    return overridden(model, _run_eagerly=False)


def unbuilder(optimizer: keras.Optimizer) -> Callable[[], None]:
    """Return a function that takes the optimizer back to how it is now, before its `build`.

    Until then it has copies of its containers, as TensorFlow's allow nothing to be removed.
    """
    before, tracker = dict(vars(optimizer)), copy.copy(optimizer._tracker)
    containers = (held for held in before.values() if isinstance(held, list | dict))
    copies = {id(held): copy.copy(held) for held in containers}
    tracker.stored_ids = copy.deepcopy(tracker.stored_ids)
    tracker.config = {
        name: (test, copies[id(store)]) for name, (test, store) in tracker.config.items()
    }
    vars(optimizer).update({name: copies.get(id(held), held) for name, held in before.items()})
    vars(optimizer)["_tracker"] = tracker

    def unbuild() -> None:
        vars(optimizer).clear()
        vars(optimizer).update(before)

    return unbuild
