"""List, for each family of ops, the axes along which it can be cut.

A rule labels axes as an einsum does. Axes with one label have one length, and the op works on
each position along them alone. A label that the outputs lack is reduced. An axis with no label
is needed whole, and so is every input of an op that has no rule.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction

import tensorflow as tf

from replicate.ir import symbolic
from replicate.ir.placements import ShardingSpec
from replicate.ir.symbolic import Length
from replicate.sharding.rule_types import Axes, Labels, NotShown, Op, Rule

RULES: dict[str, Rule] = {}


def rule(types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), function))
        return function

    return register


def axes_of(op: tf.Operation, specs: list[ShardingSpec]) -> Axes | None:
    try:
        return RULES[op.type](Op(op, specs)) if op.type in RULES else None
    except NotShown:
        return None


def _except(labels: Sequence[int], hidden: Sequence[int]) -> Labels:
    return [None if label in hidden else label for label in labels]


def _from_right(rank: int) -> list[int]:
    return list(range(-rank, 0))


# Each element alone

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast
    Ceil CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div
    DivNoNan Elu EluGrad EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
    FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike PlaceholderWithDefault
    Polygamma PopulationCount Pow PreventGradient Real RealDiv Reciprocal ReciprocalGrad Relu
    Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad
    Square SquaredDifference StopGradient StringLength StringLower StringToHashBucketFast
    StringToNumber Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
"""


@rule(ELEMENTWISE)
def _elementwise(op: Op) -> Axes:
    inputs = {i: _from_right(len(op.shape(i))) for i in range(len(op.specs))}
    return Axes(dict(inputs), [max(inputs.values(), key=len)], broadcasts=True)


@rule("Select")
def _select(op: Op) -> Axes:
    return Axes({0: op.axes(0), 1: op.axes(1), 2: op.axes(2)}, [op.axes(1)])


@rule("Bitcast")
def _bitcast(op: Op) -> Axes:
    return Axes({0: op.axes()}, [range(op.output_rank())])


@rule("LookupTableFindV2")
def _table(op: Op) -> Axes:
    return Axes({1: op.axes(1)}, [op.axes(1)])


# Ops that work on their last axes, or on all but their first


def _leading(inner: dict[int, int], outputs: Sequence[int]) -> Rule:
    """Make a rule for an op that works on its last axes.

    `inner` gives each input's number of those, and `outputs` that of each output.
    """

    def axes(op: Op) -> Axes:
        outer = {i: _from_right(len(op.shape(i)) - count) for i, count in inner.items()}
        batch = max(outer.values(), key=len)
        inputs: dict[int, Labels] = {i: [*outer[i], *[None] * inner[i]] for i in inner}
        return Axes(inputs, [[*batch, *[None] * n] for n in outputs], broadcasts=len(inner) > 1)

    return axes


rule("AdjustHue AdjustSaturation HSVToRGB RGBToHSV")(_leading({0: 1}, [1]))
rule("FFT IFFT IRFFT RFFT")(_leading({0: 1}, [1]))
rule("FFT2D IFFT2D IRFFT2D RFFT2D Cholesky MatrixInverse")(_leading({0: 2}, [2]))
rule("MatrixSquareRoot")(_leading({0: 2}, [2]))
rule("AdjustContrastv2 FFT3D IFFT3D IRFFT3D RFFT3D")(_leading({0: 3}, [3]))
rule("TopKV2")(_leading({0: 1}, [1, 1]))
rule("NthElement")(_leading({0: 1}, [0]))
rule("MatrixDeterminant")(_leading({0: 2}, [0]))
rule("LogMatrixDeterminant")(_leading({0: 2}, [0, 0]))
rule("Qr")(_leading({0: 2}, [2, 2]))
rule("MatrixSolve MatrixTriangularSolve")(_leading({0: 2, 1: 2}, [2]))
rule("Cross")(_leading({0: 1, 1: 1}, [1]))


@rule("MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3")
def _diagonal(op: Op) -> Axes:
    if len(set(op.ints(2 if "Set" in op.op.type else 1))) > 1:
        raise NotShown
    inner, output = {"MatrixDiagPartV3": ({0: 2}, 1), "MatrixDiagV3": ({0: 1}, 2)}.get(
        op.op.type, ({0: 2, 1: 1}, 2)
    )
    return _leading(inner, [output])(op)


def _first(*positions: int, shape: int | None = None) -> Rule:
    """Make a rule for an op whose inputs at `positions`, and every output, have the batch first."""

    def axes(op: Op) -> Axes:
        def batch(rank: int) -> Labels:
            return [0, *[None] * (rank - 1)]

        ranks = map(op.output_rank, range(len(op.op.outputs)))
        found = Axes({i: batch(len(op.shape(i))) for i in positions}, list(map(batch, ranks)))
        found.broadcasts = op.op.type.startswith("ImageProjective")
        if shape is not None:
            found.entries[shape] = batch(len(op.lengths(shape)))
        return found

    return axes


rule("""
    AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D
    ExtractImagePatches ExtractVolumePatches LRN MaxPool MaxPool3D MaxPoolV2
    ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth
    StatelessMultinomial
""")(_first(0))
rule("""
    ImageProjectiveTransformV2 ImageProjectiveTransformV3 InTopKV2 LowerBound
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits UpperBound
""")(_first(0, 1))
rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")(
    _first(2, shape=0)
)


@rule("Conv")
def _convolution(op: Op) -> Axes:
    if not op.attr("batch_dims"):
        raise NotShown
    return _first(0)(op)


@rule("BiasAdd")
def _bias(op: Op) -> Axes:
    channels = 1 if op.op.get_attr("data_format") == b"NCHW" else op.axes()[-1]
    return Axes({0: op.axes(), 1: [channels]}, [op.axes()])


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _frozen_norm(op: Op) -> Axes:
    if op.attr("is_training"):
        raise NotShown
    batch = _except(op.axes(), op.axes()[1:])
    return Axes({0: batch}, [batch, *[[None]] * (len(op.op.outputs) - 1)])


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def _cudnn(op: Op) -> Axes:
    padded = op.op.type == "CudnnRNNV3"
    labels: Labels = [0, None, None] if padded and not op.attr("time_major") else [None, 0, None]
    has_cell = op.op.get_attr("rnn_mode") == b"lstm"
    inputs: dict[int, Labels] = dict.fromkeys(range(3 if has_cell else 2), labels)
    outputs: list[Labels] = [labels] * len(inputs) + [[]] * (len(op.op.outputs) - len(inputs))
    return Axes(inputs | ({4: [0]} if padded else {}), outputs)


# Along some axes


def _along(where: Callable[[Op], Sequence[int]], keeps_length: bool = True) -> Rule:
    def axes(op: Op) -> Axes:
        hidden = [axis % max(len(op.shape()), 1) for axis in where(op)]
        lengths: dict[Hashable, Length | None] = {(axis,): op.shape()[axis] for axis in hidden}
        output = [(axis,) if axis in hidden else axis for axis in op.axes()]
        found = Axes({0: _except(op.axes(), hidden)}, [output] * len(op.op.outputs))
        return dataclasses.replace(found, lengths=lengths if keeps_length else {})

    return axes


def _padded(op: Op) -> list[int]:
    amounts = op.lengths(1)
    return [axis for axis in op.axes() if amounts[2 * axis : 2 * axis + 2] != [0, 0]]


rule("LogSoftmax Softmax")(_along(lambda op: [-1]))
rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2")(_along(lambda op: op.ints(1)))
rule("MatrixBandPart")(_along(lambda op: [-2, -1]))
rule("Roll")(_along(lambda op: op.ints(2)))
rule("SplitV")(_along(lambda op: op.ints(2), keeps_length=False))
rule("MirrorPad Pad PadV2")(_along(_padded, keeps_length=False))


def _regrouped(op: Op, inputs: Sequence[int], axis: int, factor: Fraction) -> Axes:
    """The op makes `axis` longer or shorter by whole passes through the batch."""
    shape = op.shape(inputs[0])
    length = symbolic.divided(symbolic.times(shape[axis], factor.numerator), factor.denominator)
    labels = op.axes(inputs[0])
    found = Axes(dict.fromkeys(inputs, labels), [labels] * len(op.op.outputs))
    return dataclasses.replace(found, lengths={axis: length}, regroups={axis: factor})


@rule("Split")
def _split(op: Op) -> Axes:
    (axis,) = op.positions(0, len(op.shape(1)))
    if axis == op.rows(1):
        return _regrouped(op, [1], axis, Fraction(1, len(op.op.outputs)))
    labels = _except(op.axes(1), [axis])
    return Axes({1: labels}, [labels] * len(op.op.outputs))


@rule("ConcatV2")
def _concat(op: Op) -> Axes:
    inputs = range(len(op.specs) - 1)
    (axis,) = op.positions(len(inputs), len(op.shape()))
    if all(op.rows(i) == axis and op.shape(i)[axis] == op.shape()[axis] for i in inputs):
        return _regrouped(op, inputs, axis, Fraction(len(inputs)))
    labels = _except(op.axes(), [axis])
    return Axes(dict.fromkeys(inputs, labels), [labels])


@rule("BatchToSpaceND SpaceToBatchND")
def _dilate(op: Op) -> Axes:
    count = Fraction(math.prod(op.ints(1)))
    found = _regrouped(op, [0], 0, count if op.op.type.startswith("Space") else 1 / count)
    labels = _except(op.axes(), op.axes()[1:])
    return dataclasses.replace(found, inputs={0: labels}, outputs=[labels])


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Axes:
    found = _along(lambda op: [op.attr("seq_dim")])(op)
    found.inputs[1] = [op.attr("batch_dim") % len(op.shape())]
    return found


# Reductions and products


@rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduce(op: Op) -> Axes:
    kind, gone = op.op.type, op.positions(1, len(op.shape()))
    keeps = not kind.startswith("Arg") and op.attr("keep_dims")
    output = [(None if a in gone else a) for a in op.axes() if keeps or a not in gone]
    rounds = kind == "Mean" and op.op.outputs[0].dtype.is_integer
    merges = kind in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum") and not rounds
    return Axes({0: op.axes()}, [output], reduction=kind if merges else "")


@rule("L2Loss")
def _squares(op: Op) -> Axes:
    return Axes({0: op.axes()}, [[]], reduction="Sum")


@rule("UnsortedSegmentSum")
def _segments(op: Op) -> Axes:
    output = ["segments", *op.axes()[len(op.shape(1)) :]]
    lengths: dict[Hashable, Length | None] = {}
    if op.specs[2].entries is not None:
        lengths["segments"] = symbolic.on_one_device(op.lengths(2)[0])
    return Axes({0: op.axes(), 1: op.axes(1)}, [output], lengths=lengths, reduction="Sum")


@rule("ScatterNd")
def _scatter(op: Op) -> Axes:
    listed = op.axes()[:-1]
    inputs: dict[int, Labels] = {
        0: [*listed, None],
        1: _except(op.axes(1), op.axes(1)[len(listed) :]),
    }
    return Axes(inputs, [[None] * op.output_rank()], reduction="Sum")


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _matmul(op: Op) -> Axes:
    flips = ("transpose_a", "transpose_b") if op.op.type == "MatMul" else ("adj_x", "adj_y")
    left, right = (_from_right(len(op.shape(i)) - 2) for i in (0, 1))
    inputs: dict[int, Labels] = {
        0: [*left, *("km" if op.attr(flips[0]) else "mk")],
        1: [*right, *("nk" if op.attr(flips[1]) else "kn")],
    }
    output = [*max(left, right, key=len), *"mn"]
    return Axes(inputs, [output], reduction="Sum", broadcasts=bool(left and right))


@rule("Einsum")
def _einsum(op: Op) -> Axes:
    def labels(letters: str, dots: int) -> list[Hashable]:
        before, found, after = letters.partition("...")
        return [*before, *(_from_right(dots) if found else []), *after]

    left, right = op.op.get_attr("equation").decode().replace(" ", "").split("->")
    terms = left.split(",")
    dots = [len(op.shape(i)) - len(term) + 3 if "." in term else 0 for i, term in enumerate(terms)]
    inputs: dict[int, Labels] = {i: labels(term, dots[i]) for i, term in enumerate(terms)}
    return Axes(inputs, [labels(right, max(dots))], reduction="Sum", broadcasts=min(dots) > 0)


# Changes of shape


def _inserted(labels: Sequence[int], position: int) -> Labels:
    position %= len(labels) + 1
    return [*labels[:position], "new", *labels[position:]]


@rule("ExpandDims")
def _expand(op: Op) -> Axes:
    return Axes({0: op.axes()}, [_inserted(op.axes(), op.ints(1)[0])], lengths={"new": 1})


@rule("OneHot")
def _one_hot(op: Op) -> Axes:
    return Axes({0: op.axes()}, [_inserted(op.axes(), op.attr("axis"))])


@rule("Pack")
def _pack(op: Op) -> Axes:
    inputs: dict[int, Labels] = dict.fromkeys(range(len(op.specs)), op.axes())
    return Axes(inputs, [_inserted(op.axes(), op.attr("axis"))])


@rule("Squeeze Unpack")
def _squeeze(op: Op) -> Axes:
    named = op.op.get_attr("squeeze_dims") if op.op.type == "Squeeze" else [op.attr("axis")]
    if not named:  # it would drop the rows of a slice that has one
        raise NotShown
    kept = [axis for axis in op.axes() if axis not in [n % len(op.shape()) for n in named]]
    return Axes({0: op.axes()}, [kept] * len(op.op.outputs))


@rule("ConjugateTranspose Transpose")
def _transpose(op: Op) -> Axes:
    return Axes({0: op.axes()}, [op.positions(1, len(op.shape()))])


@rule("Reshape")
def _reshape(op: Op) -> Axes:
    """The rows survive where both shapes pass through the batch as many times."""
    source, given = op.shape(), op.lengths(1)
    target: list[Length | None] = [symbolic.on_one_device(length) for length in given]
    if -1 in target:
        rest = symbolic.product(length for length in target if length is not None and length != -1)
        target[target.index(-1)] = symbolic.divided(symbolic.product(source), rest)
    output: list[Hashable] = list(range(len(target)))
    found = Axes({0: [None] * len(source)}, [output], {1: output}, dict(enumerate(target)))
    axis = op.rows()
    before: Length = 1
    for position, length in enumerate(target):
        if length is None or axis is None:
            break
        if symbolic.follows_batch(length):
            blocks = op.blocks()
            passes = symbolic.divided(symbolic.product([*source[:axis], blocks]), before)
            if isinstance(passes, int) and symbolic.divided(length, passes) is not None:
                found.inputs[0] = [position if a == axis else None for a in op.axes()]
                found.regroups[position] = Fraction(passes, blocks)
                return found
        before = symbolic.times(before, length)
    found.entries = {}
    return found


@rule("BroadcastTo")
def _broadcast(op: Op) -> Axes:
    output = _from_right(len(op.lengths(1)))
    return Axes({0: _from_right(len(op.shape()))}, [output], {1: output}, broadcasts=True)


@rule("Tile")
def _tile(op: Op) -> Axes:
    pairs = list(zip(op.shape(), op.lengths(1), strict=True))
    return Axes(
        {0: [axis if count == 1 else None for axis, (_, count) in enumerate(pairs)]},
        [op.axes()],
        {1: [axis if length == 1 else None for axis, (length, _) in enumerate(pairs)]},
        {axis: symbolic.on_one_device(symbolic.times(*pair)) for axis, pair in enumerate(pairs)},
    )


DRAWS = """
    StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform
    StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 StatelessRandomUniformInt
    StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormal
    StatelessTruncatedNormalV2
"""


@rule(f"Empty Fill {DRAWS}")
def _fill(op: Op) -> Axes:
    output = range(len(op.lengths(0)))
    return Axes({}, [output], {0: output})


@rule(
    "StatelessRandomBinomial StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomPoisson"
)
def _draw_with_parameters(op: Op) -> Axes:
    found = _fill(op)
    first = {"V3": 4}.get(op.op.type[-2:], 2)
    for i in range(first, len(op.specs)):
        found.inputs[i] = found.outputs[0][len(found.outputs[0]) - len(op.shape(i)) :]
    return dataclasses.replace(found, broadcasts=True)


# Parts of a tensor


@rule("Slice")
def _slice(op: Op) -> Axes:
    starts, counts = op.lengths(1), op.lengths(2)
    entire = [
        start == 0 and symbolic.on_one_device(count) in (-1, length)
        for start, count, length in zip(starts, counts, op.shape(), strict=True)
    ]
    labels = [axis if entire[axis] else None for axis in op.axes()]
    return Axes({0: labels}, [labels], {2: labels})


@rule("StridedSlice")
def _strided_slice(op: Op) -> Axes:
    starts, ends, strides = map(op.lengths, (1, 2, 3))

    def has(mask: str, i: int) -> bool:
        return bool(op.attr(f"{mask}_mask") >> i & 1)

    indexed = sum(not has("new_axis", i) and not has("ellipsis", i) for i in range(len(starts)))
    axes, output = op.axes(), list[Hashable | None]()
    found = Axes({0: op.axes()}, [], {1: [None] * len(starts), 2: [None] * len(starts)})
    for i in range(len(starts)):
        if has("ellipsis", i):
            output += [axes.pop(0) for _ in range(len(op.shape()) - indexed)]
        elif has("new_axis", i):
            output.append(None)
        elif has("shrink_axis", i):
            axes.pop(0)
        else:
            axis = axes.pop(0)
            length, blocks = op.shape()[axis], op.blocks() if axis == op.rows() else 1
            start = 0 if has("begin", i) else symbolic.on_one_device(starts[i])
            end = length if has("end", i) else symbolic.on_one_device(ends[i])
            first, last = (
                symbolic.divided(symbolic.times(n, blocks), length) for n in (start, end)
            )
            first = 0 if start == 0 else first
            # Only whole passes through the batch can be taken on each slice.
            entire = (
                isinstance(first, int) and isinstance(last, int) and 0 <= first < last <= blocks
            )
            output.append(axis if entire and strides[i] == 1 else None)
            if isinstance(first, int) and isinstance(last, int) and output[-1] is not None:
                found.lengths[axis] = symbolic.minus(end, start)
                found.regroups[axis] = Fraction(last - first, blocks)
                for bound, is_given in (1, start != 0), (2, not has("end", i)):
                    found.entries[bound] = [
                        axis if is_given and j == i else label
                        for j, label in enumerate(found.entries[bound])
                    ]
    return dataclasses.replace(found, outputs=[output + axes])


@rule("GatherV2 ResourceGather")
def _gather(op: Op) -> Axes:
    shared = op.attr("batch_dims")
    shared += len(op.shape(1)) if shared < 0 else 0
    indices = [*range(shared), *((axis,) for axis in op.axes(1)[shared:])]
    if op.op.type == "ResourceGather":
        if shared:
            raise NotShown
        return Axes({1: indices}, [[*indices, *[None] * (op.output_rank() - len(indices))]])
    (axis,) = op.positions(2, len(op.shape()))
    output = [*op.axes()[:axis], *indices[shared:], *op.axes()[axis + 1 :]]
    return Axes({0: _except(op.axes(), [axis]), 1: indices}, [output])


@rule("GatherNd")
def _gather_nd(op: Op) -> Axes:
    depth = op.shape(1)[-1]
    if not isinstance(depth, int):
        raise NotShown
    indices, kept = [(axis,) for axis in op.axes(1)[:-1]], op.axes()[depth:]
    return Axes({0: [*[None] * depth, *kept], 1: [*indices, None]}, [[*indices, *kept]])


# Tensor lists, whose first axis is the list itself


def _list(op: Op, lists: Sequence[int], items: Sequence[int], outputs: str, shape: int = 0) -> Axes:
    """Label an op on tensor lists.

    `outputs` has an "l" for each list or stack, and an "i" for each item.
    """
    filled = [i for i in lists if not op.specs[i].blank]
    if not filled and not items:
        raise NotShown
    rank = len(op.shape(items[0])) if items else len(op.shape(filled[0])) - 1
    item = list(range(rank))
    inputs: dict[int, Labels] = dict.fromkeys(filled, (None, *item)) | dict.fromkeys(items, item)
    found = Axes(inputs, [[None, *item] if kind == "l" else item for kind in outputs])
    if shape and op.shape(shape):
        found.entries[shape] = item
    return found


rule("TensorListFromTensor TensorListStack")(lambda op: _list(op, [0], [], "l", shape=1))
rule("TensorListGather")(lambda op: _list(op, [0], [], "l", shape=2))
rule("TensorListGetItem")(lambda op: _list(op, [0], [], "i", shape=2))
rule("TensorListPopBack")(lambda op: _list(op, [0], [], "li", shape=1))
rule("TensorListPushBack")(lambda op: _list(op, [0], [1], "l"))
rule("TensorListSetItem")(lambda op: _list(op, [0], [2], "l"))
rule("TensorListScatterIntoExistingList")(lambda op: _list(op, [0, 1], [], "l"))
