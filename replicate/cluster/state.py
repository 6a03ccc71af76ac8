"""Start every process from the chief's variables, and see that they stay together."""

import math
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.cluster import agreement, pieces, settings
from replicate.cluster.connection import Connection, first_to_differ
from replicate.parameters import layer_traits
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
    _assign_chiefs(connection, _differing(connection, variables))


def note_learning_rates(connection: Connection, template: keras.Model) -> None:
    """Warn if the workers' learning rates differ, since all will take the chief's.

    That is no surprise if the chief has loaded a checkpoint.
    """
    found = agreement.difference(connection, settings.of_learning_rates(template))
    counts = (own.iterations.numpy() for own in optimizers_of(template))
    if found and not connection.index and not any(counts):
        warn(f"The workers differ: {found}. All take the chief's.")


def check_together(connection: Connection, template: keras.Model, epoch: int, steps: int) -> None:
    """Refuse workers whose variables have drifted apart.

    Two kinds of processor may round an update differently, so that much is put right.
    """
    variables = _variables(template, optimizers=True)
    found = connection.meet("the end of an epoch", pieces.digest_of_all(variables))[:, 0]
    if not first_to_differ(found):
        return
    agreement.check_same(connection, "models", map(_described, variables))
    variables = _differing(connection, variables)
    own = [i for i, variable in enumerate(variables) if _has_drifted(connection, variable, steps)]
    drifted = connection.meet("the end of an epoch", own[0] if own else -1)[:, 0]
    if other := first_to_differ(drifted):
        raise RuntimeError(
            f"The workers have drifted apart: at the end of epoch {epoch + 1}, "
            f"'{variables[drifted[other]].path}' on {connection.names[other]} is not as on "
            f"{connection.names[0]}. Something that runs on one worker alone, such as a callback, "
            "has changed the weights or the optimizer. Have it do the same on all of them."
        )
    _assign_chiefs(connection, variables)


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


def _differing(connection: Connection, variables: list[keras.Variable]) -> list[keras.Variable]:
    """Return the variables that any worker has otherwise than the chief."""
    own = np.array(list(map(pieces.digest, variables)), "int64")
    chiefs = np.frombuffer(connection.broadcast(own.tobytes()), "int64")
    counts = connection.sum((own != chiefs).astype("float32"))
    return [variable for variable, count in zip(variables, counts, strict=True) if count]


def _chiefs(
    connection: Connection, variable: keras.Variable
) -> Iterator[tuple[pieces.Piece, tf.Tensor]]:
    """Send the chief's variable. On the others, yield each piece with its value there."""
    for piece in pieces.of_variable(variable):
        with tf.device("CPU:0"):
            if not connection.index:
                connection.broadcast(tf.io.serialize_tensor(pieces.read(variable, piece)).numpy())
                continue
            value = tf.io.parse_tensor(connection.broadcast(b""), variable.dtype)
        yield piece, value


def _assign_chiefs(connection: Connection, variables: list[keras.Variable]) -> None:
    for variable in variables:
        for piece, value in _chiefs(connection, variable):
            pieces.write(variable, piece, value)


def _has_drifted(connection: Connection, variable: keras.Variable, steps: int) -> bool:
    """Tell whether the variable differs from the chief's by more than rounding.

    A seed never counts, because the chief may have drawn samples of its own.
    """
    if keras_variables.is_seed(variable):
        return False
    dtype, largest, gaps = tf.as_dtype(variable.dtype), 0.0, []
    for piece, value in _chiefs(connection, variable):
        own, chiefs = np.asarray(pieces.read(variable, piece)), np.asarray(value)
        if dtype.is_floating:
            largest = max(largest, float(np.abs(chiefs).max(initial=0)))
            is_same = own.tobytes() == chiefs.tobytes()
            gaps += [] if is_same else [float(np.abs(own - chiefs).max())]
        elif not np.array_equal(own, chiefs):
            gaps.append(math.inf)
    if not gaps or not dtype.is_floating:
        return bool(gaps)
    last_place = {tf.bfloat16: 2**-7}.get(dtype) or np.finfo(dtype.as_numpy_dtype).eps
    allowed = _ROUNDINGS * math.sqrt(steps + 1) * float(last_place) * largest
    return not all(gap <= allowed for gap in gaps)
