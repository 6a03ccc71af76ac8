"""Run one call of a layer on the devices. Set the logger `replicate` to INFO to see each choice."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from replicate.driver import traffic
from replicate.driver.batch_run import BatchRun, StepRecord
from replicate.driver.calls import Call, Request
from replicate.driver.engine import Engine
from replicate.driver.lower import lower
from replicate.driver.lowered import Lowered
from replicate.emit.emitter import Executable
from replicate.ir.plans import Plan
from replicate.lowering import compile_cache
from replicate.tracing.body import Body
from replicate.util import units
from replicate.util.notices import logger
from replicate.util.shortcuts import Shortcut

T = TypeVar("T")


def run(engine: Engine, request: Request, body: Body, finish: Callable[[BatchRun], T]) -> T:
    """Take the call through the five phases. `finish` asks for its outputs, or for an update."""
    # Every variable must exist, and be on its owner, before the call is traced.
    engine.finish_building(body, request)
    target = engine.place_variables(request.retarget)

    # Trace, shard and lower.
    call = Call.of(engine.template, body, request, engine.host)
    lowered = lower(call, target, engine.memo)

    if request.mode.jit_compile and target.policy.uses(Shortcut.COMPILE_CACHE):
        compile_cache.open_for(engine.template)
    batch = engine.start(call, lowered)

    # Plan and emit.
    results = finish(batch)

    is_news = lowered.is_new or not tf.executing_eagerly()
    if is_news and batch.executable and logger.isEnabledFor(logging.INFO):
        name, plan = body.model.name, batch.executable.plan
        logger.info("'%s' is %s.", name, _compiled(batch.executable))
        logger.info("'%s' has %s.", name, _cached(call, lowered, plan))
        logger.info("'%s' has %s.", name, _prefetched(request.record, plan))
        logger.info("'%s' has %s.", name, _in_blocks(lowered))
        logger.info("'%s' has %s.", name, _in_chunks(lowered))
    return results


def _compiled(executable: Executable) -> str:
    reasons = list(filter(None, executable.obstacles_to_xla))
    count, since = len(executable.obstacles_to_xla), "; ".join(dict.fromkeys(reasons))
    if len(reasons) == count:
        return f"not compiled, since {since or 'none of it runs on the replicas'}"
    rest = f"In the others, {since}" if reasons else "XLA takes all their ops"
    return f"compiled in {count - len(reasons)} of {count} parts. {rest}"


def _cached(call: Call, lowered: Lowered, plan: Plan) -> str:
    if count := sum(len(flat.parameters) for flat in plan.cached):
        return f"{count} weights cached on the GPUs, since the step does not assign them"
    obstacle = traffic.obstacle_to_caching(call, lowered.target)
    return f"no weights cached, since {obstacle or 'each is assigned, or does not travel'}"


def _prefetched(record: StepRecord, plan: Plan) -> str:
    if plan.ahead:
        return f"{len(plan.ahead)} inputs prefetched, since they are large and come from the CPU"
    return f"no inputs prefetched, since {record.obstacle_to_prefetch or 'none is worth it'}"


def _in_chunks(lowered: Lowered) -> str:
    program = lowered.planner.program
    if count := sum(not loop.order for loop in program.chunk_loops.values()):
        return f"{count} parts that take a sequence in chunks, since it is too large for them whole"
    if not lowered.target.policy.uses(Shortcut.CHUNKS):
        return f"no sequence in chunks, since {Shortcut.CHUNKS.why_off}"
    has_large = program.chunk_limits.oversized
    return f"no sequence in chunks, since {'its ops mix the positions' if has_large else 'it fits'}"


def _in_blocks(lowered: Lowered) -> str:
    capacity = lowered.target.capacity
    limit = f"{units.size(capacity.largest_whole)}, the most that a GPU is given whole"
    if count := len({block.of for block in lowered.trace.recorder.blocks.found.values()}):
        return f"{count} weights cut into blocks, since their matrices exceed {limit}"
    reason = f"no stock layer exceeds {limit}" if capacity.cuts else Shortcut.BLOCKS.why_off
    return f"no weights cut into blocks, since {reason}"
