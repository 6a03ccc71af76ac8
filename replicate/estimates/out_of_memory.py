"""Say what a device needed when it ran out of memory, and which settings would fit."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from replicate._compat import tf_devices
from replicate.driver.engine import Engine
from replicate.driver.target import DEFAULT_ROWS, Retarget, Target, unchanged
from replicate.emit import errors
from replicate.emit.errors import OutOfMemory, is_for_want_of_memory
from replicate.estimates import paper
from replicate.estimates.estimate import Estimate
from replicate.estimates.lifetimes import Holdings
from replicate.ir.layout import Layout, is_gpu
from replicate.lowering.stage_cuts import CannotCut
from replicate.parameters.owners import bytes_of
from replicate.util import devices, units, waiting

_INEXACT = ", but batch norm then gives another result"
_MOST_LAYERS, _MOST_SETTINGS = 3, 4


@contextlib.contextmanager
def explained(
    engine: Engine,
    work: Callable[[], paper.Workload | None] = lambda: None,
    retarget: Retarget = unchanged,
) -> Iterator[None]:
    """Raise a short error in place of TensorFlow's, which becomes its cause.

    `work` describes the step that was running. By default it is one on the declared inputs.
    """
    try:
        yield
    except OutOfMemory as error:
        raise error from error.original
    except tf.errors.OpError as error:
        if not is_for_want_of_memory(error):
            raise
        cause = error
    else:
        return
    waiting.begin("a device ran out of memory; looking for settings that fit")
    with tf.init_scope():
        step = work() or paper.declared(engine)
        lines = list(_lines(engine, retarget(engine.target), step, cause))
    if words := errors.words_of_cudnn(cause):
        lines.append(f'TensorFlow said "{words}". If no setting helps, check cuDNN\'s version.')
    short = OutOfMemory(None, None, "\n".join(lines))
    short.original = cause
    raise short from cause


@contextlib.contextmanager
def while_building(host: str) -> Iterator[None]:
    """Explain an error that comes before there is a model to estimate."""
    try:
        yield
    except tf.errors.OpError as cause:
        if not is_gpu(host) or not is_for_want_of_memory(cause):
            raise
        message = (
            f"{host} ran out of memory as the model was built there. It has "
            f'{units.size(tf_devices.memory_limits()[host])}. Pass `weights_device="auto"`, which '
            "builds the model on the CPU and then finds a setting that fits."
        )
        raise OutOfMemory(None, None, message) from cause


def _lines(
    engine: Engine, target: Target, work: paper.Workload | None, cause: tf.errors.OpError
) -> Iterator[str]:
    message = cause.message
    found, limits = paper.estimate_if_possible(engine, work, target), tf_devices.memory_limits()
    named = re.search(r"(GPU|CPU):(\d+) (?:by allocator|in order to run)", message)
    named = named or re.search(r"(GPU)[:_](\d+)", message)
    peaks = found.peaks if found else {}
    fullest = max(target.layout.devices, key=lambda device: peaks.get(device, 0))
    device = ":".join(named.groups()) if named else fullest
    room = f" It has {units.size(limits[device])}." if device in limits else ""
    if not found or not work or device not in peaks:
        total = units.size(sum(map(bytes_of, engine.template.weights)))
        yield f"{device} ran out of memory.{room} The model's weights take {total}."
        yield "This step cannot be estimated, so no setting is known to fit."
        return
    step = "A training step" if work.name == "train_step" else "A step"
    guess = f" of a guessed length, {DEFAULT_ROWS}," if work.has_open_length else ""
    yield (
        f"{device} ran out of memory.{room} {step} on {found.slices.rows} rows{guess} needs about "
        f"{units.size(peaks[device])} there."
    )
    yield from _shares(found.holdings[device])
    if is_gpu(device) and errors.is_for_a_workspace(cause):
        yield (
            "A convolution or an RNN found no room. Its workspace is not in these figures, and "
            "shrinks with the number of samples that a GPU takes at once."
        )
    elif is_gpu(device) and found.fits:
        yield "That should fit. Another model, program or large tensor may be holding memory."
    work = work.with_rows(found.slices.rows)
    if settings := _settings_that_fit(engine, target, work, found, device):
        yield "By the same estimate, each of these settings would fit:"
        yield from settings[:_MOST_SETTINGS]
    else:
        yield "By the same estimate no setting would fit. Use shorter inputs or a smaller model."


def _shares(held: Holdings) -> Iterator[str]:
    kinds, layers = collections.Counter[str](), collections.Counter[str]()
    for (kind, layer), size in held.items():
        kinds[kind] += size
        layers[layer] += size * bool(layer)
    yield "  " + ", ".join(f"{kind} {units.size(size)}" for kind, size in (+kinds).most_common())
    yield "These layers take the most:"
    for layer, size in (+layers).most_common(_MOST_LAYERS):
        yield f"  {layer}: {units.size(size)}"


def _settings_that_fit(
    engine: Engine, target: Target, work: paper.Workload, present: Estimate, device: str
) -> list[str]:
    """Return single changes that fit. If there are none, try each with `recompute` as well."""

    is_exact = not present.program.trace.recorder.normalized

    def lines(base: Target, prefix: str) -> Iterator[str]:
        for family in _changes(base, work, present.slices.held[0], device):
            for text, changed, own in family:
                with contextlib.suppress(CannotCut):  # The model has too few layers for the stages.
                    found = paper.estimate_if_possible(engine, own, changed)
                    if found and found.fits and found.peaks[device] < present.peaks[device]:
                        peak = max(found.peaks[on] for on in {device, *changed.layout.devices})
                        differs = is_exact and bool(found.program.trace.recorder.normalized)
                        yield f"  {prefix}{text}: about {units.size(peak)}{_INEXACT * differs}"
                        break

    found = list(lines(target, ""))
    if found or target.recompute:
        return found
    return list(lines(dataclasses.replace(target, recompute=True), "recompute=True, "))


Change = tuple[str, Target, paper.Workload]


def _changes(
    target: Target, work: paper.Workload, own_rows: int, device: str
) -> Iterator[list[Change]]:
    """Yield each kind of change, from its mildest form to its strongest."""
    layout, rows = target.layout, work.rows or 1
    place = "CPU:0" if is_gpu(device) else "spread"
    if target.weights_device != place:
        yield [(f'weights_device="{place}"', target.with_weights_on(place), work)]
    factors = [n for n in (2, 4, 8, 16, 32) if n <= own_rows]

    def laid_out(stages: int, micro_batches: int) -> Target:
        own = Layout(layout.host, devices.into_replicas(layout.devices, stages), micro_batches)
        counted = dataclasses.replace(target, layout=own, auto_micro_batches=False)
        if stages == layout.stages:
            return counted
        counts = (len(own.replicas),) * len(target.replica_counts)
        return dataclasses.replace(
            counted, stages=stages, replica_counts=counts, shares=None, stage_shares=None
        )

    if is_gpu(device):
        counts = [layout.micro_batches * factor for factor in factors]
        yield [(f"micro_batches={n}", laid_out(layout.stages, n), work) for n in counts]
        if not target.recompute:
            yield [("recompute=True", dataclasses.replace(target, recompute=True), work)]
        more = range(layout.stages + 1, len(layout.devices) + 1)
        pairs = [(n, min(4 * n, own_rows * n)) for n in more if not len(layout.devices) % n]
        yield [(f"stages={n}, micro_batches={m}", laid_out(n, m), work) for n, m in pairs]
    yield [(f"a batch of {rows // n} rows", target, work.with_rows(rows // n)) for n in factors]
