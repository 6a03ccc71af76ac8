"""Put into words what was chosen for a call, and why."""

from replicate.driver import traffic
from replicate.driver.batch_run import Lowered, StepRecord
from replicate.driver.calls import Call
from replicate.emit.emitter import Executable
from replicate.ir.plans import Plan
from replicate.util import units
from replicate.util.shortcuts import Shortcut


def compiled(executable: Executable) -> str:
    reasons = list(filter(None, executable.obstacles_to_xla))
    count, since = len(executable.obstacles_to_xla), "; ".join(dict.fromkeys(reasons))
    if len(reasons) == count:
        return f"not compiled, since {since or 'none of it runs on the replicas'}"
    rest = f"In the others, {since}" if reasons else "XLA takes all their ops"
    return f"compiled in {count - len(reasons)} of {count} parts. {rest}"


def cached(call: Call, lowered: Lowered, plan: Plan) -> str:
    if count := sum(len(flat.parameters) for flat in plan.cached):
        return f"{count} weights cached on the GPUs, since the step does not assign them"
    obstacle = traffic.obstacle_to_caching(call, lowered.target)
    return f"no weights cached, since {obstacle or 'each is assigned, or does not travel'}"


def prefetched(record: StepRecord, plan: Plan) -> str:
    if plan.ahead:
        return f"{len(plan.ahead)} inputs prefetched, since they are large and come from the CPU"
    return f"no inputs prefetched, since {record.obstacle_to_prefetch or 'none is worth it'}"


def in_blocks(lowered: Lowered) -> str:
    capacity = lowered.target.capacity
    limit = f"{units.size(capacity.largest_whole)}, which is too much of a GPU"
    if count := len({block.of for block in lowered.trace.recorder.blocks.found.values()}):
        return f"{count} weights cut into blocks, since their layers take over {limit}"
    reason = f"none that can be takes over {limit}" if capacity.cuts else Shortcut.BLOCKS.why_off
    return f"no weights cut into blocks, since {reason}"
