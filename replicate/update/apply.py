"""Update each weight on its owner, as soon as its own gradient has come."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from replicate._compat import call_stack, keras_training, keras_variables, tf_graphs
from replicate.ir.layout import Policy, is_gpu
from replicate.lowering.autodiff import add_up
from replicate.lowering.kernels import FunctionCache
from replicate.parameters import optimizer_state, owners
from replicate.tracing.tensors import Gradient
from replicate.update import loss_scaling, table_update, update_buckets
from replicate.update.device_functions import BesideInputs
from replicate.update.traced_update import TracedUpdate
from replicate.update.update_buckets import Bucket, BucketKind
from replicate.util import changes
from replicate.util.changes import overridden
from replicate.util.shortcuts import Shortcut

T = TypeVar("T")
_Spec = tuple[tf.TensorSpec, ...]  # of a gradient's term, or of a sparse one's values and indices

# A smaller model's update takes less time than a call of compiled code can save.
_MIN_WEIGHTS = 1_000_000
_ALONE = Policy()


class OptimizerApply:
    """It stands in for `optimizer.apply`. XLA makes a section's update one pass over memory."""

    def __init__(
        self,
        optimizer: keras.Optimizer,
        host: str,
        jit_compile: bool | str = False,
        sections: Mapping[int, int] | None = None,
        cache: FunctionCache | None = None,
        policy: Policy = _ALONE,
    ) -> None:
        """`sections` tells, by the weights' ids, which gradients come together."""
        self._policy = policy
        self._optimizer, self._host, self._jit_compile = optimizer, host, jit_compile
        self._cache = cache or FunctionCache()
        self._sections = {} if sections is None else sections
        self._traced: dict[Hashable, TracedUpdate] = {}
        self._set_aside: list[table_update.TwoPartUpdate] = []  # A trace holds variables weakly.
        self.latest: TracedUpdate | None = None

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self,
        grads: Sequence[Gradient | None],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        optimizer, grads, variables = self._optimizer, list(grads), list(trainable_variables or [])
        if variables and not optimizer.built:
            self.build(variables)
        if not self.worth_compiling(variables):
            return self._apply(grads, trainable_variables and variables)
        terms = list(map(_summands, grads))
        self.traced(terms, variables)(tensors_of(terms))

    def traced(self, terms: list[list[Gradient]], variables: list[keras.Variable]) -> TracedUpdate:
        """Trace the update from such terms of each variable's gradient."""
        if not self._optimizer.built:
            self.build(variables)
        specs = [[_spec(t, v) for t in own] for own, v in zip(terms, variables, strict=True)]
        where = tuple((id(variable), self._bucket(variable)) for variable in variables)
        key = where, tuple(map(tuple, specs))
        if key not in self._traced:
            self._traced[key] = self._trace(specs, variables)
        self.latest = self._traced[key]
        return self.latest

    def build(self, variables: list[keras.Variable]) -> None:
        """Build the optimizer, with each slot beside its weight from the start."""

        def on_owner(_: object, add: Callable[..., T], /, *args: object, **kwargs: object) -> T:
            with tf.init_scope():  # there Keras takes the weight's device
                return add(*args, **kwargs)

        optimizer = self._optimizer
        with contextlib.ExitStack() as stack:
            if not tf.executing_eagerly():
                # Keras's step is traced again once it has made variables, so ops that `build`
                # traces never run. Ours may be traced once, and must not run them at each step.
                stack.enter_context(tf_graphs.new_graph("build").as_default())
            nested = list(optimizer_state.optimizers_in(optimizer))
            stack.enter_context(changes.around("add_variable_from_reference", nested, on_owner))
            with tf.device(self._host), keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
        optimizer.built = True
        optimizer_state.place_optimizers(self._host, [optimizer])

    def _apply(
        self, grads: list[Gradient | None], variables: Sequence[keras.Variable] | None
    ) -> None:
        optimizer = self._optimizer
        trained = variables or keras_training.variables_trained_by(optimizer)
        with contextlib.ExitStack() as stack:
            if self._policy.uses(Shortcut.EARLY_UPDATE):
                for own in optimizer_state.optimizers_in(optimizer):
                    stack.enter_context(keras_training.without_all_reduce(own))
            if all(owners.of(variable) == self._host for variable in trained):
                stack.enter_context(tf.device(self._host))
            elif tf.executing_eagerly():
                stack.enter_context(tf.device(self._host))
                stack.enter_context(overridden(optimizer, update_step=self._step_on_owner))
            else:
                stack.enter_context(tf.device(None))
                graph = tf.compat.v1.get_default_graph()
                stack.enter_context(graph.device(BesideInputs(self._host)))
            type(optimizer).apply(optimizer, grads, variables)

    def _apply_with_loss_scaling(
        self, grads: list[Gradient | None], variables: list[keras.Variable]
    ) -> tf.Tensor:
        """Trace the update, and return the tensor that tells whether the gradients are finite."""
        optimizer, apply = self._optimizer, functools.partial(self._apply, grads, variables)
        buckets = list(map(self._bucket, variables))
        finite = loss_scaling.all_finite(grads, buckets, self._host)
        with overridden(optimizer, check_finite=lambda _: finite):
            # TensorFlow's own kernels for a CPU are quicker with the conditional.
            if self.worth_compiling(variables) or any(is_gpu(own.owner) for own in buckets):
                loss_scaling.without_conditionals(apply)
            else:
                apply()
        return finite

    def _step_on_owner(self, gradient: Gradient, variable: tf.Variable, rate: tf.Tensor) -> None:
        with tf.device(owners.of(variable)):
            type(self._optimizer).update_step(self._optimizer, gradient, variable, rate)

    def _bucket(self, variable: keras.Variable) -> Bucket:
        return Bucket(owners.of(variable), self._sections.get(id(variable)))

    def _in_two_parts(self, variable: keras.Variable, specs: list[_Spec]) -> bool:
        """Tell whether it is a table on the CPU, whose update can go on while the GPUs work."""
        is_sparse = bool(specs) and all(len(spec) == 2 for spec in specs)
        overlaps = self._policy.packs and self._policy.uses(Shortcut.TABLE_UPDATE)
        on_cpu = overlaps and not is_gpu(owners.of(variable))
        return is_sparse and on_cpu and table_update.suits(self._optimizer, variable)

    def _trace(self, specs: list[list[_Spec]], variables: list[keras.Variable]) -> TracedUpdate:
        given: dict[str, Bucket] = {}
        tables = [v for v, own in zip(variables, specs, strict=True) if self._in_two_parts(v, own)]
        in_two_parts = table_update.TwoPartUpdate(self._optimizer, tables)
        late: set[str] = set()  # These are the gradients' values, and not their indices.

        def bucket_of(variable: keras.Variable) -> Bucket:
            if any(variable is table for table in tables):
                return Bucket(owners.of(variable), kind=BucketKind.TOUCHED_ROWS)
            return self._bucket(variable)

        def update(*tensors: tf.Tensor) -> None:
            grads, nested = [], tf.nest.pack_sequence_as(specs, tensors)
            for parts, variable in zip(nested, variables, strict=True):
                for tensor in tf.nest.flatten(parts):
                    given[tensor.name] = bucket_of(variable)
                    tf_graphs.set_device(tensor.op, owners.of(variable))
                late.update(part[0].name for part in parts)
                with tf.device(owners.of(variable)):
                    grads.append(add_up([_term(part, variable) for part in parts]))
            if loss_scaling.is_stock(self._optimizer):
                finite = self._apply_with_loss_scaling(grads, variables)
                given[finite.op.inputs[0].name] = update_buckets.SHARED
                return
            with overridden(self._optimizer, **({"update_step": in_two_parts} if tables else {})):
                self._apply(grads, variables)

        trace = tf.function(update, autograph=False).get_concrete_function(*tf.nest.flatten(specs))
        pairs = [*((own, own) for own in variables), *optimizer_state.slots_of(self._optimizer)]
        by_handle = {
            id(keras_variables.storage(own).handle): bucket_of(of)
            for own, of in pairs
            if owners.of(own) == owners.of(of)
        }
        for state in in_two_parts.states.values():
            by_handle |= {id(few.handle): bucket_of(state[0][0]) for _, few in state}
        self._set_aside.append(in_two_parts)
        captures = trace.graph.captures
        given |= {t.name: by_handle[id(outer)] for outer, t in captures if id(outer) in by_handle}
        sizes = {id(keras_variables.storage(own).handle): owners.bytes_of(own) for own, _ in pairs}
        held = {t.name: sizes[id(outer)] for outer, t in captures if id(outer) in sizes}
        jit_compile = self.worth_compiling(variables) and self._jit_compile
        parts = update_buckets.cut(trace.graph, given, late)
        return TracedUpdate(trace, parts, held, self._host, jit_compile, self._cache)

    def worth_compiling(self, variables: list[keras.Variable]) -> bool:
        is_traced = not tf.executing_eagerly() and self._policy.uses(Shortcut.EARLY_UPDATE)
        return is_traced and is_worth_compiling(self._jit_compile, variables)


def is_worth_compiling(jit_compile: bool | str, variables: Sequence[keras.Variable]) -> bool:
    if not jit_compile or not variables:
        return False
    weights = sum(math.prod(variable.shape) for variable in variables)
    is_large = jit_compile is True or weights >= _MIN_WEIGHTS
    return is_large and all(isinstance(variable, keras.Variable) for variable in variables)


def take_over_optimizers(weights: Sequence[keras.Variable], host: str) -> None:
    """Have the callers' optimizers of these weights work on the owners, and not on GPU:0."""
    ours = set(map(id, weights))
    for optimizer in call_stack.held_by_callers(keras.Optimizer):
        trained = set(map(id, keras_training.variables_trained_by(optimizer)))
        if trained and trained <= ours and "apply" not in vars(optimizer):
            optimizer_state.place_optimizers(host, [optimizer])
            own = OptimizerApply(optimizer, host)
            changes.keep(optimizer, "apply", changes.setting("apply", own))


def tensors_of(terms: list[list[Gradient]]) -> list[tf.Tensor]:
    """Return the tensors that a traced update takes."""
    return [tensor for own in terms for term in own for tensor in _tensors(term)]


def _summands(gradient: Gradient | None) -> list[Gradient]:
    """Undo the gradient's last sum, so that it can be made again inside the compiled update."""
    if gradient is None:
        return []
    is_sum = tf.is_symbolic_tensor(gradient) and gradient.op.type == "AddN"
    return list(gradient.op.inputs) if is_sum else [gradient]


def _tensors(term: Gradient) -> tuple[tf.Tensor, ...]:
    return (term.values, term.indices) if isinstance(term, tf.IndexedSlices) else (term,)


def _spec(term: Gradient, variable: keras.Variable) -> _Spec:
    if isinstance(term, tf.IndexedSlices):
        return tuple(tf.TensorSpec([None, *t.shape[1:]], t.dtype) for t in _tensors(term))
    shape = term.shape if term.shape.is_fully_defined() else tuple(variable.shape)
    return (tf.TensorSpec(shape, term.dtype),)


def _term(tensors: tuple[tf.Tensor, ...], variable: keras.Variable) -> Gradient:
    if len(tensors) == 1:
        return tensors[0]
    return tf.IndexedSlices(*tensors, tf.constant(tuple(variable.shape)))
