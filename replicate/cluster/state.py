"""Start every process from the chief's variables, and see that they stay together."""

import math

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.cluster import agreement, batches, packing, settings
from replicate.cluster.connection import Connection
from replicate.parameters import layer_traits, owners
from replicate.parameters.optimizer_state import optimizers_of
from replicate.tracing import tf_random
from replicate.util.notices import warn

_ROUNDINGS = 8  # in one update of one element, at most


def take_chiefs(connection: Connection, template: keras.Model, optimizers: bool = False) -> None:
    """Give this process the chief's weights, seeds and RNN state."""
    agreement.check_same(connection, "models", settings.of_layers(template))
    if optimizers:
        agreement.check_same(connection, "ways to train", settings.of_training(template))
    variables = _variables(template, optimizers)
    agreement.check_same(connection, "models", map(_described, variables))
    variables += [keras_variables.global_seed(), tf_random.state()]
    _assign(variables, _chiefs(connection, variables))


def note_learning_rates(connection: Connection, template: keras.Model) -> None:
    """Warn if the workers' learning rates differ, since all will take the chief's.

    That is no surprise if the chief has loaded a checkpoint.
    """
    found = agreement.difference(connection, settings.of_learning_rates(template))
    if (
        found
        and not connection.index
        and not any(o.iterations.numpy() for o in optimizers_of(template))
    ):
        warn(f"The workers differ: {found}. All take the chief's.")


def check_together(connection: Connection, template: keras.Model, epoch: int, steps: int) -> None:
    """Refuse workers whose variables have drifted apart.

    Two kinds of processor may round an update differently, so that much is put right.
    """
    variables = _variables(template, optimizers=True)
    found = agreement.meet(connection, "the end of an epoch", digest(variables))[:, 0]
    if not agreement.first_to_differ(found):
        return
    agreement.check_same(connection, "models", map(_described, variables))
    values = _chiefs(connection, variables)
    pairs = enumerate(zip(variables, values, strict=True))
    own = next((i for i, pair in pairs if _has_drifted(*pair, steps)), -1)
    drifted = agreement.meet(connection, "the end of an epoch", own)[:, 0]
    if other := agreement.first_to_differ(drifted):
        raise RuntimeError(
            f"The workers have drifted apart: at the end of epoch {epoch + 1}, "
            f"'{variables[drifted[other]].path}' on {connection.names[other]} is not as on "
            f"{connection.names[0]}. Something that runs on one worker alone, such as a callback, "
            "has changed the weights or the optimizer. Have it do the same on all of them."
        )
    _assign(variables, values)


def digest(variables: list[keras.Variable]) -> int:
    with tf.device("CPU:0"):
        marks = [batches.fingerprint(keras_variables.storage(v).read_value()) for v in variables]
        return int(batches.fingerprint(marks)[0])


def _variables(template: keras.Model, optimizers: bool) -> list[keras.Variable]:
    """List the variables in the order in which to blame them: learning rates, weights, slots."""
    held = [v for own in optimizers_of(template) if optimizers for v in own.variables]
    found = [v for v in held if not v.ndim] + layer_traits.variables_of(template)
    found += [v for v in held if v.ndim]
    metrics = set(map(id, template.metrics_variables))
    return [v for v in found if id(v) not in metrics and keras_variables.storage(v) is not None]


def _described(variable: keras.Variable) -> settings.Setting:
    kind = "trainable" if variable.trainable else "fixed"
    return settings.Setting(f"'{variable.path}'", f"{kind} {variable.dtype} {variable.shape}")


def _chiefs(connection: Connection, variables: list[keras.Variable]) -> list[tf.Tensor]:
    with tf.device("CPU:0"):
        return packing.broadcast(
            connection, [keras_variables.storage(v).read_value() for v in variables]
        )


def _assign(variables: list[keras.Variable], values: list[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        with tf.device(owners.of(variable)):
            keras_variables.storage(variable).assign(value)


def _has_drifted(variable: keras.Variable, chiefs: tf.Tensor, steps: int) -> bool:
    """Tell whether the variable differs from the chief's by more than rounding.

    A seed never counts, because the chief may have drawn samples of its own.
    """
    own, value = keras_variables.storage(variable).numpy(), chiefs.numpy()
    if (
        keras_variables.is_seed(variable)
        or np.asarray(own).tobytes() == np.asarray(value).tobytes()
    ):
        return False
    if not chiefs.dtype.is_floating:
        return True
    last_place = {tf.bfloat16: 2**-7}.get(chiefs.dtype) or np.finfo(value.dtype).eps
    allowed = _ROUNDINGS * math.sqrt(steps + 1) * float(last_place) * float(np.abs(value).max())
    return not float(np.abs(own - value).max()) <= allowed
