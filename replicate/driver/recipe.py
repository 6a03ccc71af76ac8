"""Run one call of a layer on the devices. Set the logger `replicate` to INFO to see each choice."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from replicate.driver import choices
from replicate.driver.batch_run import BatchRun
from replicate.driver.calls import Call, Request
from replicate.driver.engine import Engine
from replicate.driver.lower import lower
from replicate.lowering import compile_cache
from replicate.tracing.body import Body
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
        logger.info("'%s' is %s.", name, choices.compiled(batch.executable))
        logger.info("'%s' has %s.", name, choices.cached(call, lowered, plan))
        logger.info("'%s' has %s.", name, choices.prefetched(request.record, plan))
        logger.info("'%s' has %s.", name, choices.in_blocks(lowered))
    return results
