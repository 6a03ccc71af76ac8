"""The result of lowering a call."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from replicate.driver.planner import Planner
from replicate.driver.target import Target
from replicate.emit.slices import Slices
from replicate.ir.graph import Step
from replicate.lowering.concrete_shapes import ConcreteShapes
from replicate.tracing.inputs import Inputs
from replicate.tracing.trace import Trace


class Lowered(NamedTuple):
    """A call that is ready to be planned, with the batch that it was made on."""

    planner: Planner
    trace: Trace  # It is the program's own, or a later one that computes the same.
    inputs: Inputs
    slices: Slices
    target: Target
    why_recompute: str  # if lowering has turned that on
    is_new: bool = False  # Its program was made for this call.

    def shapes(self, steps: Sequence[Step], own: int) -> ConcreteShapes:
        """Return the shapes in those steps, for a slice with so many rows."""
        program = self.planner.program
        pairs = zip(program.trace.stand_ins.placeholders, self.inputs.tensors, strict=True)
        arguments = {placeholder.name: given.shape for placeholder, given in pairs}
        for name, split in program.split_arguments.items():  # If it is sent ahead, no step cuts it.
            arguments[split] = tf.TensorShape([own]).concatenate(arguments[name][1:])
        return ConcreteShapes(program, steps, arguments, self.slices.rows, own)
