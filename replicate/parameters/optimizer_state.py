"""Find an optimizer's variables, and keep each slot beside its weight."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, keras_training
from replicate.parameters.owners import bytes_of, move_variables, of

_ADAM = 2  # It keeps two slots beside each weight.


@tf.autograph.experimental.do_not_convert
def place_training_state(model: keras.Model, host: str) -> None:
    """Move the variables of the model's optimizers and metrics to their owners."""
    place_optimizers(host, optimizers_of(model), training_variables(model))


def place_optimizers(
    host: str, optimizers: Sequence[keras.Optimizer], others: Sequence[keras.Variable] = ()
) -> None:
    """Move each slot to its weight's owner, and all the other variables to the host."""
    beside = {id(slot): of(weight) for own in optimizers for slot, weight in slots_of(own)}
    variables = [*(variable for own in optimizers for variable in state_of(own)), *others]
    move_variables((variable, beside.get(id(variable), host)) for variable in variables)


def optimizers_in(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """Yield the optimizer, and those that it wraps."""
    yield optimizer
    for held in list(vars(optimizer).values()):
        for inner in held if isinstance(held, list) else [held]:
            if isinstance(inner, keras.Optimizer):
                yield from optimizers_in(inner)


def state_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return its variables, with those that Keras leaves out when one optimizer wraps another."""
    held = (value for own in optimizers_in(optimizer) for value in vars(own).values())
    found = [*optimizer.variables, *(v for v in held if isinstance(v, keras.Variable))]
    return list({id(variable): variable for variable in found}.values())


def slots_of(optimizer: keras.Optimizer) -> Iterator[tuple[keras.Variable, keras.Variable]]:
    """Yield each slot with its weight.

    Optimizers keep slots in the weights' order, or by their paths.
    """
    for own in optimizers_in(optimizer):
        weights = keras_training.variables_trained_by(own)
        for held in list(vars(own).values()):
            if isinstance(held, Mapping):
                held = [held.get(getattr(weight, "path", None)) for weight in weights]
            if isinstance(held, list) and len(held) == len(weights):
                for slot, weight in zip(held, weights, strict=True):
                    if isinstance(slot, keras.Variable) and slot is not weight and slot.shape:
                        yield slot, weight


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Return the compiled optimizer, and any others that a custom `compile` set."""
    return [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]


def training_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the variables of the optimizers and the metrics, whether or not those are built in."""
    metrics = model.metrics + keras_training.given_metrics(model)
    held = [*map(state_of, optimizers_of(model)), *(metric.variables for metric in metrics)]
    return [variable for own in held for variable in own]


def slot_bytes(model: keras.Model) -> Callable[[keras.Variable], int]:
    """Return a function that gives the size of the optimizers' state for a weight.

    It builds none of the model's optimizers. A model that has none is taken to use Adam.
    """
    optimizers, built = optimizers_of(model), collections.Counter[int]()
    for slot, weight in (pair for own in optimizers for pair in slots_of(own)):
        built[id(weight)] += bytes_of(slot)
    unbuilt = [own for own in optimizers if not own.built]
    share = max(map(_slots_per_weight, unbuilt), default=0 if optimizers else _ADAM)
    return lambda weight: built.get(id(weight), round(share * bytes_of(weight)))


def _slots_per_weight(optimizer: keras.Optimizer) -> float:
    """Build a twin of the optimizer for one small matrix, and weigh its variables."""
    *_, innermost = optimizers_in(optimizer)
    if not keras_graphs.is_stock(type(innermost)):
        return _ADAM
    # A user's schedule may have no way to be made again.
    config = keras_training.config_with_constant_rate(innermost)
    with tf.init_scope(), tf.device("CPU:0"):
        twin = type(innermost).from_config(config)
        weight = keras.Variable("zeros", (64, 64), name="w")
        twin.build([weight])
    return sum(bytes_of(own) for own in twin.variables if own.shape) / bytes_of(weight)
