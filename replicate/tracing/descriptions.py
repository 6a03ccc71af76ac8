"""Describe ops by what they compute, so that two graphs, or two parts of one, can be compared."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs
from replicate.tracing import ops
from replicate.tracing.trace import Trace

Ignores = Callable[[str], bool]  # It tells whether to leave out the attribute with that name.


def attributes_of(op: tf.Operation, ignores: Ignores) -> tuple[tuple[str, bytes], ...]:
    """Return the op's attributes, less the names of functions, which TensorFlow makes anew."""
    return tuple(
        (name, value.SerializeToString(deterministic=True))
        for name, value in sorted(op.node_def.attr.items())
        if name != tf_graphs.GRADIENT_ATTRIBUTE
        and not (ignores(name) or value.func.name or value.list.func)
    )


class Describer:
    """Shown ops in order, and refers to each tensor by its turn, and not by its name."""

    def __init__(
        self, inputs: Iterable[tf.Tensor] = (), ignores: Ignores = lambda _: False
    ) -> None:
        self._ignores = ignores
        self._turns = {tensor.name: turn for turn, tensor in enumerate(inputs)}

    def describe(self, op: tf.Operation) -> Hashable:
        """Return the op's type, attributes and inputs. The code that it calls is left out."""
        edges = tuple(self._turns.get(tensor.name) for tensor in op.inputs)
        for name in (op.name, *(tensor.name for tensor in op.outputs)):
            self._turns.setdefault(name, len(self._turns))
        return op.type, attributes_of(op, self._ignores), edges

    def turns_of(self, things: Iterable[tf.Tensor | tf.Operation]) -> tuple[int | None, ...]:
        return tuple(self._turns.get(thing.name) for thing in things)


def structure(
    operations: Iterable[tf.Operation], inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
) -> Hashable:
    """Return a value that is the same for parts of graphs that differ only in their names."""
    describer = Describer(inputs)

    def described() -> Iterator[Hashable]:
        yield from ((t.dtype, t.shape, tf_graphs.handle_data(t)) for t in inputs)
        for op in operations:
            yield describer.describe(op), op.device, describer.turns_of(op.control_inputs)
            for body in ops.bodies(op):
                yield structure(body.get_operations(), body.inputs, body.outputs)
        yield describer.turns_of(outputs), tuple(tensor.shape for tensor in outputs)

    return tuple(described())


def fingerprint(trace: Trace) -> Hashable | None:
    """Return a value that is the same for two traces if one's plan can serve the other.

    A trace that holds Python code has none, because that code may differ unseen.
    """
    for op in ops.within(trace.operations):
        if op.type in ops.PYTHON or tf_gradients.has_users_gradient(op):
            return None
    operations = trace.graph.get_operations()
    # A plan refers to tensors by name, so the names must agree too.
    names = tuple(op.name for op in operations), tuple(t.name for t in trace.results(True))
    layers = tuple((id(span.layer), span.start) for span in trace.recorder.spans)
    return structure(operations, [], []), names, layers
