"""The end of `summary()`: the devices, their rows, and the bytes that a step moves."""

import keras

from replicate import private
from replicate.graph import axes, costs, kinds
from replicate.graph.plan import Plan
from replicate.graph.program import Slot
from replicate.runtime.engine import Engine


def describe(engine: Engine) -> str:
    layout, plan = engine.layout, engine.graph_plan()
    batch = engine.options.batch_size or (plan and axes.declared_batch_size(plan.program))
    stages = range(len(layout.replicas[0]))
    weights = [_weights(engine.template, plan, stage) for stage in stages]
    lines = [f" Weights and optimizer on {layout.host}"]
    slices, micro = engine.slices(batch or 0), layout.micro_batches
    own = [slices.sizes[i] for i in slices.own]
    for i, devices in enumerate(layout.replicas):
        rows = f"{sum(own[i * micro : (i + 1) * micro])} of {batch} rows"
        if not batch:
            rows = f"1/{len(slices.sizes) // micro} of the rows"
        rows += f", in {micro} micro-batches" if micro > 1 else ""
        lines.append(f" Replica {i} on {', '.join(devices)}: {rows}")
    if plan and len(stages) > 1:
        for stage in stages:
            devices_used = ", ".join(replica[stage] for replica in layout.replicas)
            lines.append(f" Stage {stage} on {devices_used}: {_stage(plan, stage, weights[stage])}")
    sent = [weight for own_weights in weights for weight in own_weights]
    out, back = (
        _readable(len(layout.replicas) * costs.weight_bytes(group))
        for group in (sent, [weight for weight in sent if weight.trainable])
    )
    lines.append(f" Bytes a step: {out} of weights out, {back} of gradients back")
    if plan:
        row = _bytes_a_row(plan)
        lines[-1] += (
            f", {_readable(row * sum(own))} of rows" if batch else f", {_readable(row)} a row"
        )
        if any(None in slot.spec.shape[1:] for slot in plan.program.inputs):
            lines[-1] += f" (at a length of {costs.UNKNOWN_LENGTH})"
    return "\n".join(lines)


def _weights(template: keras.Model, plan: Plan | None, stage: int) -> list[keras.Variable]:
    """Those that the stage's device receives. Tables that are looked up stay on the host."""
    calls = (
        [c for piece in plan.pieces if piece.stage == stage for c in piece.calls] if plan else []
    )
    users = [(call.operation, call.kwargs) for call in calls] if plan else [(template, {})]
    found = {}
    for layer, kwargs in users:
        inner = private.layers_in(layer)[1:]
        tables = {id(w) for table in filter(kinds.belongs_on_host, inner) for w in table.weights}
        if not kinds.belongs_on_host(layer, kwargs):
            found.update({id(w): w for w in getattr(layer, "weights", []) if id(w) not in tables})
    return list(found.values())


def _stage(plan: Plan, stage: int, weights: list[keras.Variable]) -> str:
    calls = [call for piece in plan.pieces if piece.stage == stage for call in piece.calls]
    names = [call.path for call in calls if not call.is_plumbing]
    span = f"{len(names)} layers, {names[0]} to {names[-1]}" if names[1:] else names[0]
    crossing = {
        slot
        for slot, source, target in _transfers(plan)
        if source is not None and target is not None and source <= stage < target
    }
    cut = f"; {_readable(sum(map(costs.row_bytes, crossing)))} a row across the cut"
    return f"{span}; {_readable(costs.weight_bytes(weights))} of weights{cut if crossing else ''}"


def _transfers(plan: Plan) -> set[tuple[Slot, int | None, int | None]]:
    """Each value that changes device, from which stage and to which. None is the host."""
    source = {slot: piece.stage for piece in plan.pieces for slot in piece.outputs}
    uses = ((slot, source.get(slot), piece.stage) for piece in plan.pieces for slot in piece.inputs)
    return {use for use in uses if use[1] != use[2]}


def _bytes_a_row(plan: Plan) -> int:
    def has_gradient(slot: Slot) -> bool:
        return slot not in plan.program.inputs and keras.backend.is_float_dtype(slot.dtype)

    return sum(costs.row_bytes(slot) * (1 + has_gradient(slot)) for slot, *_ in _transfers(plan))


def _readable(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.2f} {'KMG'[power - 1]}B" if power else f"{size} B"
