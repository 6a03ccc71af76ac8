"""Plan one of the template's steps on paper, under any options. Nothing runs, and nothing moves."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, tf_graphs
from replicate.driver import calls
from replicate.driver.calls import Call, Captures, Request, Writes
from replicate.driver.engine import Engine, with_weights_placed
from replicate.driver.lower import lower
from replicate.driver.lowered import Lowered
from replicate.driver.target import DEFAULT_ROWS, Target
from replicate.estimates import layer_calls
from replicate.estimates.estimate import Estimate
from replicate.feeding.local_rows import LocalRows
from replicate.parameters import layer_traits
from replicate.tracing import scoring, trace, user_code
from replicate.tracing.body import Body, Mode
from replicate.tracing.tensors import Nest, placeholder_for, tensors_in
from replicate.update import apply
from replicate.util import limits
from replicate.util.notices import logger

_MOST_GUESSES = 4
_SPECS = tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec


class CannotEstimate(ValueError):
    """The step cannot be planned without running it."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """A kind of step, with a batch or its specs."""

    name: str
    data: Nest
    jit_compile: bool | str = False
    captures: Captures = dataclasses.field(default_factory=dict)

    def with_rows(self, rows: int) -> "Workload":
        before = self.rows

        def resized(spec: Nest) -> Nest:
            if not isinstance(spec, tf.TensorSpec) or spec.shape[:1].as_list() != [before]:
                return spec
            return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype)

        return dataclasses.replace(self, data=tf.nest.map_structure(resized, specs_of(self.data)))

    @property
    def _shapes(self) -> list[tf.TensorShape]:
        specs = tf.nest.flatten(specs_of(self.data))
        return [spec.shape for spec in specs if isinstance(spec, _SPECS) and spec.shape.rank]

    @property
    def rows(self) -> int | None:
        return next((shape[0] for shape in self._shapes), None)

    @property
    def has_open_length(self) -> bool:
        return any(None in shape[1:] for shape in self._shapes)


def specs_of(data: Nest) -> Nest:
    """Return the specs of a batch. Keras passes an input that is absent as an empty Optional."""
    if isinstance(data, tuple) and data and isinstance(data[0], LocalRows):
        data = data[0].specs(), *data[1:]

    def spec(leaf: Nest) -> Nest:
        if isinstance(leaf, np.ndarray):
            dtype = keras.config.floatx() if leaf.dtype == float else leaf.dtype
            return tf.TensorSpec(leaf.shape, dtype)
        own = tf.type_spec_from_value(leaf) if tf.is_tensor(leaf) else leaf
        return None if isinstance(own, tf.TypeSpec) and not isinstance(own, _SPECS) else own

    return tf.nest.map_structure(spec, data)


def declared(engine: Engine, jit_compile: bool | str = False) -> Workload | None:
    """Return a training step on the inputs that the template declares, if it declares any."""
    graph = keras_graphs.functional_of(engine.template)
    if graph is None or any(t.sparse or t.ragged for t in graph.inputs):
        return None
    x = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), graph.input)
    return Workload("train_step", (x,), jit_compile)


def estimate(
    engine: Engine, work: Workload, target: Target | None = None, may_add_effects: bool = False
) -> Estimate:
    """Plan the step. With no targets, the sum of the outputs takes the place of the loss.

    Python code that has side effects is traced for it only with `may_add_effects`.
    """
    template, trains = engine.template, work.name == "train_step"
    paper = dataclasses.replace(engine.with_places_kept(target or engine.target), on_paper=True)
    paper = with_weights_placed(template, paper)
    trained = template.trainable_weights if trains else []
    request = Request(
        Mode(work.jit_compile, differentiated=trains),
        retarget=lambda _: paper,
        writes=Writes(others=frozenset(map(id, trained))),
        captures=work.captures,
        may_add_effects=may_add_effects,
    )
    try:
        with tf_graphs.new_graph("paper").as_default(), tf.device(paper.layout.host):
            lowered = _lowered(engine, work, request)
            if not isinstance(lowered.slices.rows, int):
                raise trace.Untraceable("the size of its batch is not known", None)
            compiles = apply.is_worth_compiling(work.jit_compile, trained)
            return Estimate(template, lowered, trained, compiles)
    except calls.MustRunAsWritten as reason:
        raise CannotEstimate(
            f"A step of '{template.name}' cannot be planned without running it: its Python code "
            f"{reason or 'has side effects'}."
        ) from reason
    except (trace.Untraceable, trace.Unspreadable, calls.OtherDevices, LookupError) as error:
        # A `LookupError` tells of an op that has no gradient.
        raise CannotEstimate(
            f"A step of '{template.name}' cannot be planned without running it: "
            f"{error or 'it holds a parallel model that has other devices'}"
        ) from error


def estimate_if_possible(
    engine: Engine,
    work: Workload | None,
    target: Target | None = None,
    may_add_effects: bool = False,
) -> Estimate | None:
    try:
        return estimate(engine, work, target, may_add_effects) if work else None
    except CannotEstimate:
        logger.info("There is no estimate for '%s'.", engine.template.name, exc_info=True)
        return None


def largest_batch(engine: Engine, work: Workload, found: Estimate) -> int:
    """Return the most rows that fit under the estimate's settings, which may be none.

    Each guess takes memory to grow in step with the rows, and is checked, as it may grow faster.
    """
    target, traced = found.target, found.program.trace
    known = found.slices.rows if found.fits else 0
    for _ in range(_MOST_GUESSES):
        rows = _with_slices_of(target, int(max(found.slices.sizes) * found.growth()))
        if rows <= known:
            break
        # Code that reads the batch's size is not to be run at a size that it never sees.
        is_open = not traced.recorder.needs_these_rows and not traced.rnn_states
        other = estimate_if_possible(engine, work.with_rows(rows), target) if is_open else None
        if other is None or other.fits:
            return rows
        found = other
    return known


def _with_slices_of(target: Target, rows: int) -> int:
    """Return the size of the batch whose largest slice has so many rows."""
    shares = target.shares or [1.0] * sum(target.replica_counts)
    total = int(rows * target.layout.micro_batches * sum(shares) / max(shares))
    return min(total, limits.MOST["batch_size"])


def _lower(engine: Engine, request: Request, body: Body) -> Lowered:
    engine.finish_building(body, request)
    target = with_weights_placed(engine.template, request.retarget(engine.target))
    return lower(Call.of(engine.template, body, request, target.layout.host), target, engine.memo)


def _lowered(engine: Engine, work: Workload, request: Request) -> Lowered:
    template, rows = engine.template, engine.target.batch_size or DEFAULT_ROWS
    data = tf.nest.map_structure(lambda spec: _placeholder(spec, rows), specs_of(work.data))
    x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
    if not layer_traits.has_call(template):
        return _of_layers(engine, work.name, data, request)
    is_own = getattr(type(template), work.name) is not getattr(keras.Model, work.name)
    if template.compiled and y is not None and work.name != "predict_step":
        body = scoring.of_batch(template, data, request.mode.differentiated)
        try:
            return _lower(engine, request, _held_together(body) if is_own else body)
        except (trace.Untraceable, trace.Unspreadable):
            logger.info("The loss of '%s' is left out.", template.name, exc_info=True)

    def outputs(x: Nest) -> Nest:
        return keras_calls.call_as_keras_does(template, x, request.mode.differentiated)

    try:
        if work.name == "predict_step":  # Its outputs are needed whole.
            alone = dataclasses.replace(request, mode=request.mode._replace(outputs_only=True))
            return _lower(
                engine, dataclasses.replace(alone, captures={}), Body(template, outputs, (x,))
            )
        return _of_sum(engine, outputs, x, request)
    except trace.Untraceable:  # Its own step may call it on something other than the batch.
        if not is_own:
            raise
        logger.info("The call of '%s' cannot take the batch.", template.name, exc_info=True)
        return _of_layers(engine, work.name, data, request)


def _held_together(body: Body) -> Body:
    """Have the slope wait for all the slices, as it does under the tape of a model's own step."""
    return dataclasses.replace(body, function=lambda *given: tf.square(body.function(*given)))


def _of_sum(engine: Engine, outputs: Callable[[Nest], Nest], x: Nest, request: Request) -> Lowered:
    def total(x: Nest) -> tf.Tensor:
        terms = tf.nest.flatten(outputs(x)) + engine.template.losses
        floats = (t for t in terms if isinstance(t, tf.Tensor) and t.dtype.is_floating)
        return sum((tf.reduce_sum(tf.cast(t, tf.float32)) for t in floats), tf.zeros(()))

    # The real step has another loss, so it must not take this trace for its own.
    request = dataclasses.replace(request, captures={})
    return _lower(engine, request, Body(engine.template, total, (x,), scores=True))


def _of_layers(engine: Engine, step: str, data: Nest, request: Request) -> Lowered:
    """Lower the calls of layers that the model's own step makes, as if they were one call."""
    template = engine.template
    if (effect := user_code.of_training(template).effect) and not request.may_add_effects:
        raise calls.MustRunAsWritten(effect)
    data = data[0] if isinstance(data, tuple) and len(data) == 1 else data
    made = layer_calls.made_by(template, step, data, engine.host)
    if not made:
        raise trace.Untraceable(f"its `{step}` calls none of its layers", None)
    rows = tensors_in(data)[0].shape[0]
    given = [[_placeholder(spec, rows) for spec in call.specs] for call in made]

    def outputs(given: list[list[tf.Tensor]]) -> Nest:
        return [call.again(own) for call, own in zip(made, given, strict=True)]

    return _of_sum(engine, outputs, given, request)


def _placeholder(spec: Nest, rows: int) -> Nest:
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
        lengths = [spec.shape[0] or rows, *(n or DEFAULT_ROWS for n in spec.shape[1:])]
        spec = tf.TensorSpec(lengths, spec.dtype)
    return placeholder_for(spec) if isinstance(spec, _SPECS) else spec
