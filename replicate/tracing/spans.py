"""Record the layers' calls in a trace: which ops are whose, and what a layer's kind tells."""

import collections
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, tf_graphs
from replicate.ir import symbolic
from replicate.ir.symbolic import Length
from replicate.parameters import layer_traits, wide_layers
from replicate.parameters.wide_layers import Capacity
from replicate.tracing import batch_norm
from replicate.tracing.batch_norm import Moments, Statistics
from replicate.tracing.blocks import Blocks
from replicate.tracing.static_shapes import new_length
from replicate.tracing.tensors import Nest, map_tensors, pack, tensors_in, unpack
from replicate.tracing.variables import Variables
from replicate.util.changes import current, overridden

Use = tuple[int, int]  # an operation's id, and how many calls of it came before


class Role(enum.Enum):
    """A role is what the layer that an op was traced in tells of that op."""

    LOOKUP = enum.auto()  # it belongs on the host
    ON_DEVICE = enum.auto()  # it is a look-up, but the only device holds its table
    ON_SLICES = enum.auto()  # its input is split here, whatever follows
    STATISTICS = enum.auto()  # batch norm's, which each slice takes of its own rows
    POOLED = enum.auto()  # it is a slice's term of a sum of those
    SCORING = enum.auto()  # it is part of the loss or of a metric


@dataclasses.dataclass(eq=False)
class Span:
    """A span is one call of a layer, with the positions of the ops that it made."""

    layer: keras.Operation
    parent: "Span | None"
    start: int
    stop: int = 0
    arguments: Nest = None
    results: Nest = None

    def and_enclosing(self) -> list["Span"]:
        """Return this call and those that it was made in, from the innermost."""
        return [self, *self.parent.and_enclosing()] if self.parent else [self]

    @property
    def path(self) -> str:
        inner = self.parent is not None and self.parent.parent is not None
        return f"{self.parent.path}/{self.layer.name}" if self.parent and inner else self.layer.name


@dataclasses.dataclass
class FixedRows:
    """This lists the layers that cannot be traced with the batch left open."""

    rows: int | None = None
    kinds: Collection[type] = ()  # `NoneType` stands for the loss and the metrics
    everything: bool = False
    shapes: Mapping[Use, list[tf.TensorShape]] = dataclasses.field(default_factory=dict)


class SpanRecorder:
    def __init__(
        self,
        graph: tf.Graph,
        variables: Variables,
        fixed: FixedRows,
        statistics: Statistics,
        capacity: Capacity,
    ) -> None:
        self._graph, self._variables = graph, variables
        self._fixed, self._statistics = fixed, statistics
        self._capacity = capacity
        self.blocks = Blocks(graph, variables, functools.partial(self.giving, Role.LOOKUP))
        self._open: list[Span] = []
        self._uses: collections.Counter[int] = collections.Counter()
        self.spans: list[Span] = []
        self.failed: list[Span] = []  # the calls that raised, from the innermost
        self.shapes: dict[Use, list[tf.TensorShape]] = {}
        self.roles: list[tuple[int, int, Role]] = []
        self.first_axes: dict[str, Length | tf.Tensor] = {}
        self.openings: set[str] = set()  # the ops that open an output's first axis again
        self.normalized: list[keras.Layer] = []  # the batch norms that take each slice alone
        self.has_pooled = False  # Some batch norm waits for the statistics of all the slices.
        self.fixings: set[str] = set()  # the ops that give an open tensor its real size
        self.needs_these_rows = False

    @contextlib.contextmanager
    def recording(self, template: keras.Model) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in keras_graphs.operations_in(template):
                name = keras_calls.call_method_of(layer)
                watched = functools.partial(self._call, layer, current(layer, name))
                stack.enter_context(overridden(layer, **{name: watched}))
            yield

    @contextlib.contextmanager
    def giving(self, role: Role) -> Iterator[None]:
        start = self._graph.num_operations()
        yield
        self.roles.append((start, self._graph.num_operations(), role))

    def marked(self, tensor: tf.Tensor, role: Role) -> tf.Tensor:
        with self.giving(role):
            return tf.identity(tensor)

    def _call(
        self, layer: keras.Operation, call: Callable[..., Nest], /, *args: Nest, **kwargs: Nest
    ) -> Nest:
        # Not in a loop, nor when a gradient runs the layer again.
        is_in_scope = keras_calls.stateless_scope() is self._variables
        if not is_in_scope or not tf_graphs.is_tracing(self._graph):
            return call(*args, **kwargs)
        span = Span(layer, self._open[-1] if self._open else None, self._graph.num_operations())
        span.arguments = args, kwargs
        self.spans.append(span)
        self._open.append(span)
        try:
            span.results = self._adapted(layer, call, args, kwargs)
            return span.results
        except Exception:
            passed_on = self.failed and self.failed[-1].parent is span
            self.failed = [*self.failed, span] if passed_on else [span]
            raise
        finally:
            self._open.pop().stop = self._graph.num_operations()

    def _adapted(
        self, layer: keras.Operation, call: Callable[..., Nest], args: Nest, kwargs: Nest
    ) -> Nest:
        given = tensors_in((args, kwargs))
        args, kwargs = self.given_to(layer, (args, kwargs))
        if layer_traits.belongs_on_host(layer, kwargs):
            with self.giving(Role.LOOKUP):
                return _changed(call(*args, **kwargs), functools.partial(self._like, args))
        if self._statistics is not Statistics.AS_WRITTEN and layer_traits.is_plain_norm(layer):
            is_alone = self._statistics is Statistics.BY_SLICE and not layer.synchronized
            normalize = self._by_slice if is_alone else self._pooled
            outputs = normalize(layer, functools.partial(call, *args, **kwargs))
        elif cut := wide_layers.cut_of(layer, kwargs, self._capacity):
            outputs = self.blocks.call(layer, cut, functools.partial(call, *args, **kwargs))
        elif self._fixed.everything and _is_a_stock_loop(layer):
            return self._with_rows_open(call, args, kwargs)
        elif layer_traits.is_stateful_rnn(layer) and given[0].shape[:1].as_list() == [None]:
            with keras_calls.batch_size_unchecked(layer):  # Each run checks it.
                outputs = call(*args, **kwargs)
        else:
            outputs = call(*args, **kwargs)
        if layer_traits.densifies_by_row(layer, args):
            outputs = _changed(outputs, functools.partial(self._like, args))
        rows = self._fixed.rows
        if rows and rows > 1 and any(t.shape.rank and t.shape[0] is None for t in given):
            if any(t.shape.rank and t.shape[0] == rows for t in tensors_in(outputs)):
                return _changed(outputs, self._opened)
        return outputs

    def _with_rows_open(self, call: Callable[..., Nest], args: Nest, kwargs: Nest) -> Nest:
        """Open the rows for this call alone, since a loop cannot be opened once it is traced."""
        if not self._fixed.rows or tensors_in(args)[0].shape[:1] != [self._fixed.rows]:
            return call(*args, **kwargs)
        args, kwargs = _changed((args, kwargs), self._opened)
        outputs = call(*args, **kwargs)
        shapes = [[self._fixed.rows, *tensor.shape[1:]] for tensor in tensors_in(pack(outputs))]
        return self.at_real_size(outputs, list(map(tf.TensorShape, shapes)))

    def given_to(self, layer: keras.Operation | None, arguments: Nest) -> Nest:
        """Return a layer's arguments, at their real size if it needs that.

        None stands for the loss.
        """
        use = id(layer), self._uses[id(layer)]
        self._uses[id(layer)] += 1
        self.shapes[use] = [tensor.shape for tensor in tensors_in(pack(arguments))]
        if type(layer) not in self._fixed.kinds or use not in self._fixed.shapes:
            return arguments
        return self.at_real_size(arguments, self._fixed.shapes[use])

    def at_real_size(self, arguments: Nest, shapes: list[tf.TensorShape]) -> Nest:
        self.needs_these_rows = True
        by_id = dict(zip(map(id, tensors_in(pack(arguments))), shapes, strict=False))
        return _changed(arguments, functools.partial(self._fix, by_id))

    def _fix(self, shapes: dict[int, tf.TensorShape], tensor: tf.Tensor) -> tf.Tensor:
        if id(tensor) not in shapes or tensor.shape.is_subtype_of(shapes[id(tensor)]):
            return tensor
        fixed = tf.ensure_shape(tensor, shapes[id(tensor)])
        self.fixings.add(fixed.op.name)
        return fixed

    def _like(self, args: Nest, output: tf.Tensor) -> tf.Tensor:
        """Mark the output as having the input's rows.

        Ops on text, or ragged or sparse values, hide that.
        """
        first = next(iter(tf.nest.flatten(args)), None)
        if tf.is_tensor(first) and output.shape.rank and output.shape[0] is None:
            output = tf.identity(output)
            some = symbolic.times(symbolic.ROWS, new_length(output, 0))
            self.first_axes[output.op.name] = first if isinstance(first, tf.Tensor) else some
        return output

    def _opened(self, output: tf.Tensor) -> tf.Tensor:
        """Open a first axis that is as long as the batch, so that it can be split again."""
        if not output.shape.rank or output.shape[0] != self._fixed.rows:
            return output
        self.needs_these_rows = True
        output = tf.compat.v1.placeholder_with_default(output, [None, *output.shape[1:]])
        self.first_axes[output.op.name] = symbolic.ROWS
        self.openings.add(output.op.name)
        return output

    def as_the_layer_made_it(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return a layer's output as it was before its first axis was opened."""
        while tensor.op.name in self.openings:
            tensor = tensor.op.inputs[0]
        return tensor

    def _of_slice(
        self, layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None
    ) -> tuple[Moments, tf.Tensor]:
        """Return a slice's own statistics, and the sums that all the slices' add up to."""
        inputs = self.marked(inputs, Role.ON_SLICES)
        with self.giving(Role.STATISTICS):
            moments = keras_calls.own_moments(layer, inputs, mask)
            sums = batch_norm.moment_sums(inputs, mask, moments)
        return moments, self.marked(sums, Role.POOLED)

    def _pooled(self, layer: keras.Layer, call: Callable[[], Nest]) -> Nest:
        """The layer normalises by the whole batch's statistics, which take one exchange."""

        def moments(inputs: tf.Tensor, mask: tf.Tensor | None) -> Moments:
            if inputs.dtype == tf.float64:  # No wider type could hold its sum of squares.
                return keras_calls.own_moments(layer, inputs, mask)
            self.has_pooled = True
            _, sums = self._of_slice(layer, batch_norm.cast_apart(inputs), mask)
            return batch_norm.moments_of(sums, inputs.dtype)

        with keras_calls.with_moments(layer, moments):
            return call()

    def _by_slice(self, layer: keras.Layer, call: Callable[[], Nest]) -> Nest:
        """Each slice is normalised alone, and the moving statistics advance once, pooled."""
        found: list[tf.Tensor] = []

        def moments(inputs: tf.Tensor, mask: tf.Tensor | None) -> Moments:
            own, sums = self._of_slice(layer, inputs, mask)
            found.append(sums)
            return own

        moving = layer.moving_mean, layer.moving_variance
        before = [self._variables.get_current_value(variable) for variable in moving]
        if any(isinstance(value, tf.Variable) for value in before):  # nothing could be undone
            return call()
        with keras_calls.with_moments(layer, moments):
            outputs = call()
        if found:
            self.normalized.append(layer)
            for variable, value in zip(moving, before, strict=True):
                self._variables.undo(variable, value)
            with keras_calls.autocasting(None):
                batch_norm.advance(layer, found[-1])
        return outputs


def _is_a_stock_loop(layer: keras.Operation) -> bool:
    is_loop = isinstance(layer, keras.layers.RNN) and not layer.stateful
    return is_loop and not layer_traits.may_read_batch_size(layer)


def _changed(structure: Nest, change: Callable[[tf.Tensor], tf.Tensor]) -> Nest:
    """Change each dense tensor in the structure, and its mask and logits alike."""
    packed = pack(structure)
    return unpack(map_tensors(lambda t: change(t) if isinstance(t, tf.Tensor) else t, packed))
