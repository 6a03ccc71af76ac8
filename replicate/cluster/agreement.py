"""Make sure that the processes do the same thing, to the same model."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterable

import tensorflow as tf

from replicate.cluster import arithmetic, settings
from replicate.cluster.connection import Connection, first_to_differ
from replicate.cluster.settings import Setting
from replicate.driver.engine import Engine
from replicate.parameters import layer_traits
from replicate.steps.dry_run import dry_run
from replicate.tracing import ops, user_code
from replicate.tracing.tensors import Nest
from replicate.util.notices import warn

_ADVICE = "Run the same code, with the same settings, on all of them."


def difference(connection: Connection, given: Iterable[Setting]) -> str:
    """Describe the first difference between the chief and another process, if there is one."""
    own = list(given)
    checksum = zlib.crc32(json.dumps([setting.text for setting in own]).encode())
    other = first_to_differ(connection.meet("a comparison of models", checksum)[:, 0])
    if not other:
        return ""
    lists = [json.loads(connection.broadcast(json.dumps(own).encode(), i)) for i in (0, other)]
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
    # Keras chooses other ops when it sees a GPU.
    kind = bool(tf.config.get_visible_devices("GPU")) if graph else -1
    marks = connection.meet("a comparison of models", kind)[:, 0]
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
