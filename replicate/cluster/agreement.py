"""Make sure that the processes do the same thing, to the same model."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterable

import keras
import numpy as np
import tensorflow as tf

from replicate.cluster import arithmetic, packing, settings
from replicate.cluster.connection import Connection
from replicate.cluster.settings import Setting
from replicate.frontend.dry_run import dry_run
from replicate.parameters import layer_traits
from replicate.runtime.engine import Engine
from replicate.tracing import ops, user_code
from replicate.tracing.tensors import Nest
from replicate.util import termination
from replicate.util.notices import warn

_ROOM = 3
_POINTS = (
    "to_multi_gpu",
    "a comparison of models",
    "a call of `fit`",
    "a call of `evaluate`",
    "a call of `predict`",
    "the start of a call",
    "the count of batches",
    "a step that was done before",
    "a train step",
    "a test step",
    "a predict step",
    "the end of an epoch",
    "the end of a call",
    "a trial of settings",
)
_ADVICE = "Run the same code, with the same settings, on all of them."


def meet(connection: Connection, point: str, *numbers: int) -> np.ndarray:
    """Wait for all the processes at that point, and return their numbers.

    The message has one size at all points, so a process that is somewhere else shows.
    """
    message = [_POINTS.index(point), termination.is_requested(), *numbers]
    message += [0] * (_ROOM - len(numbers))
    rows = connection.gather(tf.constant(list(map(int, message)), tf.int64)).numpy()
    if other := first_to_differ(rows[:, 0]):
        raise RuntimeError(
            f"The workers are out of step: {connection.names[0]} is at {_POINTS[rows[0, 0]]}, and "
            f"{connection.names[other]} at {_POINTS[rows[other, 0]]}. All must make the same "
            "calls, on as many batches. Use `.template` for work on one worker alone."
        )
    connection.stopping = bool(rows[:, 1].any())
    return rows[:, 2 : 2 + len(numbers)]


def bytes_from(connection: Connection, source: int, data: bytes) -> bytes:
    length = meet(connection, "a comparison of models", len(data))[source, 0]
    own = np.frombuffer(data, "uint8") if connection.index == source else np.zeros(length, "uint8")
    with tf.device("CPU:0"):
        return packing.broadcast(connection, [tf.constant(own)], source)[0].numpy().tobytes()


def difference(connection: Connection, given: Iterable[Setting]) -> str:
    """Describe the first difference between the chief and another process, if there is one."""
    own = list(given)
    checksum = zlib.crc32(json.dumps([setting.text for setting in own]).encode())
    other = first_to_differ(meet(connection, "a comparison of models", checksum)[:, 0])
    if not other:
        return ""
    lists = [json.loads(bytes_from(connection, i, json.dumps(own).encode())) for i in (0, other)]
    pairs = itertools.zip_longest(*lists, fillvalue=("", "nothing"))
    chiefs, others = next((a, b) for a, b in pairs if a[1] != b[1])
    return (
        f"in {chiefs[0] or others[0]}, {connection.names[0]} has {chiefs[1]}, and "
        f"{connection.names[other]} has {others[1]}"
    )


def check_same(connection: Connection, what: str, given: Iterable[Setting]) -> None:
    if found := difference(connection, given):
        raise ValueError(f"The workers have different {what}: {found}. {_ADVICE}")


def check_same_code(
    connection: Connection, engine: Engine, step: Callable[[Nest], Nest], data: Nest
) -> None:
    """Refuse workers whose steps compute different things.

    The ops tell whether a difference in users' own code matters, and its attributes name it.
    """
    template = engine.template
    # Code that has side effects must not run for a mere comparison.
    graph = None if user_code.of_training(template).effect else dry_run(engine, step, data)
    # Keras chooses other ops when it sees a GPU, and from one version to the next.
    kind = repr((bool(tf.config.get_visible_devices("GPU")), tf.__version__, keras.__version__))
    marks = meet(connection, "a comparison of models", zlib.crc32(kind.encode()) if graph else -1)[
        :, 0
    ]
    held = difference(connection, settings.of_own_code(template))
    if graph and not first_to_differ(marks):
        variables = layer_traits.variables_of(template) + template.metrics_variables
        if computed := difference(connection, arithmetic.of_graph(graph, variables)):
            cause = f" Its cause may be that {held}." if held else ""
            raise ValueError(f"The workers compute different things: {computed}.{cause} {_ADVICE}")
        if not any(op.type in ops.PYTHON for op in ops.within(graph.get_operations())):
            return
    if held:
        warn(
            f"The workers may compute different things, which cannot be checked here: {held}. "
            f"If that bears on the result, it is wrong. {_ADVICE}"
        )


def first_to_differ(values: np.ndarray) -> int:
    """Return the first process whose value is not the chief's, or 0 if there is none."""
    return int(np.argmax(values != values[0]))
