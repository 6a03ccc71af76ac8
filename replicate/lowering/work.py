"""Estimate the bytes and the arithmetic of traced ops, from their shapes."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import tensorflow as tf

from replicate.ir import symbolic
from replicate.ir.symbolic import Shape
from replicate.tracing import ops

UNKNOWN_LENGTH = 32  # This stands for an axis of any length.


@dataclasses.dataclass
class Work:
    """These estimates are for a slice that has `own` of the batch's `rows`."""

    shapes: Mapping[str, Shape | None]
    rows: int
    own: int
    length: int = UNKNOWN_LENGTH

    def bytes(self, tensor: tf.Tensor) -> int:
        return self.elements(tensor) * tensor.dtype.size

    def elements(self, tensor: tf.Tensor) -> int:
        shape = self.shapes.get(tensor.name) or tuple(tensor.shape if tensor.shape.rank else ())
        total = symbolic.product([symbolic.named("any") if n is None else n for n in shape])
        if isinstance(total, int):
            return total
        powers = collections.Counter(name == symbolic.BATCH for name in total.names)
        count = total.factor * self.length ** powers[False] * self.rows ** powers[True]
        return math.ceil(count * (self.own / self.rows if powers[True] else 1))

    def multiply_adds(self, op: tf.Operation) -> int:
        if not ops.is_heavy(op):
            return 0
        if op.type in ops.CONTAINERS or op.type.startswith("CudnnRNN"):
            weights = sum(t.shape.num_elements() or 0 for t in op.inputs)
            return weights * self.own * UNKNOWN_LENGTH
        counts = list(map(self.elements, op.inputs))
        if "Conv" in op.type:  # each result, or each input of a transposed one, meets a filter
            seen = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
            channels = op.inputs[1].shape[-1] if op.type.startswith("Conv") else seen.shape[-1]
            return self.elements(seen) * counts[1] // (channels or 1)
        # Of (b, m, k) and (b, k, n), the three sizes multiply to b³ (m k n)².
        product = math.prod(counts[:2]) * self.elements(op.outputs[0])
        return round(math.sqrt(product / self._shared(op)))

    def _shared(self, op: tf.Operation) -> int:
        """Return the size of the axes that both operands and the result have."""
        output = op.outputs[0]
        if not output.shape.rank or not all(t.shape.rank and None in t.shape for t in op.inputs):
            return 1
        alone = [True, True]
        if op.type == "Einsum":
            *operands, labels = op.get_attr("equation").decode().replace("->", ",").split(",")
            alone = [not all(x in each for each in operands) for x in labels.replace(".", "")]
        pairs = zip(reversed(output.shape), reversed(alone), strict=False)
        apart = math.prod(length or UNKNOWN_LENGTH for length, is_alone in pairs if is_alone)
        return max(self.elements(output) // apart, 1)
