"""List the buffers that a plan makes, op by op, as TensorFlow's executor would allocate them."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping

import tensorflow as tf

from replicate.emit.emitter import Executable
from replicate.estimates.lifetimes import Launch, Purpose, Result
from replicate.ir.actions import Action, Primitive, Repack, Slot, SlotKind
from replicate.ir.graph import Site, Subgraph, Transfer, Update, Way
from replicate.ir.parameters import item_size
from replicate.lowering.concrete_shapes import ConcreteShapes
from replicate.lowering.program import Program
from replicate.plan import cost
from replicate.tracing import ops

WEIGHTS, GRADIENTS, ACTIVATIONS, OPTIMIZER = "weights", "gradients", "activations", "optimizer"
_VIEWS = frozenset(
    "EnsureShape ExpandDims Identity IdentityN PlaceholderWithDefault Reshape Squeeze "
    "StopGradient".split()
)
_RESHUFFLES = frozenset("BroadcastTo Cast ConcatV2 Pad StridedSlice Transpose".split())
_OF_CUDNN = ("Conv", "CudnnRNN", "DepthwiseConv")
_CHUNKS_HELD = 3  # A loop holds about so many chunks of its widest tensor.
_ALIGNMENT = 64  # bytes. A part of a tensor shares its memory only if it begins at a multiple.
_TEMPORARIES = 2  # An update without XLA holds about so many times a weight's size.


class Footprint:
    def __init__(
        self,
        program: Program,
        executable: Executable,
        shapes: Callable[[int | None], ConcreteShapes],
        layers: Mapping[str, str],
    ) -> None:
        """`shapes` gives a slice's, and `layers` the layer of each weight's placeholder."""
        self._program, self._executable, self._layers = program, executable, layers
        self._shapes, self._purposes = shapes, dict[str, Purpose]()
        self._packed = executable.plan.packed_bytes().keys()
        self.size = cost.sized(executable.plan, self._own_size)

    def launches(self) -> Iterator[Launch]:
        sending: dict[str, list[Slot]] = collections.defaultdict(list)
        for action in self._executable.plan.actions:
            for member in action.members or [action]:
                yield from self._of(member)
            if action.hop:  # The copy hides behind the next subgraph, and holds its source so long.
                sending[action.issuer] += action.reads
            if isinstance(work := action.work, Subgraph) and work.group.site is not Site.HOST:
                # A call that is not inlined holds its arguments to its end.
                held = [] if self._executable.kernels[work].inlined else action.reads
                yield Launch(action.device, [*held, *sending.pop(action.device, [])])

    def _own_size(self, slot: Slot) -> int:
        return 0 if slot.kind is SlotKind.CONTROL else self._bytes(slot.name, slot.part)

    def _bytes(self, name: str, part: int | None) -> int:
        return self._shapes(part).bytes(name, part is not None)

    def _grows(self, name: str) -> bool:
        """Tell whether it has rows. On paper no other length is open."""
        if name in self._packed or ":" not in name:
            return False
        return not self._program.trace.graph.get_tensor_by_name(name).shape.is_fully_defined()

    def workspaces(self) -> collections.Counter[str]:
        """Return each device's allowance for cuDNN: all that its largest such op reads and writes.

        That lets the op change the layout of each. cuDNN takes a slower way if it has less.
        """
        found = collections.Counter[str]()
        for action in self._executable.plan.actions:
            own = self._program.operations(action.work) if isinstance(action.work, Subgraph) else []
            for op in (op for op in own if op.type.startswith(_OF_CUDNN)):
                size = sum(self._bytes(t.name, action.part) for t in (*op.inputs, *op.outputs))
                found[action.device] = max(found[action.device], size)
        return found

    def _of(self, action: Action) -> Iterator[Launch]:
        work, device = action.work, action.device
        if isinstance(work, Subgraph):
            yield from self._of_subgraph(action, work)
        elif isinstance(work, Update):
            largest = max(map(self.size, action.reads), default=0)
            size = 0 if self._executable.kernels[work].compiled else _TEMPORARIES * largest
            yield Launch(device, action.reads, [Result(action, size, Purpose(OPTIMIZER))])
        elif isinstance(work, Repack) and not work.adds:
            yield Launch(device, action.reads, list(self._repacked(action, work)))
        elif work is Primitive.ADD:
            for i, slot in enumerate(action.writes):
                pair = action.reads[2 * i : 2 * i + 2]
                yield Launch(device, pair, [self._result(slot, pair[0])], in_place=True)
        else:
            each = len(action.reads) / len(action.writes)
            is_view = isinstance(work, Transfer) and work.way is Way.SUM and each == 1
            sources = (action.reads[int(i * each)] for i in range(len(action.writes)))
            results = list(map(self._result, action.writes, sources, itertools.repeat(is_view)))
            yield Launch(device, action.reads, results, in_place=isinstance(work, Repack))

    def _result(self, slot: Slot, source: Slot, is_view: bool = False) -> Result:
        purpose = self._purpose(slot.name) or self._purpose(source.name)
        self._purposes[slot.name] = purpose = purpose or Purpose(ACTIVATIONS)
        size = 0 if is_view else self.size(slot)
        return Result(slot, size, purpose, [source] * is_view, self._grows(slot.name))

    def _purpose(self, name: str) -> Purpose | None:
        if parameter := self._program.parameters.get(name):
            kind = WEIGHTS if parameter.weight == name else GRADIENTS
            return Purpose(kind, self._layers.get(parameter.variable, ""))
        return self._purposes.get(name)

    def _repacked(self, action: Action, work: Repack) -> Iterator[Result]:
        """Yield the results. One that lies within a single input is a view of that."""
        starts = [0, *itertools.accumulate(map(self.size, action.reads))]
        sizes = [math.prod(shape) * item_size(work.dtype) for shape in work.shapes]
        bounds = [0, *itertools.accumulate(sizes)]
        may_share = starts[-1] == bounds[-1] and not work.sends
        for slot, (low, high) in zip(action.writes, itertools.pairwise(bounds), strict=True):
            i = max(i for i, start in enumerate(starts[:-1]) if start <= low)
            cuts = [cut - starts[i] for cut in bounds if starts[i] < cut < starts[i + 1]]
            is_view = may_share and high <= starts[i + 1] and not any(c % _ALIGNMENT for c in cuts)
            yield self._result(slot, action.reads[i], is_view)

    def _is_view(self, op: tf.Operation) -> bool:
        """Tell whether the op's result shares its input's memory.

        A product reads a transposed matrix in place. A sum or a transpose may have nothing to do.
        """
        if op.type == "Sum":
            shapes = self._shapes(None)
            return shapes.of(op.inputs[0].name) == shapes.of(op.outputs[0].name)
        if op.type == "Transpose":
            axes = op.inputs[1]
            if axes.op.type == "InvertPermutation":  # The gradient of an idle transpose is idle.
                axes = axes.op.inputs[0]
            order = tf.get_static_value(axes)
            is_idle = order is not None and list(order) == sorted(order)
            return is_idle or all("MatMul" in each.type for each in op.outputs[0].consumers())
        block = op.outputs and self._program.trace.recorder.blocks.found.get(op.outputs[0].name)
        return op.type in _VIEWS or bool(block and not block.axis)

    def _of_subgraph(self, action: Action, subgraph: Subgraph) -> Iterator[Launch]:
        values, slots = subgraph.inputs + subgraph.outputs, action.reads + action.writes
        outer = {value.name: slot for value, slot in zip(values, slots, strict=True)}
        operations, layer = self._program.operations(subgraph), ""
        readers = collections.Counter(n for op in operations for n in {t.name for t in op.inputs})
        compiled = self._executable.kernels[subgraph].compiled

        def key(tensor: tf.Tensor) -> Hashable:
            return outer.get(tensor.name) or (action, tensor.name)

        # A gradient is sent on by an `Identity`, and only that is known to be one.
        known = {
            op.inputs[0].name: purpose
            for op in operations
            if op.type == "Identity" and (purpose := self._purpose(op.outputs[0].name))
        }
        for op in operations:
            # An op of the backward pass is put down to the layer whose values it reads.
            spans = map(self._program.span_of, [op.name, *(t.op.name for t in op.inputs)])
            layer = next((span.path for span in spans if span and span.parent), layer)
            reads, results = list(map(key, op.inputs)), []
            for i, tensor in enumerate(op.outputs):
                purpose = known.get(tensor.name) or Purpose(ACTIVATIONS, layer)
                self._purposes[tensor.name] = purpose
                is_fused = compiled and op.type in ops.ELEMENTWISE and tensor.name not in outer
                is_fused &= readers[tensor.name] < 2
                is_fused |= compiled and op.type == "Tile" and tensor.name not in outer
                if self._is_view(op) or is_fused:
                    shares = reads[i : i + 1] if op.type in _VIEWS else reads
                    results.append(Result(key(tensor), 0, purpose, shares))
                else:
                    size, grows = self._bytes(tensor.name, action.part), self._grows(tensor.name)
                    results.append(Result(key(tensor), size, purpose, grows=grows))
            if compiled and op.type.startswith(_OF_CUDNN) and op.outputs[0].dtype == tf.float32:
                # XLA gives cuDNN its float32 images with the channels first, in a copy.
                size = max(self._bytes(t.name, action.part) for t in (*op.inputs, *op.outputs))
                results.append(Result((action, op.name), size, results[0].purpose, grows=True))
            if op.name in self._program.chunk_loops:
                results = list(self._of_loop(action, op, results, compiled))
            yield Launch(action.device, reads, results, _may_overwrite(op))

    def _of_loop(
        self, action: Action, op: tf.Operation, results: list[Result], compiled: bool
    ) -> Iterator[Result]:
        """Yield its results, which are held twice as they are put together, and its chunks."""
        loop = self._program.chunk_loops[op.name]
        for tensor, result in zip(op.outputs, results, strict=True):
            shaped = loop.shaped.get(tensor.name, tensor)
            size = self._bytes(shaped.name, action.part) // shaped.dtype.size * tensor.dtype.size
            yield (own := result._replace(size=size, grows=self._grows(shaped.name)))
            yield own._replace(key=(result.key, "parts"))
        widest, held = self._bytes(loop.widest.name, action.part), _CHUNKS_HELD
        if loop.order and not compiled:
            # The gradient keeps about every second wide result, since nothing is fused.
            made = (each.outputs[0] for each in loop.stands_for if each.type not in _VIEWS)
            floats = (tensor for tensor in made if tensor.dtype.is_floating)
            held += sum(self._bytes(t.name, action.part) for t in floats) // (2 * widest or 1)
        size = held * min(self._program.chunk_limits.chunk, widest)
        yield Result((action, op.name), size, results[0].purpose)


def _may_overwrite(op: tf.Operation) -> bool:
    is_slope = op.type.endswith("Grad") and op.type.removesuffix("Grad") in ops.ELEMENTWISE
    is_pointwise = op.type in ops.ELEMENTWISE or is_slope or op.type == "AddN"
    return is_pointwise and op.type not in _RESHUFFLES
