"""Time a training step, and find each part's share by leaving it out."""

import contextlib
import functools
import itertools
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from replicate._compat import keras_graphs, keras_loops, keras_variables, tf_datasets, tf_devices
from replicate.diagnostics.arguments import check_parallel
from replicate.diagnostics.profile_report import Profile, Timings, report
from replicate.driver.engine import Engine
from replicate.emit.errors import is_for_want_of_memory
from replicate.emit.process_group import ALONE
from replicate.estimates import out_of_memory
from replicate.feeding import borrowed_batches
from replicate.model import ParallelModel
from replicate.parameters import layer_traits, xla_support
from replicate.parameters.owners import bytes_of
from replicate.plan.omissions import Omit
from replicate.steps import step_state
from replicate.tracing import scratch_traces
from replicate.tracing.tensors import Nest, leading_size, tensors_in
from replicate.tuning import trials
from replicate.util import limits
from replicate.util.notices import logger, summary_of

_READ_AHEAD = 3  # batches. Keras has read some already, to learn their shapes.
_MOST_BATCHES, _SECONDS = 30, 1.0
_BORROWED = 6  # of a generator's batches, which are kept until they are given back


def profile(
    parallel: ParallelModel, x: Any, y: Any = None, batch_size: int | None = None
) -> Profile:
    """Measure where a training step's time and memory go. The model is left as it was.

    It takes about as long as two first steps, and reads up to 30 batches of the data. Those that
    it takes from a generator come first in the next `fit` that is given that generator.

    Args:
        parallel: The result of `to_multi_gpu`, compiled.
        x: The data, in any form that `fit` takes.
        y: The targets, if `x` does not hold them.
        batch_size: As for `fit`.

    Returns:
        A report with `.step_seconds`, `.peak_memory` and `.bottleneck`. Printing it shows each
        part's share, the speed-up over one GPU, and the change that is most likely to help.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        >>> parallel = replicate.to_multi_gpu(model, gpus=2)
        >>> parallel.compile("adam", "mse")
        >>> report = replicate.profile(parallel, np.ones((64, 8)), np.ones((64, 1)))
        >>> report.bottleneck in ("input", "compute", "copies", "update")
        True
    """
    _check(parallel, batch_size)
    engine = parallel._engine
    with tf.device("CPU:0"):
        if isinstance(x, types.GeneratorType):
            first, input_seconds = _time_input(borrowed_batches.borrow(x, _BORROWED))
            dataset = keras_loops.dataset_of((first for _ in range(2)), y, batch_size)
            batch = next(iter(dataset))
        else:
            dataset = keras_loops.dataset_of(x, y, batch_size)
            batch, input_seconds = _time_input(iter(dataset))
    parallel.make_train_function()
    work, spec = parallel._steps.workload("train_step", batch), dataset.element_spec
    with out_of_memory.explained(engine, lambda: work), contextlib.ExitStack() as stack:
        stack.enter_context(step_state.keeping_attributes(parallel.template))
        if engine.target.has_choices:
            parallel._tuned_step("train").plan(batch, spec)
            parallel.train_function = None  # It may have been traced under other settings.
        step = functools.partial(parallel._new_step, "train")
        gpus = [gpu for gpu in tf_devices.memory_limits() if gpu in engine.target.layout.devices]
        trial = stack.enter_context(trials.Trial(parallel, batch, spec, engine.process_group))
        whole = trial.seconds(
            step(),
            lambda: [tf.config.experimental.reset_memory_stats(gpu) for gpu in gpus],
        )
        peaks = {"CPU:0": _process_peak()}
        peaks |= {gpu: tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in gpus}
        omitted = Omit.UPDATE, Omit.UPDATE | Omit.COPIES
        without_update, compute = (trial.seconds(step(omit=o)) for o in omitted)
        exchanges = None
        if _waits_for_batch_norm(engine):
            exchanges = max(whole - trial.seconds(step(omit=Omit.EXCHANGES)), 0)
        one_gpu = _on_one_gpu(parallel, batch)
    timings = Timings(
        input_seconds, _is_prefetched(dataset), whole, without_update, compute, exchanges
    )
    trained = sum(map(bytes_of, parallel.trainable_weights))
    rows = work.rows or 1
    fewest = min(engine.target.slices(rows).sizes)
    return report(timings, peaks, engine.target, rows, fewest, trained, one_gpu)


def _waits_for_batch_norm(engine: Engine) -> bool:
    is_whole = not engine.target.normalizes_slices and engine.target.divides_batches
    return is_whole and layer_traits.trains_batch_norm(engine.template)


def _check(parallel: ParallelModel, batch_size: int | None) -> None:
    check_parallel(parallel)
    if batch_size is not None:
        limits.check_count("batch_size", batch_size)
    if not parallel.compiled or parallel.run_eagerly:
        raise ValueError(
            "Expected a model that is compiled, and does not run eagerly. Call `compile` without "
            "`run_eagerly=True` before `profile`."
        )
    if parallel._engine.process_group.sharded:
        raise ValueError(
            "Expected every worker to hold whole batches. Received: a cluster with `sharded=True`. "
            "Profile it with `sharded=False`, or on one machine."
        )


def _time_input(batches: Iterator[Nest]) -> tuple[Nest, float]:
    """Return the first batch, and the mean time that a later one takes to make."""
    first, times = next(batches, None), list[float]()
    if first is None:
        raise ValueError("Expected at least one batch. Received: data that is empty.")
    start = time.perf_counter()
    for _ in itertools.islice(batches, _MOST_BATCHES - 1):
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
        if len(times) > _READ_AHEAD + 1 and sum(times) > _SECONDS:
            break
    steady = times[_READ_AHEAD:] or times[-1:] or [0.0]
    return first, sum(steady) / len(steady)


def _is_prefetched(dataset: tf.data.Dataset) -> bool:
    earlier = tf_datasets.inputs_of(dataset)
    return tf_datasets.is_prefetched(dataset) or any(map(_is_prefetched, earlier))


def _process_peak() -> int:
    import resource  # Windows lacks it, and must still be able to import this library.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _on_one_gpu(parallel: ParallelModel, batch: Nest) -> float | str:
    """Return plain Keras's seconds for this many rows, or the reason that it has none.

    It is timed on one replica's rows, with copies of the variables.
    """
    engine, template = parallel._engine, parallel.template
    device, variables = engine.target.layout.devices[0], step_state.variables_of(template)
    if sum(map(bytes_of, variables)) > tf_devices.memory_limits().get(device, float("inf")):
        return "one cannot hold the model"
    layers, rows = keras_graphs.layers_in(template), leading_size(tensors_in(batch)[0])
    graph = keras_graphs.functional_of(template)
    is_fixed = layer_traits.rnn_states(layers) or (graph and graph.inputs[0].shape[0])
    own = rows if is_fixed else max(engine.target.rows_by_replica(rows))
    compiled = bool(parallel._steps.jit_compile) and device.startswith("GPU")
    compiled = compiled and all(map(xla_support.supports_xla, layers))
    step = tf.function(
        lambda data: template.train_step(data), jit_compile=compiled, autograph=False
    )
    try:
        copies = ((variable, keras_variables.copy_of(variable)) for variable in variables)
        with (
            tf.device(device),
            keras_variables.stored_in(copies),
            scratch_traces.uncached(template),
        ):
            share = tf.nest.map_structure(lambda part: _first_rows(part, rows, own), batch)
            step(share)
            return trials.quickest(lambda: step(share), ALONE) * rows / own
    except tf.errors.OpError as error:
        logger.info("One device cannot train '%s'.", template.name, exc_info=True)
        if is_for_want_of_memory(error):
            return "one cannot hold the model"
        return f"plain Keras fails there ({summary_of(error)})"


def _first_rows(part: Nest, rows: int, count: int) -> Nest:
    if not tf.is_tensor(part) or part.shape[:1].as_list() != [rows]:
        return part
    if isinstance(part, tf.SparseTensor):
        return tf.sparse.slice(part, [0] * part.shape.rank, [count, *part.shape[1:]])
    return part[:count]
