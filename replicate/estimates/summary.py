"""Describe the plan of a step in words, for the end of `summary()`."""

import collections
import itertools
from collections.abc import Callable, Iterator

import keras

from replicate._compat import keras_graphs, tf_devices
from replicate.driver import explain
from replicate.driver.engine import Engine
from replicate.driver.target import DEFAULT_ROWS, Target
from replicate.estimates import paper
from replicate.estimates.estimate import Estimate
from replicate.ir.graph import Site, Step, Subgraph, Transfer
from replicate.ir.parameters import item_size
from replicate.ir.plans import Plan
from replicate.lowering.program import Program
from replicate.parameters import owners
from replicate.plan import cost
from replicate.tracing.spans import Role
from replicate.util import units
from replicate.util.notices import logger

Estimator = Callable[[paper.Workload], Estimate]


def describe(engine: Engine, work: paper.Workload | None, estimate: Estimator) -> str:
    """`work` is the last training step, or else one on the inputs that the template declares."""
    batch = engine.target.batch_size or (work and work.rows)
    work = work and work.with_rows(batch or DEFAULT_ROWS)
    try:
        found = work and estimate(work)
    except paper.CannotEstimate:
        logger.info("There is no estimate for '%s'.", engine.template.name, exc_info=True)
        found = None
    target = found.target if found and engine.target.has_choices else engine.target
    layout, slices = target.layout, target.slices(batch or DEFAULT_ROWS)
    micro, shares = layout.micro_batches, target.shares or [1.0] * sum(target.replica_counts)
    lines = [_owners(engine.template, target)]
    for i, devices in enumerate(layout.replicas):
        start = slices.own[i * micro]
        rows = f"{sum(slices.sizes[start : start + micro])} of {batch} rows"
        if not batch:
            rows = f"{shares[start // micro]:g}/{sum(shares):g} of the rows"
        rows += f", in {micro} micro-batches" if micro > 1 else ""
        lines.append(f" Replica {i} on {', '.join(devices)}: {rows}")
    if target.recompute and not engine.asked.recompute:
        lines.append(" With `recompute`, as it would not fit without")
    if not found or not work:
        return "\n".join([*lines, " The plan will be known after the first training step."])
    lines += [" A training step:", *(f"   {line}" for line in _steps(found.program, found.plan))]
    if count := sum(not loop.order for loop in found.program.chunk_loops.values()):
        lines.append(f"   Parts that take a few positions of a sequence at a time: {count}")
    if micro > 1:
        held = (f"{cost.micro_batches_held(found.plan, d)} on {d}" for d in layout.replicas[0])
        lines.append(f" Micro-batches held at once: {', '.join(held)}")
    size = f"{slices.rows} rows{'' if batch else ' (a guess)'}"
    size += f" of length {DEFAULT_ROWS} (a guess)" if work.has_open_length else ""
    lines.append(f" Estimates for a batch of {size}:")
    estimates = [*_sizes(engine, found), *_verdict(engine, work, found)]
    return "\n".join([*lines, *(f"   {line}" for line in estimates)])


def _verdict(engine: Engine, work: paper.Workload, found: Estimate) -> Iterator[str]:
    if not tf_devices.memory_limits().keys() & found.peaks.keys():
        return
    if workspace := max(found.workspaces.values(), default=0):
        yield f"Allowance for cuDNN's workspace, besides the peak: {units.size(workspace)}"
    rows = paper.largest_batch(engine, work, found)
    verdict = "The batch fits." if found.fits else "The batch does not fit."
    if rows:
        yield f"{verdict} The largest that would, with these settings, has about {rows} rows."
    else:
        yield f"{verdict} With these settings, no batch would."


def _sizes(engine: Engine, found: Estimate) -> Iterator[str]:
    limits = tf_devices.memory_limits()
    for device, peak in found.peaks.items():
        room = f" of {units.size(limits[device])}" if device in limits else ""
        yield f"Peak memory on {device}: {units.size(peak)}{room}"
    if weights := engine.template.weights:
        largest = max(weights, key=owners.bytes_of)
        yield f"Largest weight: {largest.path}, {units.size(owners.bytes_of(largest))}"
    host, totals = engine.host, collections.Counter[str]()
    for (source, target), count in cost.bytes_on_links(found.plan, found.size).items():
        totals["from" if source == host else "to" if target == host else "between"] += count
    yield (
        f"Copied in a step: {units.size(totals['from'])} from {host}, "
        f"{units.size(totals['to'])} to it, {units.size(totals['between'])} between the others"
    )
    if kept := sum(b.elements * item_size(b.parameters[0].wire) for b in found.plan.cached):
        yield f"Kept on the devices until assigned: {units.size(kept)} of weights"


def _owners(template: keras.Model, target: Target) -> str:
    if not target.spread:
        until = ', unless "auto" moves them' if target.auto else ""
        return f" Weights and optimizer on {target.layout.host}{until}"
    held: dict[str, int] = collections.Counter()
    for weight in template.weights:
        held[target.home_of(weight)] += owners.bytes_of(weight)
    shares = ", ".join(f"{units.size(size)} on {device}" for device, size in sorted(held.items()))
    return f" Weights spread, each with its optimizer slots: {shares}"


def _steps(program: Program, plan: Plan) -> list[str]:
    """Describe the forward pass. The backward pass is its mirror image."""
    reasons = {finding.subject: finding for finding in explain.findings(program, plan)}
    forward, lines = program.steps(program.results, effects=True), []
    roles, sections = program.trace.roles, collections.defaultdict[int, list[str]](list)
    pooling = [
        s for s in forward if isinstance(s, Transfer) and all(map(program.is_pooled, s.outputs))
    ]
    exchanges = sum(_holds_up_slices(step, forward) for step in pooling)
    forward = [step for step in forward if step not in pooling]
    for position, step in enumerate(forward):
        if isinstance(step, Transfer):
            if not step.way.scatters and _holds_up_slices(step, forward[position + 1 :]):
                where = _span(program, [program.partitioner.origin(v.name) for v in step.inputs])
                lines.append(f"Barrier: every slice waits for a {step.way.name.lower()} in {where}")
        elif _is_spread(step):
            stage, names = step.group.stage, [node.name for node in step.nodes if node.group]
            devices = ", ".join(replica[stage] for replica in plan.layout.replicas)
            label = f"Stage {stage}, spread" if plan.layout.stages > 1 else "Spread"
            sections[step.group.section] += names
            following = forward[position + 1 :]
            if not _goes_on(step, following):
                parts = f" ({len(sections)} sections)" if len(sections) > 1 else ""
                span = _span(program, list(itertools.chain(*sections.values())))
                lines.append(f"{label} over {devices}: {span}{parts}")
                sections.clear()
        else:
            lookups = [node.name for node in step.nodes if roles.get(node.name) is Role.LOOKUP]
            if lookups:
                owner = step.group.owner or plan.layout.host
                lines.append(f"Once, on {owner}: {_span(program, lookups)} (look-ups)")
            for subject in dict.fromkeys(explain.subject_of(program, n.name) for n in step.nodes):
                found = reasons.get(subject)
                if found and step.group.site is Site.DEVICE:
                    reason = f"its {found.op} op needs the whole batch"
                    lines.append(f"Once, on {found.device}: {subject} ({reason})")
    if exchanges:
        lines.append(f"Waits for batch norm's statistics: {exchanges} going forward")
    return lines


def _goes_on(subgraph: Subgraph, later: list[Step]) -> bool:
    """Tell whether the next section of the same stage follows, with nothing to wait for."""
    for position, step in enumerate(later):
        if isinstance(step, Subgraph) and step.group.site is Site.SLICES:
            is_same_stage = step.group.stage == subgraph.group.stage
            return is_same_stage and step.group.section >= subgraph.group.section
        if isinstance(step, Transfer) and not step.way.scatters:
            if _holds_up_slices(step, later[position + 1 :]):
                return False
    return False


def _is_spread(step: Step) -> bool:
    return isinstance(step, Subgraph) and step.group.site is Site.SLICES


def _holds_up_slices(transfer: Transfer, later: list[Step]) -> bool:
    waiting = set(transfer.outputs)
    for step in later:
        if not waiting.isdisjoint(step.inputs):
            if _is_spread(step):
                return True
            waiting.update(step.outputs)
    return False


def _span(program: Program, names: list[str]) -> str:
    """Name the first and the last of the outermost layers that made these ops."""
    spans = [span for span in map(program.span_of, names) if span]
    outermost = {}
    for span in spans:
        while (up := span.parent) and up.parent and not keras_graphs.functional_of(up.layer):
            span = up
        if not keras_graphs.functional_of(span.layer):
            outermost[span] = span.path
    inner = [span for span in outermost if span.parent] or outermost
    paths = [outermost[span] for span in sorted(inner, key=lambda span: span.start)]
    parts = [f"{len(paths)} layers, {paths[0]} to {paths[-1]}"] if paths[1:] else paths
    scores = len(spans) < sum(name in program.strategies for name in names)
    return ", and ".join(parts + ["the loss"] * scores) or "the inputs"
