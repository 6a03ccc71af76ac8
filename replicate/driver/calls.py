"""Say what a step asks of its calls of the template, and describe each call as a value."""

import dataclasses
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_graphs, tf_graphs, tf_tapes
from replicate.driver.batch_run import StepRecord
from replicate.driver.planner import Planner
from replicate.driver.target import Retarget, Target, unchanged
from replicate.emit.slices import Count
from replicate.feeding.prefetch import SOURCE
from replicate.tracing.body import Body, Mode
from replicate.tracing.inputs import Inputs, Rows, shared_inputs
from replicate.tracing.tensors import tensors_in
from replicate.tracing.trace import Trace


class OtherDevices(BaseException):
    """The call that is being traced holds a parallel model, which has devices of its own."""


class MustRunAsWritten(Exception):
    """To trace the call might repeat a side effect of its Python code. None of that has run yet."""


class Writes(NamedTuple):
    """The variables that a step is likely to assign. The devices may cache the others.

    It only shapes the plan. The weight cache reads the answer from the finished graph.
    """

    trainable: bool = False
    others: frozenset[int] = frozenset()  # by their ids
    graph: tf.Graph | None = None  # the step's. A call in a loop or a branch of it caches nothing.

    def spare(self, variable: keras.Variable) -> bool:
        is_assigned = (self.trainable and variable.trainable) or id(variable) in self.others
        return not is_assigned and (self.graph is None or tf_graphs.is_tracing(self.graph))


@dataclasses.dataclass(frozen=True)
class CallSpec:
    """All that tells one call's program from another's, short of its trace. It is a cache's key."""

    model: int  # its id
    arguments: str  # their structure, types and shapes, less the rows
    rows: int | None
    mode: Mode
    scores: bool
    may_cache_weights: bool
    keras_arguments: str  # such as `training`, from the enclosing call
    autocast: str | None
    trainable: tuple[bool, ...]  # for each layer

    def at_any_size(self) -> "CallSpec":
        return dataclasses.replace(self, rows=None)


Captures = dict[tuple[CallSpec, Target], tuple[Planner, Trace]]


@dataclasses.dataclass(frozen=True)
class Request:
    """What a step asks of each call of the template that it makes."""

    mode: Mode = dataclasses.field(default_factory=Mode)
    retarget: Retarget = unchanged
    writes: Writes | None = None  # None if they are not known, as in a graph of the user's own
    # Keras's own steps change nothing between two traces, so they may keep what they captured.
    captures: Captures | None = None
    # If other processes' rows are blank, this has the batch's rows, and `Slices.own_rows`.
    local_rows: tuple[Count, dict[int, tf.Tensor]] | None = None
    most_rows: int | None = None  # of a batch whose size is left open
    usual_rows: int | None = None  # of a full batch
    one_each: frozenset[int] = frozenset()  # the ids of tensors that have the batch's rows
    is_in_own_code: bool = False  # The code around the call runs as it is written.
    may_add_effects: bool = True  # Code with side effects may run. Not so for a mere estimate.
    record: StepRecord = dataclasses.field(default_factory=StepRecord)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer, with its tensors. Whatever shapes its program belongs in its `spec`."""

    spec: CallSpec
    template: keras.Model
    body: Body
    inputs: Inputs
    total_rows: Count  # in all the processes
    request: Request

    @classmethod
    def of(cls, template: keras.Model, body: Body, request: Request, host: str) -> "Call":
        told = {**shared_inputs(body.model, body.arguments), **body.told}
        told |= dict.fromkeys(request.one_each, Rows.ONE_EACH)
        if request.mode.is_undivided:
            told |= dict.fromkeys(map(id, tensors_in(body.arguments)), Rows.NONE)
        # A GPU that is the host would fetch the whole batch, only to count its rows.
        with tf.device(SOURCE if request.record.prefetched else host):
            inputs = Inputs(body.arguments, told)
            total = inputs.checked(request.local_rows[0] if request.local_rows else inputs.rows)
        spec = CallSpec(
            model=id(body.model),
            arguments=inputs.key,
            rows=inputs.rows if isinstance(inputs.rows, int) else None,
            mode=request.mode,
            scores=body.scores,
            may_cache_weights=request.writes is not None,
            keras_arguments=repr(keras_calls.call_arguments()),
            autocast=keras_calls.autocast_dtype(),
            trainable=tuple(layer.trainable for layer in keras_graphs.layers_in(body.model)),
        )
        return cls(spec, template, body, inputs, total, request)

    @property
    def may_go_back(self) -> bool:
        is_watched = not tf.executing_eagerly() or tf_tapes.is_recording()
        return self.spec.mode.differentiated and is_watched
