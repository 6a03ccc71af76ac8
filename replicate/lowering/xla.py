"""Tell which ops XLA can compile, and where that pays."""

from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, tf_graphs
from replicate.parameters import xla_support
from replicate.tracing import ops

# Ops that XLA compiles whatever the data, on a CPU and on a GPU.
_COMPILES = frozenset(
    """
    Abs Add AddN AddV2 All Any ArgMax ArgMin Assert AssignAddVariableOp AssignSubVariableOp
    AssignVariableOp BatchMatMulV2 BatchMatMulV3 BiasAdd BiasAddGrad Bitcast BitwiseAnd
    BroadcastGradientArgs BroadcastTo Cast Ceil ClipByValue ConcatOffset ConcatV2 Const Cos Cumsum
    DivNoNan DynamicStitch Einsum Elu EluGrad EnsureShape Equal Erf Erfc Exp ExpandDims Expm1 Fill
    Floor FloorDiv FloorMod GatherV2 Greater GreaterEqual Identity IdentityN InvertPermutation
    IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogSoftmax LogicalAnd
    LogicalNot LogicalOr MatMul MatrixBandPart Max Maximum Mean Min Minimum Mul MulNoNan Neg NoOp
    NotEqual OneHot OnesLike Pack Pad PadV2 Placeholder Pow PreventGradient Prod Range Rank
    ReadVariableOp RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Reshape ReverseV2 RightShift
    Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sign Sin
    Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus Softsign
    SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
    StatelessRandomGetKeyCounter StatelessRandomNormalV2 StatelessRandomUniformFullIntV2
    StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2 StopGradient
    StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile Transpose Unpack UnsortedSegmentSum
    ZerosLike
    """.split()
)
# These compile only in a loop whose length has a bound, as Keras's own loops do.
_LOOP_PREFIXES = ("EmptyTensorList", "TensorList")
# These compile too, but TensorFlow's own kernels for a CPU are quicker.
_GPU_PREFIXES = ("AvgPool", "Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPool")

_MIN_WEIGHTS_ON_CPU = 10**5  # an order of magnitude: below it, a step is mostly overhead

LayersOf = Callable[[tf.Operation], list[keras.Operation]]  # from the innermost


def is_possible(operations: Sequence[tf.Operation], layers_of: LayersOf) -> bool:
    """Tell whether XLA could compile these ops at all.

    XLA ignores placement, so it gets nothing that must reach another device.
    """
    layers = {id(layer): layer for op in operations for layer in layers_of(op)}.values()
    return all(xla_support.supports_xla(x) for x in layers if isinstance(x, keras.Layer)) and all(
        not op.device
        and op.type not in ops.PYTHON
        and not op.type.startswith("CudnnRNN")
        and (op.type == "Assert" or not tf_graphs.is_stateful(op) or op.type == "CheckNumerics")
        for op in ops.within(operations)
    )


def is_safe(operations: Iterable[tf.Operation], device: str, bounded_loops: bool = False) -> bool:
    """Tell whether XLA is known to take every op, and to gain by it."""
    prefixes: tuple[str, ...] = _GPU_PREFIXES if device.startswith("GPU") else ()
    prefixes += _LOOP_PREFIXES if bounded_loops else ()
    return all(
        op.type in _COMPILES or op.type.startswith(prefixes) for op in ops.within(operations)
    )


def pays(operations: Sequence[tf.Operation], layers_of: LayersOf, device: str) -> bool:
    loops = (layers_of(op)[:1] for op in operations if op.type in ops.LOOPS)
    bounded = all(keras_graphs.is_stock(type(layer)) for found in loops for layer in found)
    suits = device.startswith("GPU") or _suits_a_cpu(operations)
    return suits and any(map(ops.is_heavy, operations)) and is_safe(operations, device, bounded)


def _suits_a_cpu(operations: Sequence[tf.Operation]) -> bool:
    """Tell whether XLA pays on a CPU.

    Plain Keras compiles nothing there, so the time that compiling takes must be won back.
    """

    def width(tensor: tf.Tensor) -> int:
        has_rows = tensor.shape[:1].rank and tensor.shape[0] is None
        return (tensor.shape[1:].num_elements() or 0) if has_rows else 0

    inputs = {t.name: t for op in operations for t in op.inputs if t.op.type == "Placeholder"}
    weights = sum(tensor.shape.num_elements() or 0 for tensor in inputs.values())
    products = sum(width(op.outputs[0]) for op in operations if ops.is_heavy(op))
    softmax = max((width(op.inputs[0]) for op in operations if "Softmax" in op.type), default=0)
    # TensorFlow's own softmax is the quicker, which decides where that is most of the work.
    has_loop = any(op.type in ops.LOOPS for op in operations)
    return weights >= _MIN_WEIGHTS_ON_CPU and (2 * softmax <= products or has_loop)
