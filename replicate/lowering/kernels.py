"""Make a subgraph into a TensorFlow function, which every slice and device shares."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf

from replicate._compat import tf_functions, tf_graphs, tf_transfers
from replicate.ir.graph import Site, Subgraph
from replicate.tracing import ops
from replicate.tracing.descriptions import structure
from replicate.tracing.tensors import tensors_named

Function = Callable[..., Sequence[tf.Tensor]]
_MOST_FUNCTIONS = 1024


def plain_function(
    build: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    inlined: bool = True,
    compiled: bool = False,
) -> Function:
    """Trace a function that, unlike a `tf.function`, leaves each result on its op's device.

    It is also quick to call.
    """
    with tf.init_scope(), tf_graphs.new_graph("plain").as_default() as graph, tf.device(None):
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        with tf_graphs.as_for_xla(graph) if compiled else contextlib.nullcontext():
            outputs = build(inputs)
    operations = [op for op in graph.get_operations() if op.type != "Placeholder"]
    effects = list(filter(tf_graphs.is_stateful, operations))
    return tf_functions.function_of(graph, operations, inputs, outputs, effects, compiled, inlined)


def placed(results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Give each result an op on the device at hand.

    An inlined call's results name no device, and would pass through the default one.
    """
    return list(results if tf.executing_eagerly() else map(tf.identity, results))


class FunctionCache:
    """Functions, by what they compute. XLA then compiles each once, whichever sections call it."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Function] = {}

    def get(self, key: Hashable, make: Callable[[], Function]) -> Function:
        self._made[key] = function = self._made.pop(key, None) or make()
        if len(self._made) > _MOST_FUNCTIONS:
            del self._made[next(iter(self._made))]
        return function


class Kernel:
    def __init__(
        self,
        graph: tf.Graph,
        cache: FunctionCache,
        subgraph: Subgraph,
        compiled: bool,
        small: bool,
        is_effect: Callable[[tf.Operation], bool] = ops.has_effect,
    ) -> None:
        operations = [graph.get_operation_by_name(node.name) for node in subgraph.nodes]
        self.compiled, self._subgraph, self.cache = compiled, subgraph, cache
        inputs = tensors_named(graph, subgraph.inputs)
        outputs = tensors_named(graph, subgraph.outputs)
        if not outputs:  # something to wait for
            with graph.as_default(), tf.device(None):
                outputs = [tf.constant(0.0)]
            operations.append(outputs[0].op)
        _keep_reshapes(operations)
        own_effects = list(filter(is_effect, operations))
        # A later assignment waits for a call's effects alone, so a variable's read counts as one.
        effects = [op for op in operations if op in own_effects or ops.reads_in_place(op)]
        self.inlined = is_inlined = not compiled and small
        parts = graph, operations, inputs, outputs, effects, compiled, self.inlined
        make = functools.partial(tf_functions.function_of, *parts)

        @functools.cache
        def function(label: str = "", constants: tuple[tuple[int, int], ...] = ()) -> Function:
            if is_inlined:
                return make(label, constants)
            key = structure(operations, inputs, outputs), len(effects), compiled, label, constants
            return cache.get(key, functools.partial(make, label, constants))

        self.function = function
        self._may_raise = not compiled and bool(own_effects) and is_effect is ops.has_effect

    def __call__(self, inputs: Sequence[tf.Tensor | None], label: str) -> list[tf.Tensor | None]:
        """Call the function. None stands for a value that only keeps ops in their order."""
        tensors = [tensor for tensor in inputs if tensor is not None]
        if self.compiled:
            function = self.function()
        else:
            function = self.function(label * self._may_raise, self._known_counts(tensors))
        results = function(*tensors)
        if tf.is_symbolic_tensor(results[0]) and self._subgraph.group.site is Site.SLICES:
            tf_functions.run_unordered(results[0].op)
        remaining = iter(results if self.compiled else placed(results))
        return [None if value.is_control else next(remaining) for value in self._subgraph.outputs]

    def _known_counts(self, tensors: list[tf.Tensor]) -> tuple[tuple[int, int], ...]:
        """Return the counts of rows that the graph knows, with their positions.

        Without them, a function that is not inlined would work shapes out on the GPU, and wait.
        """
        if self.inlined or tf.executing_eagerly():
            return ()
        counts = ((i, t) for i, t in enumerate(tensors) if t.dtype == tf.int32 and t.shape == [])
        values = ((i, tf.get_static_value(tensor)) for i, tensor in counts)
        return tuple((i, int(value)) for i, value in values if value is not None)


def _keep_reshapes(operations: list[tf.Operation]) -> None:
    """Keep Grappler from the reshapes that follow a transpose.

    Once it has cancelled two transposes it goes by stale shapes, and drops a reshape that matters.
    """
    turned: set[str] = set()
    for op in operations:
        follows = any(tensor.op.name in turned for tensor in op.inputs)
        if follows and op.type in ("BroadcastTo", "Reshape"):
            tf_transfers.keep_from_grappler(op)
        elif op.type == "Transpose" or (follows and op.type in ops.ELEMENTWISE):
            turned.add(op.name)
