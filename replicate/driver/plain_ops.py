"""Run part of a program as ordinary ops, for TensorFlow to transform.

`pfor` makes a new op for each op of a backward pass, and keeps no gradient that was attached to
the old one. So there the forward pass is repeated too, in ops whose gradients TensorFlow knows.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs, tf_tapes
from replicate.emit.emitter import Computation, Executable, Values
from replicate.emit.slices import Slices
from replicate.ir.actions import names_in
from replicate.ir.graph import Subgraph, Update
from replicate.ir.layout import Layout, Policy
from replicate.lowering.autodiff import Backward
from replicate.lowering.program import Program
from replicate.plan.scheduler import schedule
from replicate.tracing import custom_gradients, ops
from replicate.tracing.tensors import Gradient, filled, tensors_in, tensors_named

WAY_OUT = "pass `experimental_use_pfor=False` to `jacobian` or `batch_jacobian`"


def obstacle(program: Program, slices: Slices) -> str | None:
    """Say why a second forward pass might not give what the first gave, if it might not."""
    for op in ops.within(program.trace.operations):
        if op.type in ops.PYTHON or ops.assigns(op):
            return f"its {op.type} op"
    if program.chunk_loops:
        return "a sequence that is taken in chunks"
    if custom_gradients.lost_under_pfor(program.trace.operations):
        return "a custom gradient after a loop or a stateful op"
    if differs_by_slice(program) and program.has_users_gradients and not slices.all_real:
        return "a custom gradient, when there may be fewer rows than slices"
    return None


def differs_by_slice(program: Program) -> bool:
    """Tell whether its result depends on how the batch is divided, as batch norm by slice does."""
    return bool(program.trace.recorder.normalized)


def executable(
    program: Program, layout: Layout, results_on: str, wanted: Sequence[tf.Tensor], given: Values
) -> Executable:
    steps = program.steps(wanted, names_in(given))
    subgraphs = [step for step in steps if isinstance(step, Subgraph)]
    values = list(map(program.value, wanted))
    plan = schedule(steps, layout, given, values, Policy(), results_on)
    kernels: dict[Subgraph | Update, Computation] = {p: _Copier(program, p) for p in subgraphs}
    return Executable(plan, kernels, recompute=False, recorded=True)


class _Copier:
    """This copies a subgraph's ops one by one, in place of calling its function."""

    compiled = inlined = False

    def __init__(self, program: Program, subgraph: Subgraph) -> None:
        self._program, self._subgraph = program, subgraph

    def __call__(self, inputs: Sequence[tf.Tensor | None], label: str) -> list[tf.Tensor | None]:
        copies = dict(zip((value.name for value in self._subgraph.inputs), inputs, strict=True))
        for op in self._program.operations(self._subgraph):
            self._copy(op, copies)
        outputs = tensors_named(self._program.trace.graph, self._subgraph.outputs)
        return [copies[tensor.name] for tensor in outputs]

    def _copy(self, op: tf.Operation, copies: dict[str, tf.Tensor]) -> None:
        if op.type == "Placeholder":
            raise ValueError(
                "A custom gradient under `pfor` reads a tensor that its function was not given. "
                f"Pass it as an argument, or {WAY_OUT}."
            )
        made = tf_graphs.copy_of(op, [self._copied(tensor, copies) for tensor in op.inputs])
        copies.update(zip((tensor.name for tensor in op.outputs), made.outputs, strict=True))
        if tf_gradients.has_users_gradient(op):
            tf_gradients.set_gradient(made, functools.partial(self._custom_gradient, op, copies))
        if any(map(ops.is_differentiable, made.outputs)) and made.inputs:
            backward = functools.partial(_gradient, made)
            tf_tapes.record_for_tapes(list(made.outputs), list(made.inputs), backward)
            tf_tapes.record_for_accumulators(list(made.outputs), list(made.inputs), backward)

    def _copied(self, tensor: tf.Tensor, copies: dict[str, tf.Tensor]) -> tf.Tensor:
        if tensor.name not in copies:
            self._copy(tensor.op, copies)
        return copies[tensor.name]

    def _custom_gradient(
        self, op: tf.Operation, copies: dict[str, tf.Tensor], _: tf.Operation, *seeds: tf.Tensor
    ) -> list[Gradient | None]:
        """Apply a custom gradient.

        Its code reads the program's tensors, so it is traced there and then copied.
        """
        with op.graph.as_default(), tf.device(None), tf_tapes.stop_recording():
            given = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in op.outputs]
            found = Backward(self._program, [], []).of_op(op, list(given), self._subgraph.group)
        copies = copies | dict(zip((tensor.name for tensor in given), seeds, strict=True))
        return filled(found, [self._copied(tensor, copies) for tensor in tensors_in(found)])


def _gradient(op: tf.Operation, *seeds: Gradient | None) -> list[Gradient | None]:
    found = tf_gradients.gradient_of(op, seeds)
    return found + [None] * (len(op.inputs) - len(found))
