"""Compile a step's programs before its first run: side by side, and once for all equal GPUs.

Left to itself XLA compiles each when its inputs have come. So a GPU's are compiled one by one, and
every GPU starts on the same one before any has it to share.
"""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from replicate._compat import keras_variables, tf_graphs
from replicate.driver.batch_run import BatchRun
from replicate.emit.process_group import ALONE
from replicate.ir.actions import Action, Slot
from replicate.ir.graph import Subgraph, Update
from replicate.ir.layout import is_gpu
from replicate.lowering.concrete_shapes import ConcreteShapes
from replicate.lowering.kernels import Kernel, plain_function
from replicate.util.notices import logger

_MOST_AT_ONCE = 4  # for each device, as each holds its inputs and results meanwhile


Job = Callable[[], Callable[[], object]]  # It is made in this thread, and run in another.


def compile_ahead(runs: Sequence[BatchRun], devices: int, is_shared: bool) -> None:
    """Run programs on zeros, if there are cores to spare or one GPU's program serves all.

    Nothing is changed.
    """
    threads = min(os.cpu_count() or 1, _MOST_AT_ONCE * devices)
    if threads < 2 * devices and not is_shared:
        return
    programs: dict[Hashable, dict[str, Job]] = collections.defaultdict(dict)
    for run in runs:
        for program, device, job in _jobs(run, is_shared):
            programs[program][device] = job
    each = [list(own.values()) for own in programs.values()]
    if is_shared:  # The GPUs take turns, as each has only so much memory.
        jobs = [own[i % len(own)] for i, own in enumerate(each) if own[1:]]
    else:
        jobs = [job for own in each for job in own] if sum(map(len, each)) > devices else []
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(make()) for make in jobs]
        for future in futures:
            try:
                future.result()
            except tf.errors.OpError:  # Zeros may fail a check, or the programs may not all fit.
                logger.info("A program is left for the step itself to compile.", exc_info=True)


def _jobs(run: BatchRun, with_updates: bool) -> Iterator[tuple[Hashable, str, Job]]:
    """Yield each compiled call whose shapes are known: its program's key, its device and a job."""
    executable, slices = run.executable, run.lowered.slices
    if executable is None or not isinstance(slices.rows, int):
        return
    shapes_for = functools.cache(functools.partial(run.lowered.shapes, executable.plan.steps))
    for action, specs in executable.specs.items():
        assert isinstance(action.work, Subgraph | Update)
        kernel, is_update = executable.kernels[action.work], isinstance(action.work, Update)
        is_wanted = with_updates and is_gpu(action.device) if is_update else action.part is not None
        if isinstance(kernel, Kernel) and kernel.compiled and is_wanted:
            own, constants = specs, {}
            if action.part is not None:
                shapes = shapes_for(slices.held[action.part])
                pairs = zip(specs, action.reads, strict=True)
                own, constants = [s and _concrete(s, n, shapes) for s, n in pairs], shapes.constants
            if all(spec.shape.is_fully_defined() for spec in own if spec):
                key = kernel.function(), tuple(own), len(action.writes)
                yield key, action.device, functools.partial(_on_zeros, run, action, own, constants)


def _concrete(spec: tf.TensorSpec, slot: Slot, shapes: ConcreteShapes) -> tf.TensorSpec:
    if spec.shape.is_fully_defined():
        return spec
    return tf.TensorSpec(shapes.of(slot.name), spec.dtype)


def _on_zeros(
    run: BatchRun,
    action: Action,
    specs: list[tf.TensorSpec | None],
    constants: Mapping[str, object],
) -> Callable[[], object]:
    """Return a job that makes the call from a graph, as only then is it the step's own program."""
    given = {slot: spec for slot, spec in zip(action.reads, specs, strict=True) if spec}

    def call(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        assert run.executable
        inputs = list(map(dict(zip(given, tensors, strict=True)).get, action.reads))
        with tf.device(action.device):
            made = run.executable.perform(action, inputs, run.lowered.slices, ALONE)
        return [tensor for tensor in made if tensor is not None] or [tf.constant(0)]

    handle = tf.TensorSpec((), tf.resource)
    function = plain_function(call, [handle if _is_variable(s) else s for s in given.values()])

    def job() -> None:
        with tf.device(action.device):
            function(*(_zeros(spec, constants.get(slot.name, 0)) for slot, spec in given.items()))

    return job


def _is_variable(spec: tf.TensorSpec) -> bool:
    return spec.name == tf_graphs.VARIABLE


def _zeros(spec: tf.TensorSpec, value: object) -> tf.Tensor:
    """Return a stand-in for an input. An update is given variables of its own."""
    tensor = tf.broadcast_to(tf.cast(value, spec.dtype), spec.shape)
    return keras_variables.new_handle(tensor) if _is_variable(spec) else tensor
