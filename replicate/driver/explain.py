"""Say in words what a plan does not spread, or cannot make exact."""

import dataclasses
from collections.abc import Iterator

import keras
import tensorflow as tf

from replicate.emit.slices import Slices
from replicate.ir import symbolic
from replicate.ir.graph import Site, Subgraph
from replicate.ir.plans import Plan
from replicate.lowering.program import Program
from replicate.parameters import layer_traits
from replicate.sharding.strategies import WHOLE
from replicate.tracing import ops
from replicate.util.notices import Notices


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: str  # "layer 'name'", or "the loss or a metric"
    op: str
    device: str  # where it runs once
    is_python: bool


def findings(program: Program, plan: Plan) -> list[Finding]:
    """Return the first finding for each layer."""
    found: dict[str, Finding] = {}
    for subgraph in plan.steps:
        if isinstance(subgraph, Subgraph) and subgraph.group.site is Site.DEVICE:
            device = plan.layout.replicas[0][subgraph.group.stage]
            for op in program.operations(subgraph):
                if (strategy := program.strategies.get(op.name)) and strategy.why:
                    subject = subject_of(program, op.name)
                    is_python = any(inner.type in ops.PYTHON for inner in ops.within([op]))
                    found.setdefault(subject, Finding(subject, strategy.why, device, is_python))
    return list(found.values())


def _picking_rows(program: Program) -> Iterator[tf.Operation]:
    shapes = program.partitioner.shapes
    for op in program.trace.operations:
        strategy = program.strategies.get(op.name)
        if strategy and op.type in ("GatherNd", "GatherV2") and op.outputs[0].dtype.is_floating:
            has_rows = any(map(symbolic.follows_batch, shapes.get(op.inputs[0].name) or ()))
            is_gathered = has_rows and strategy.wants[0] == WHOLE
            if is_gathered and strategy.site in (Site.HOST, Site.SLICES):
                span = program.span_of(op.name)
                if not span or not layer_traits.keeps_rows_apart(span.layer):
                    yield op


def subject_of(program: Program, op_name: str) -> str:
    span = program.span_of(op_name)
    return f"layer '{span.path}'" if span else "the loss or a metric"


def of_recompute(reason: str) -> str:
    return (
        f"{reason} So it runs with `recompute=True`, a block at a time. The result is the same. "
        "Pass that argument to silence this."
    )


def of_micro_batches(layer: keras.Layer) -> str:
    return (
        f"With `micro_batches`, layer '{layer.name}' and any other batch norm normalise each "
        "micro-batch by itself, so the result is not one device's. Pass `sync_batch_norm=True` "
        "for the whole batch's statistics, which holds all the micro-batches at once, or "
        "`sync_batch_norm=False` to accept this."
    )


def give_notices(program: Program, plan: Plan, slices: Slices, notices: Notices) -> None:
    if len(slices.sizes) == 1:
        return
    for finding in findings(program, plan):
        subject = finding.subject[0].upper() + finding.subject[1:]
        if finding.is_python:
            notices.give(
                f"{subject} calls Python code, which may mix samples, so it runs once, on the "
                f"whole batch. What is computed from its result alone runs on {finding.device}. "
                "The result is one device's. If that code treats each sample by itself, put it in "
                "a layer that has `per_example = True`, and every GPU will run it.",
                about=finding.subject,
            )
        else:
            notices.give(
                f"{subject} needs the whole batch for its {finding.op} op, so that part runs once, "
                f"on {finding.device}. The result is one device's, and the rest stays spread. To "
                "spread this too, leave the batch's size open and mix rows only by sums, means "
                "and extremes, or move the work to the input pipeline.",
                about=finding.subject,
            )
    for op in _picking_rows(program):
        subject = subject_of(program, op.name)
        notices.give(
            f"{subject[0].upper()}{subject[1:]} picks rows from the whole batch with its {op.type} "
            "op, so all of that tensor is brought together first. The result is one device's. If "
            "each row picks from itself, use `take_along_axis` or `batch_dims=1`. If not, move "
            "the work to the input pipeline.",
            about=subject,
        )
    if isinstance(slices.rows, int) and min(slices.sizes) <= 1 < slices.rows:
        for layer in program.trace.recorder.normalized[:1]:
            notices.warn(
                f"Layer '{layer.name}' normalises each replica's slice, and some slices have a "
                "single row. Use a larger batch, or pass `sync_batch_norm=True`."
            )
