"""Make a random draw give the numbers that plain Keras would get, whether or not XLA runs it.

XLA and TensorFlow's own kernels draw the same bits from a seed, and make other floats of them.
Keras uses one or the other for its whole step, while we choose for each subgraph.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from replicate.parameters import xla_support

UNIFORM, BITS = "StatelessRandomUniformV2", "StatelessRandomUniformFullIntV2"
INTEGERS, CATEGORICAL = "StatelessRandomUniformIntV2", "StatelessMultinomial"
NORMAL, TRUNCATED = "StatelessRandomNormalV2", "StatelessTruncatedNormalV2"
ALIKE_ON_ANY_DEVICE = frozenset({UNIFORM, BITS, INTEGERS, NORMAL, TRUNCATED})
_ALIKE_UNDER_XLA = frozenset({BITS, INTEGERS})
_OTHER_UNDER_XLA = frozenset({UNIFORM, NORMAL, TRUNCATED, CATEGORICAL})  # It has no further draw.

_PHILOX = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
_MANTISSA_BITS = {tf.bfloat16: 7, tf.float16: 10, tf.float32: 23}


class Numbers(enum.Enum):
    """Whose numbers plain Keras would draw."""

    PLAIN = enum.auto()  # TensorFlow's, and we compile nothing either
    PLAIN_UNDER_XLA = enum.auto()  # TensorFlow's, though we may compile some subgraphs
    XLA = enum.auto()

    @classmethod
    def of(cls, model: keras.Model, jit_compile: bool | str) -> "Numbers":
        if xla_support.keras_would_compile(model, jit_compile):
            return cls.XLA
        return cls.PLAIN_UNDER_XLA if jit_compile else cls.PLAIN

    def allows_xla(self, op_type: str) -> bool:
        """Tell whether XLA may compile a draw of that type, as `Draw.made` leaves it."""
        return op_type in _ALIKE_UNDER_XLA or (self is Numbers.XLA and op_type in _OTHER_UNDER_XLA)


class Draw(NamedTuple):
    """A draw is a stateless random op that is yet to be made, with its arguments by name."""

    kind: str
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, op: tf.Operation, inputs: list[tf.Tensor]) -> "Draw":
        names = inspect.signature(getattr(tf.raw_ops, op.type)).parameters
        attributes = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
        return cls(op.type, dict(zip(names, inputs, strict=False)) | attributes)

    def but(self, **arguments: Any) -> "Draw":
        return Draw(self.kind, {**self.arguments, **arguments})

    @property
    def uses_philox(self) -> bool:
        return "alg" in self.arguments and tf.get_static_value(self.arguments["alg"]) in _PHILOX

    def made(self, numbers: Numbers = Numbers.PLAIN) -> tf.Tensor:
        """Make the draw in the graph at hand."""
        is_uniform = self.kind == UNIFORM and self.arguments["dtype"] in _MANTISSA_BITS
        if is_uniform and self.uses_philox and numbers is not Numbers.PLAIN:
            bits = Draw(BITS, self.arguments).but(dtype=tf.uint32).made()
            return _uniform(bits, self.arguments["dtype"], numbers)
        if self.kind not in _OTHER_UNDER_XLA or numbers is not Numbers.XLA:
            return getattr(tf.raw_ops, self.kind)(**self.arguments)
        tensors = {name: value for name, value in self.arguments.items() if tf.is_tensor(value)}
        result = _compiled(self.kind)(**self.arguments)
        if self.kind == CATEGORICAL:
            return tf.reshape(result, [tf.shape(tensors["logits"])[0], tensors["num_samples"]])
        return tf.reshape(result, tensors["shape"])  # A call's result has no known shape.


def _uniform(bits: tf.Tensor, dtype: tf.DType, numbers: Numbers) -> tf.Tensor:
    """Turn bits into floats in [0, 1). To draw them under XLA would compile for each shape."""
    if numbers is Numbers.PLAIN_UNDER_XLA or dtype == tf.float16:
        steps = 2 ** _MANTISSA_BITS[dtype]
        return tf.cast(_as_fraction(tf.bitwise.bitwise_and(bits, steps - 1), steps), dtype)
    kept = _MANTISSA_BITS[tf.float32]
    floats = _as_fraction(tf.bitwise.right_shift(bits, 32 - kept), 2**kept)
    if dtype == tf.bfloat16:  # XLA cuts the lower half off, where a cast would round.
        upper = tf.bitwise.bitwise_and(tf.bitcast(floats, tf.uint32), 0xFFFF0000)
        return tf.cast(tf.bitcast(upper, tf.float32), dtype)
    return floats


def _as_fraction(counts: tf.Tensor, steps: int) -> tf.Tensor:
    return tf.cast(counts, tf.float32) * (1 / steps)


@functools.cache
def _compiled(kind: str) -> Callable[..., tf.Tensor]:
    def compiled_draw(**arguments: Any) -> tf.Tensor:
        return getattr(tf.raw_ops, kind)(**arguments)

    return tf.function(compiled_draw, jit_compile=True, autograph=False)
