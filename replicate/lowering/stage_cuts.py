"""Choose the positions in a trace at which a pipeline's stages end."""

import bisect
import collections
import difflib
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from replicate._compat import keras_graphs
from replicate.ir.graph import Site
from replicate.lowering.work import Work
from replicate.parameters import layer_traits, owners
from replicate.parameters.wide_layers import Capacity
from replicate.plan import cost
from replicate.plan.stage_balance import balance
from replicate.sharding.strategies import Sharding
from replicate.tracing import ops
from replicate.tracing.spans import Role, Span
from replicate.tracing.tensors import tensors_in
from replicate.tracing.trace import Trace

_CROWDED = 0.4  # of the stages' memory, filled by weights
_FOR_THE_LOSS = 3  # It holds about so many tensors as large as the outputs.
_SAVED = 0.1  # Activations count for at most this share, as a smaller micro-batch can shrink them.


class CannotCut(ValueError):
    """The model cannot be divided into the stages that were asked for."""


class Pipeline(NamedTuple):
    """What the cuts depend on, besides the trace."""

    stages: int | Sequence[str]  # a count, or the layers to cut after
    rows: int  # of a micro-batch, for the estimates of time and memory
    capacity: Capacity
    shares: Sequence[float] | None = None  # of the work, if the stages' devices differ


def stage_ends(pipeline: Pipeline, trace: Trace, sharding: Sharding) -> list[int]:
    """Return where each stage but the last ends. There may be fewer stages than were asked for."""
    stages = pipeline.stages
    if isinstance(stages, int):
        return _balanced_ends(stages, pipeline, trace, sharding) if stages > 1 else []
    calls = {name: _last_calls(name, trace) for name in stages}
    found = [name for name in stages if calls[name]]
    stops = sorted(max(span.stop for span in calls[name]) for name in found)
    # A model that holds only the later of these layers begins in a later stage.
    return [0] * (stages.index(found[0]) if found else 0) + stops


def around_weights(ends: list[int], stages: Mapping[Hashable, int], trace: Trace) -> list[int]:
    """Move the ends, where need be, so that each weight is first used in the stage that has it."""
    uses = [(at, stages[key]) for key, at in trace.first_uses().items() if key in stages]
    recorder = trace.recorder
    starts = [0, *(span.start for span in recorder.spans), *recorder.blocks.starts.values()]
    moved = []
    for stage, end in enumerate(ends):
        low = max((at for at, own in uses if own <= stage), default=-1)
        high = min((at for at, own in uses if own > stage), default=max(end, low + 1))
        start = max(start for start in starts if start <= high)
        moved.append(end if low < end <= high or low >= high else start if start > low else high)
    return sorted(moved)


def layers_before(ends: Sequence[int], trace: Trace) -> tuple[str, ...] | None:
    """Return the names that cut just before those positions, if each stage then has a layer."""
    calls = {span.path: span for span in trace.recorder.spans[1:]}.values()
    before = ([span for span in calls if span.stop <= end] for end in ends)
    last = [max(own, key=lambda span: span.stop) for own in before if own]
    names = tuple(dict.fromkeys(span.path for span in last))
    return names if len(names) == len(ends) else None


def _balanced_ends(stages: int, pipeline: Pipeline, trace: Trace, sharding: Sharding) -> list[int]:
    """Cut between layers or blocks, or before a product in a layer that also calls others."""
    rows, capacity = pipeline.rows, pipeline.capacity
    work = Work({name: spec.shape for name, spec in sharding.specs.items()}, rows, rows)
    position, layers = trace.positions, _innermost_layers(trace)
    sites = {name: strategy.site for name, strategy in sharding.strategies.items()}
    on_devices = {name for name, site in sites.items() if site in (Site.SLICES, Site.DEVICE)}
    operations = [
        op for op in trace.operations if op.name in on_devices and trace.op_spans[op.name]
    ]
    innermost = set(layers)
    products = (op for op in operations if trace.op_spans[op.name] not in innermost)
    loose = {position[op.name] for op in products if ops.is_heavy(op)}
    loose |= {at for (_, number), at in trace.recorder.blocks.starts.items() if number}
    # Cuts that "auto" has measured for must have names, by which they can be pinned.
    starts = sorted([*(span.start for span in layers), *(() if pipeline.shares else loose)])[1:]
    seconds, memory, activations, changes = np.zeros((4, len(starts) + 2))
    for op in operations:
        item = bisect.bisect_right(starts, position[op.name])
        made = sum(map(work.bytes, op.outputs))
        given = sum(work.bytes(t) for t in op.inputs if t.op.name not in on_devices)
        seconds[item] += cost.seconds(work.multiply_adds(op), made)
        activations[item] += made
        memory[item] += made + 2 * given  # A weight has a gradient too.
        for tensor in op.outputs:
            last = max((position.get(reader.name, 0) for reader in tensor.consumers()), default=0)
            changes[item + 1] += work.bytes(tensor)
            changes[max(item, bisect.bisect_right(starts, last)) + 1] -= work.bytes(tensor)
    # An item's load is its share of the time or of the memory, whichever is the greater.
    total = seconds.sum() or 1.0
    loads = np.maximum(seconds / total, memory / (memory.sum() or 1))
    # Neighbours are the likeliest to share a fast link. A step is three times its forward pass.
    widths = np.cumsum(changes) / (3 * total * cost.PEER_LINK)
    weights = _weight_bytes(trace, starts)
    if weights.sum() > _CROWDED * stages * capacity.total:  # Then to fit matters more than speed.
        activations[-2] += _FOR_THE_LOSS * sum(map(work.bytes, tensors_in(trace.outputs)))
        held = weights + activations * min(1, _SAVED * weights.sum() / (activations.sum() or 1))
        loads, widths = held / held.sum(), widths / (stages * (widths.max() or 1) * 2)
    shares = (pipeline.shares or [1.0] * stages)[: len(starts) + 1]
    ends = balance(loads[:-1], widths[:-1], shares)
    return [starts[end - 1] for end in ends]


def _weight_bytes(trace: Trace, starts: list[int]) -> np.ndarray:
    """Return the bytes of the weights that each item is first to use, and of their gradients."""
    sizes, blocks = np.zeros(len(starts) + 2), trace.recorder.blocks
    variables = {key: variable for key, (variable, _) in trace.variables.inputs.items()}
    counts = collections.Counter(key for key, _ in blocks.starts)
    uses = [(key, at, counts[key]) for (key, _), at in blocks.starts.items()]
    for key, (_, tensor) in trace.variables.inputs.items():
        readers = [op for op in tensor.consumers() if trace.roles.get(op.name) is not Role.LOOKUP]
        if readers and key not in counts:
            uses.append((key, min(trace.positions.get(op.name, 0) for op in readers), 1))
    for key, at, count in uses:
        size = owners.bytes_of(variables[key]) * (1 + variables[key].trainable)
        sizes[bisect.bisect_right(starts, at)] += size / count
    return sizes


def _innermost_layers(trace: Trace) -> list[Span]:
    """Return the calls that make no other call, less the look-ups, which run on the host."""
    parents = {span.parent for span in trace.recorder.spans}
    leaves = (span for span in trace.recorder.spans if span.parent and span not in parents)
    return [span for span in leaves if not any(map(_is_lookup, span.and_enclosing()))]


def _is_lookup(span: Span) -> bool:
    return layer_traits.belongs_on_host(span.layer, span.arguments[1])


def _last_calls(name: str, trace: Trace) -> list[Span]:
    """Return the last call of each layer with that name, or with a path such as "backbone/a"."""
    last = {span.path: span for span in trace.recorder.spans}
    if name in last:
        return [last[name]]
    found = [span for path, span in last.items() if path.endswith(f"/{name}")]
    return [span for span in found if _is_node(span)] or found


def _is_node(span: Span) -> bool:
    return bool(span.parent and keras_graphs.functional_of(span.parent.layer))


def check_names(names: Sequence[str], model: keras.Model) -> None:
    """Refuse a name that none of the model's layers has."""
    known = [operation.name for operation in keras_graphs.operations_in(model)[1:]]
    for name in names:
        if name.rpartition("/")[2] not in known:
            raise _unknown(name, known, model)


def check_no_stage_is_empty(stages: int | Sequence[str], trace: Trace) -> None:
    """Refuse cuts of a functional model that would leave a device with no layer."""
    spans, layers = trace.recorder.spans, set(_innermost_layers(trace))
    if isinstance(stages, int):
        if len(layers) < stages:
            raise CannotCut(
                f"A stage would be empty: the model has {len(layers)} layers that run on the "
                f"devices. Received: stages={stages}. Ask for fewer stages."
            )
        return
    counts = itertools.accumulate(span in layers for span in spans)
    pairs = zip(spans, counts, strict=True)
    done = {outer: count for span, count in pairs for outer in span.and_enclosing()}
    ends = sorted((done[_only_call(name, trace)], name) for name in stages)
    for (previous, _), (end, name) in itertools.pairwise([(0, ""), *ends]):
        if end in (previous, len(layers)):
            raise CannotCut(
                f"A cut after '{name}' leaves a stage empty: every stage needs a layer that runs "
                f"on its device, and look-ups run on the host. Received: stages={list(stages)}. "
                "Name a layer between the first and the last, once for each cut."
            )


def _only_call(name: str, trace: Trace) -> Span:
    found, spans = _last_calls(name, trace), trace.recorder.spans
    if not found:
        raise _unknown(name, [span.path for span in spans[1:]], spans[0].layer)
    if found[1:]:
        paths = [span.path for span in found]
        raise CannotCut(f"Several layers are named '{name}'. Cut after one of {paths}.")
    return found[0]


def _unknown(name: str, known: Collection[str], model: keras.Operation) -> CannotCut:
    nearest = "".join(difflib.get_close_matches(name, known, n=1, cutoff=0))
    return CannotCut(
        f"Expected `stages` to name layers of '{model.name}'. Received: '{name}'. "
        f"The nearest is '{nearest}'."
    )
