"""Sort ops into families, by what they do besides computing."""

import re
from collections.abc import Iterable, Iterator

import tensorflow as tf

from replicate._compat import tf_gradients, tf_graphs

LOOPS = frozenset({"StatelessWhile", "While"})
BRANCHES = frozenset({"Case", "If", "StatelessCase", "StatelessIf"})
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
CONTAINERS = LOOPS | BRANCHES | CALLS
PYTHON = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_READS = frozenset(
    "LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather ResourceGatherNd "
    "VarIsInitializedOp VariableShape".split()
)
# Each element of the result comes from a few elements of the inputs.
ELEMENTWISE = frozenset(
    """
    Abs Add AddV2 BiasAdd BroadcastTo Cast ClipByValue ConcatV2 DivNoNan Elu Equal Erf Erfc Exp
    ExpandDims Greater GreaterEqual Identity LeakyRelu Less LessEqual LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mul Neg NotEqual Pad Pow RealDiv Reciprocal Relu Relu6 Reshape Rsqrt
    Select SelectV2 Selu Sigmoid Softplus Sqrt Square SquaredDifference Squeeze StopGradient
    StridedSlice Sub Tanh Transpose
    """.split()
)
PRODUCTS = ("BatchMatMul", "Conv", "CudnnRNN", "DepthwiseConv", "Einsum", "MatMul")
# What these do cannot be undone.
LASTING = PYTHON | frozenset(
    """
    IteratorGetNext IteratorGetNextSync PrintV2 WriteFile WriteHistogramSummary WriteScalarSummary
    WriteSummary
    """.split()
)
# These fail on some values, such as a label that is out of range, or a singular matrix.
_VALIDATING = (
    *("Bincount", "CTC", "Cholesky", "Decode", "DenseBincount", "Gather", "LookupTable"),
    *("MatrixInverse", "MatrixSolve", "Parse", "Ragged", "ResourceGather", "ScatterNd", "Segment"),
    *("Sparse", "StringToNumber", "TensorScatter", "TopK", "UnsortedSegment"),
)
_DRAW_WORDS = ("Multinomial", "Random", "TruncatedNormal")
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")


def within(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """Yield the ops, with each loop, conditional and function call replaced by what it holds."""
    for op in ops:
        if op.type in CONTAINERS:
            for graph in tf_graphs.called_graphs(op):
                yield from within(graph.get_operations())
        else:
            yield op


def bodies(op: tf.Operation) -> list[tf.Graph]:
    """Return the graphs of a loop, a conditional or a function call. Other ops have none."""
    return tf_graphs.called_graphs(op) if op.type in CONTAINERS else []


def is_heavy(op: tf.Operation) -> bool:
    return any(inner.type.startswith(PRODUCTS) for inner in within([op]))


def is_draw(op: tf.Operation) -> bool:
    return any(word in op.type for word in _DRAW_WORDS) and "Get" not in op.type


def has_draws(ops: Iterable[tf.Operation]) -> bool:
    return any(map(is_draw, within(ops)))


def advances_a_stream(op_type: str) -> bool:
    """Tell whether ops of this type draw from a stream that their own kernel keeps."""
    return any(word in op_type for word in _DRAW_WORDS) and not op_type.startswith("Stateless")


def has_effect(op: tf.Operation) -> bool:
    """Tell whether it must run even if nothing reads its result."""
    return tf_graphs.is_stateful(op) and any(map(_has_own_effect, within([op])))


def writes(op: tf.Operation) -> bool:
    """Tell whether the op changes something, which it would do again on each slice."""
    return tf_graphs.is_stateful(op) and any(
        _has_own_effect(inner) and inner.type not in _CHECKS | PYTHON for inner in within([op])
    )


def assigns(op: tf.Operation) -> bool:
    """Tell whether it writes to a variable in place."""
    return op.type.startswith(("Assign", "ResourceScatter", "ResourceStridedSliceAssign"))


def reads_in_place(op: tf.Operation) -> bool:
    return tf_graphs.is_stateful(op) and any(tensor.dtype == tf.resource for tensor in op.inputs)


def is_repeatable(op: tf.Operation) -> bool:
    """Tell whether it may run again, to the same result."""
    return not tf_graphs.is_stateful(op) or all(
        not tf_graphs.is_stateful(inner)
        or inner.type in _CHECKS
        or inner.type.startswith("CudnnRNN")
        for inner in within([op])
    )


def has_users_gradient(op: tf.Operation) -> bool:
    """Tell whether its gradient is a user's code, which need not be linear in its seeds."""
    return op.type == "EagerPyFunc" or tf_gradients.has_users_gradient(op)


def only_asserts(op: tf.Operation) -> bool:
    """Tell whether the op is an assertion, or the conditional that TensorFlow wraps one in."""
    found = {inner.type for inner in within([op])} if op.type in ("Assert", "If") else set()
    return "Assert" in found and found <= {"Assert", "Const", "Identity", "NoOp", "Placeholder"}


def may_refuse(op: tf.Operation) -> bool:
    """Tell whether the op may raise an error over the values in a batch.

    A gradient's own ops are given only indices that the forward pass has accepted.
    """

    def refuses(inner: tf.Operation) -> bool:
        if inner.type in _CHECKS | PYTHON:
            return True
        return inner.type.startswith(_VALIDATING) and not _GRADIENT_SCOPE.search(inner.name)

    return any(map(refuses, within([op])))


def is_differentiable(tensor: tf.Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)


def _has_own_effect(op: tf.Operation) -> bool:
    harmless = op.type in _READS or is_draw(op) or op.type.startswith("CudnnRNN")
    return tf_graphs.is_stateful(op) and not harmless
