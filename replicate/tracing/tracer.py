"""Trace a call, again if need be, until the trace does what Keras's own call would do."""

import functools

import tensorflow as tf

from replicate._compat import tf_graphs
from replicate.parameters import layer_traits
from replicate.tracing import fixed_rows, ops, seed_threading
from replicate.tracing.comparison import Comparison
from replicate.tracing.spans import FixedRows, Span
from replicate.tracing.trace import Trace, TraceRequest, Untraceable, as_untraceable
from replicate.util.notices import logger

_MEASURES = ops.CONTAINERS | {"Shape", "Size"}  # A container may hold a measure.


def trace(call: TraceRequest) -> Trace:
    """Trace the call with the batch open, except in the code that needs to know its size.

    That may take several attempts. Code that has side effects gets just one.
    """
    rows = call.inputs.rows if isinstance(call.inputs.rows, int) else None
    fixed, direct = FixedRows(rows, everything=bool(rows and call.at_real_size)), set[int]()
    all_direct = False
    first_failure: Untraceable | None = None

    @functools.cache
    def as_on_one_device() -> tuple[Trace, Comparison] | Untraceable | None:
        if not rows or fixed.everything:
            return None
        real = Trace(call, None if all_direct else direct, FixedRows())
        try:
            real.run(call, fixed=True)
        except Exception as error:  # the model's own code, which may raise anything
            return _failure(error, real, call)
        return real, Comparison(real)

    while True:
        attempt = Trace(call, None if all_direct else direct, fixed)
        try:
            attempt.run(call)
        except Exception as error:  # the model's own code, which may raise anything
            logger.debug("An attempt to trace '%s' failed.", call.body.model.name, exc_info=True)
            failure, real = _failure(error, attempt, call), as_on_one_device()
            suspects = [*attempt.recorder.failed, *[None] * call.body.scores]
            if isinstance(real, tuple) and _fix(fixed, suspects, real[0], 1):
                continue
            # Where Keras's own trace fails too, its error is the one to show.
            failure = real if isinstance(real, Untraceable) else failure
            first_failure = first_failure or failure
            may_want_a_variable = isinstance(failure.__cause__, AttributeError) and not all_direct
            if not may_want_a_variable or call.body.code.effect:
                raise first_failure from first_failure.__cause__
            all_direct = True  # code such as an inner tape wants a variable, and not its value
            as_on_one_device.cache_clear()
            continue
        needed = attempt.variables.needed_directly()
        needed |= seed_threading.needed_directly(attempt, call.mode.differentiated)
        if more := needed - direct:
            if call.body.code.effect:
                raise Untraceable("it uses a variable both inside and outside a function", None)
            direct |= more
            as_on_one_device.cache_clear()
            continue
        real = as_on_one_device() if _is_in_doubt(attempt, call) and call.is_new(attempt) else None
        if isinstance(real, Untraceable):
            raise real
        suspects = real[1].differing(attempt) if real else []
        if not (real and _fix(fixed, suspects, real[0], len(suspects))):
            with attempt.graph.as_default(), tf.device(None):
                seed_threading.thread(attempt, call.mode.differentiated)
                if rows and (fixed.kinds or fixed.everything):
                    fixed_rows.reopen(attempt, rows)
            return attempt


def _is_in_doubt(attempt: Trace, call: TraceRequest) -> bool:
    """Tell whether a trace at the real size might differ from this open one.

    A layer of Keras's own that measured nothing, as an augmentation in inference, has read no size.
    """
    measuring = (attempt.op_spans[op.name] for op in attempt.operations if op.type in _MEASURES)
    return call.inputs.has_rows and (
        attempt.scored
        or call.inputs.differ_in_length
        or layer_traits.has_own_code(call.body.model)
        or any(
            layer_traits.is_preprocessing(each.layer)
            for span in set(filter(None, measuring))
            for each in span.and_enclosing()
        )
    )


def _failure(error: Exception, attempt: Trace, call: TraceRequest) -> Untraceable:
    failed = attempt.recorder.failed
    if failed:
        tf_graphs.append_to_error(
            error, f"Raised by layer '{failed[0].path}' on device {call.device}."
        )
    return as_untraceable(error, failed[0].layer if failed else None)


def _fix(fixed: FixedRows, suspects: list[Span | None], real: Trace, most: int) -> bool:
    """Have code of the first suspects' kinds traced at the real size.

    Return False if none is new.
    """
    kinds = [type(span and span.layer) for span in suspects]
    if kinds := [kind for kind in kinds if kind not in fixed.kinds][:most]:
        names = ", ".join("the loss" if k is type(None) else k.__name__ for k in kinds)
        logger.info("Tracing at the batch's real size, which it may read in Python: %s.", names)
        fixed.kinds, fixed.shapes = {*fixed.kinds, *kinds}, real.recorder.shapes
    return bool(kinds)
