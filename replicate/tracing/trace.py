"""Trace a call once, with the batch left open, as a function of tensors that changes nothing."""

import contextlib
import contextvars
import dataclasses
import traceback
from collections.abc import Callable, Hashable

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, tf_graphs
from replicate.ir import symbolic
from replicate.ir.placements import REPLICATE, ShardingSpec
from replicate.parameters import layer_traits
from replicate.parameters.wide_layers import Capacity
from replicate.tracing import compiled_calls
from replicate.tracing.batch_norm import Statistics
from replicate.tracing.body import Body, Mode
from replicate.tracing.inputs import Inputs
from replicate.tracing.spans import FixedRows, Role, Span, SpanRecorder
from replicate.tracing.static_shapes import shape_of
from replicate.tracing.tensors import Nest, filled, map_tensors, pack, tensors_in
from replicate.tracing.variables import Variables
from replicate.util.changes import Scope, holding
from replicate.util.notices import summary_of

_ROOT = "call"  # A layer's name may begin with "_", which an outermost name scope may not.

_inside = contextvars.ContextVar("inside", default=False)
_recorder: contextvars.ContextVar[SpanRecorder] = contextvars.ContextVar("watcher")


class Untraceable(Exception):
    """The model's own code cannot run in a trace. Its cause is the error that it raised, if any."""

    def __init__(self, reason: str, layer: keras.Operation | None) -> None:
        super().__init__(reason)
        self.layer = layer  # None if no layer can be blamed


class Unspreadable(Exception):
    """The call can be traced, but only TensorFlow's own derivatives of its ops would be exact."""

    def __init__(self, reason: str, way_out: str, in_loss: bool = False) -> None:
        super().__init__(reason)
        self.way_out, self.in_loss = way_out, in_loss


def is_inside() -> bool:
    """Tell whether this thread is in a call whose batch has been divided already."""
    return _inside.get()


def inside() -> Scope:
    return holding(_inside, True)


def finish_building(
    model: keras.Layer, function: Callable[..., Nest], *arguments: Nest, device: str
) -> None:
    """Trace `function` and never run it: layers and metrics get built, and nothing else changes."""
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors_in(arguments)]
    inherited = keras_calls.call_arguments()

    def traced(*tensors: tf.Tensor) -> None:
        with tf.device(device), tf.name_scope(_ROOT), keras_calls.calling_with(inherited), inside():
            function(*filled(arguments, tensors))

    try:
        with tf.init_scope():
            tf.function(traced, autograph=False).get_concrete_function(*specs)
    except Exception as error:  # the model's own code, which may raise anything
        raise as_untraceable(error, model) from error


def to_be_scored(*values: Nest) -> Nest:
    """Return the loss's arguments, at their real size if its trace needs to know that."""
    return _recorder.get().given_to(None, values) if _recorder.get(None) else values


@dataclasses.dataclass(frozen=True)
class TraceRequest:
    body: Body
    mode: Mode
    inputs: Inputs
    device: str  # where it would have run, for the text of an error
    statistics: Statistics
    capacity: Capacity
    at_real_size: bool = False  # as Keras would trace it, so that no second trace is needed
    is_new: Callable[["Trace"], bool] = lambda _: True  # False for one that was checked before


class Trace:
    """A trace is one attempt to record a call as a graph. `run` fills it in."""

    def __init__(self, call: TraceRequest, direct: set[int] | None, fixed: FixedRows) -> None:
        self.graph = graph = tf_graphs.new_graph("subgraph")
        with graph.as_default(), tf.device(None):
            scalar = tf.compat.v1.placeholder
            self.total = scalar(tf.int32, [], "total")  # the rows of the whole batch
            self.rows = scalar(tf.int32, [], "rows")  # these three differ from slice to slice
            self.share = scalar(tf.float64, [], "share")
            self.first_row = scalar(tf.int64, [], "first_row")
        self._fixed, self.replacements = fixed, dict[str, tf.Tensor]()
        self.variables = Variables(graph, direct)
        self.recorder = SpanRecorder(graph, self.variables, fixed, call.statistics, call.capacity)

    def run(self, call: TraceRequest, fixed: bool = False) -> "Trace":
        body, mode, self.code = call.body, call.mode, call.body.code
        layers = keras_graphs.layers_in(body.model)
        self.scored = body.scores and layer_traits.has_own_scoring(body.model)
        is_eager = tf.executing_eagerly()
        with (
            inside(),
            keras_calls.keeping_call_arguments(),
            self.variables,
            self.graph.as_default(),
            tf.device(None),
            tf.variable_creator_scope(_refuse_variable),
            self.recorder.recording(body.model),
            compiled_calls.on_values(self.graph, self.variables, body.model),
            contextlib.ExitStack() as stack,
        ):
            stack.enter_context(holding(_recorder, self.recorder))
            self.stand_ins = call.inputs.stand_ins(fixed)
            self.specs = dict(self.stand_ins.specs)
            is_open = not (fixed or self._fixed.everything)
            self.rnn_states = layer_traits.rnn_states(layers) if is_open else []
            for state in self.rnn_states:
                tensor = self.variables.declare(state, [None, *state.shape[1:]])
                self.specs[tensor.name] = ShardingSpec(
                    REPLICATE, shape_of(tensor, [symbolic.ROWS, None])
                )
            if mode.own_rows_only:
                first, *others = self.stand_ins.packed
                self.stand_ins.packed = map_tensors(self._own_rows, first), *others
            stack.callback(self._claim_penalties, layers)
            arguments = self.stand_ins.arguments
            if self._fixed.everything:
                arguments = self.recorder.at_real_size(
                    arguments, [t.shape for t in call.inputs.tensors]
                )
            with tf.name_scope(_ROOT):
                results = body.function(*arguments)
            self.variables.read_held_seeds()
            self.outputs = pack(results, logits=not mode.outputs_only, as_made=True)
            self._left = {} if body.scores or mode.outputs_only else self._find_left(is_eager)
            self.left = pack(list(self._left.values()), as_made=True)
            self.has_python_effects = bool(self._left or body.code.effect)
        self.operations: list[tf.Operation] = self.graph.get_operations()
        names = [op.name for op in self.operations]
        # For each op, the innermost call that made it. None outside the model, as in the loss.
        self.op_spans: dict[str, Span | None] = dict.fromkeys(names)
        self.positions = {name: position for position, name in enumerate(names)}
        for span in self.recorder.spans:
            self.op_spans.update(dict.fromkeys(names[span.start : span.stop], span))
        self.roles = {name: Role.SCORING for name in names if self.op_spans[name] is None}
        for start, stop, role in self.recorder.roles:
            own = Role.ON_DEVICE if role is Role.LOOKUP and mode.tables_on_device else role
            self.roles.update(dict.fromkeys(names[start:stop], own))
        return self

    def _find_left(self, is_eager: bool) -> dict[int, Nest]:
        """Return the tensors of this trace that the call has left on objects, by their ids."""
        found = {}

        def note(tensor: Nest) -> Nest:
            graphs = {t.graph for t in tensors_in(tensor) if tf.is_symbolic_tensor(t)}
            if self.graph in graphs:
                found[id(tensor)] = tensor
            elif graphs and is_eager:
                raise ValueError("It keeps a tensor that was made inside a loop or a conditional.")
            return tensor

        self.code.leftovers.replace(self.outputs, note)
        return found

    def bring_to_life(self, left: list[Nest]) -> None:
        """Put the real values in place of the tensors that the call left on objects."""
        real = dict(zip(self._left, left, strict=True))
        if real:
            self.code.leftovers.replace(self.outputs, lambda tensor: real.get(id(tensor), tensor))

    def first_uses(self) -> dict[Hashable, int]:
        """Return the position at which each variable, by its id, and each block is first used."""
        found: dict[Hashable, int] = {
            key: self.positions[tensor.op.name]
            for key, (_, tensor) in self.variables.inputs.items()
        }
        found.update(self.recorder.blocks.starts.items())
        return found

    def is_fixed(self, op: tf.Operation) -> bool:
        """Tell whether it was traced in a layer that was given the batch's real size."""
        span = self.op_spans[op.name]
        if self._fixed.everything or (span is None and type(None) in self._fixed.kinds):
            return True
        while span and type(span.layer) not in self._fixed.kinds:
            span = span.parent
        return span is not None

    def adopt(self, made: dict[str, range], replacements: dict[str, tf.Tensor]) -> None:
        """Take in the ops that were `made` for each op, and the tensors that replace others."""
        every, ordered = self.graph.get_operations(), []
        earlier = {name: replacements.get(t.name, t) for name, t in self.replacements.items()}
        self.replacements = earlier | replacements
        for op in self.operations:
            for new in (every[position] for position in made[op.name]):
                ordered.append(new)
                self.op_spans[new.name] = self.op_spans[op.name]
                self.positions[new.name] = self.positions[op.name]
                if op.name in self.roles:
                    self.roles[new.name] = self.roles[op.name]
            ordered.append(op)
        self.operations = ordered

    def drop(self, replaced: list[tf.Operation]) -> None:
        """Take out ops that others have replaced, so that no tensor has them as readers."""
        names, first_axes = {op.name for op in replaced}, self.recorder.first_axes
        self.operations = [op for op in self.operations if op.name not in names]
        for op in replaced:
            for i, tensor in enumerate(list(op.inputs)):
                tf_graphs.set_input(op, i, tf.compat.v1.placeholder(tensor.dtype, tensor.shape))
        for name, like in first_axes.items():
            if isinstance(like, tf.Tensor):
                first_axes[name] = self.replacements.get(like.name, like)

    def _own_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        is_plain = isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string
        return self.recorder.marked(tensor, Role.ON_SLICES) if is_plain else tensor

    def _claim_penalties(self, layers: list[keras.Layer]) -> None:
        losses = self.variables.losses
        self.penalties = [(keras_calls.claim_loss(layers, loss), loss) for loss in losses]

    def results(self, penalties: bool) -> list[tf.Tensor]:
        """Return the outputs, the variables' new values, any penalties, and the tensors left."""
        found = tensors_in(self.outputs) + [value for _, value in self.variables.updates.values()]
        found += [loss for _, loss in self.penalties] if penalties else []
        found += tensors_in(self.left)
        return [self.replacements.get(tensor.name, tensor) for tensor in found]


def _refuse_variable(create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
    raise ValueError(
        f"The variable '{options.get('name')}' is created in a call. Create it in `build`."
    )


def as_untraceable(error: Exception, layer: keras.Operation | None) -> Untraceable:
    """Wrap an error that the model's own code raised.

    A fault of this library's own is not the model's, and is raised as it is.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    # Keras hides its frames, so the errors of its own layers seem to come from the recorder.
    is_ours = module.startswith("replicate.") and module != SpanRecorder.__module__
    if is_ours and type(error) is not ValueError:
        raise error
    failure = Untraceable(summary_of(error), layer)
    failure.__cause__ = error
    return failure
