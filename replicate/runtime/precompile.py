"""Compile a step's programs side by side, before its first run.

Left to itself XLA compiles each when its inputs have come, so a GPU's are compiled one by one.
"""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from replicate.ir.actions import Action, Slot
from replicate.ir.graph import Subgraph
from replicate.lowering.concrete_shapes import ConcreteShapes
from replicate.lowering.kernels import Kernel, plain_function
from replicate.runtime.batch_run import BatchRun
from replicate.runtime.process_group import ProcessGroup
from replicate.util.notices import logger

_MOST_AT_ONCE = 4  # for each device, as each holds its inputs and results meanwhile


def compile_side_by_side(runs: Sequence[BatchRun], devices: int) -> None:
    """Run each program once on zeros, if there are cores to spare. Nothing is changed."""
    threads = min(os.cpu_count() or 1, _MOST_AT_ONCE * devices)
    if threads < 2 * devices:
        return
    jobs = dict(job for run in runs for job in _jobs(run))
    if len(jobs) <= devices:
        return
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(make()) for make in jobs.values()]
        for future in futures:
            try:
                future.result()
            except tf.errors.OpError:  # Zeros may fail a check, or the programs may not all fit.
                logger.info("A program is left for the step itself to compile.", exc_info=True)


def _jobs(run: BatchRun) -> Iterator[tuple[Hashable, Callable[[], Callable[[], object]]]]:
    """Yield each compiled call whose shapes are known, with a key that equal calls share."""
    executable, slices = run.executable, run.lowered.slices
    if executable is None or not isinstance(slices.rows, int):
        return
    shapes_for = functools.cache(functools.partial(run.lowered.shapes, executable.plan.steps))
    for action, specs in executable.specs.items():
        assert isinstance(action.work, Subgraph)
        kernel = executable.kernels[action.work]
        if isinstance(kernel, Kernel) and kernel.compiled and action.part is not None:
            shapes = shapes_for(slices.held[action.part])
            own = [
                s and _concrete(s, slot, shapes)
                for s, slot in zip(specs, action.reads, strict=True)
            ]
            if all(spec.shape.is_fully_defined() for spec in own if spec):
                key = kernel.function(), action.device, tuple(own), len(action.writes)
                yield key, functools.partial(_on_zeros, run, action, own, shapes)


def _concrete(spec: tf.TensorSpec, slot: Slot, shapes: ConcreteShapes) -> tf.TensorSpec:
    if spec.shape.is_fully_defined():
        return spec
    return tf.TensorSpec(shapes.of(slot.name.partition("@")[0]), spec.dtype)


def _on_zeros(
    run: BatchRun, action: Action, specs: list[tf.TensorSpec | None], shapes: ConcreteShapes
) -> Callable[[], object]:
    """Return a job that makes the call from a graph, as only then is it the step's own program."""
    given = {slot: spec for slot, spec in zip(action.reads, specs, strict=True) if spec}

    def call(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        assert run.executable
        inputs = list(map(dict(zip(given, tensors, strict=True)).get, action.reads))
        with tf.device(action.device):
            made = run.executable.perform(action, inputs, run.lowered.slices, ProcessGroup())
        return [tensor for tensor in made if tensor is not None]

    function = plain_function(call, list(given.values()))

    def job() -> None:
        with tf.device(action.device):
            known = (shapes.constants.get(slot.name, 0) for slot in given)
            pairs = zip(known, given.values(), strict=True)
            function(*(tf.broadcast_to(tf.cast(n, spec.dtype), spec.shape) for n, spec in pairs))

    return job
