"""Say what a device needed when it ran out of memory, and which settings would fit."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from replicate._compat import tf_devices
from replicate.driver.engine import Engine
from replicate.driver.options import Options
from replicate.emit import errors
from replicate.emit.errors import OutOfMemory, is_for_want_of_memory
from replicate.estimates import paper
from replicate.estimates.estimate import Estimate
from replicate.estimates.lifetimes import Holdings
from replicate.ir.layout import Layout, is_gpu
from replicate.lowering.stage_cuts import CannotCut
from replicate.parameters.owners import bytes_of
from replicate.util import devices, units, waiting

_MOST_LAYERS, _MOST_SETTINGS = 3, 4


@contextlib.contextmanager
def explained(
    engine: Engine, work: Callable[[], paper.Workload | None] = lambda: None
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
        lines = list(_lines(engine, work() or paper.declared(engine), cause))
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


def _lines(engine: Engine, work: paper.Workload | None, cause: tf.errors.OpError) -> Iterator[str]:
    message = cause.message
    found, limits = paper.estimate_if_possible(engine, work), tf_devices.memory_limits()
    named = re.search(r"(GPU|CPU):(\d+) (?:by allocator|in order to run)", message)
    named = named or re.search(r"(GPU)[:_](\d+)", message)
    peaks = found.peaks if found else {}
    fullest = max(engine.layout.devices, key=lambda device: peaks.get(device, 0))
    device = ":".join(named.groups()) if named else fullest
    room = f" It has {units.size(limits[device])}." if device in limits else ""
    if not found or not work or device not in peaks:
        total = units.size(sum(map(bytes_of, engine.template.weights)))
        yield f"{device} ran out of memory.{room} The model's weights take {total}."
        yield "This step cannot be estimated, so no setting is known to fit."
        return
    step = "A training step" if work.name == "train_step" else "A step"
    guess = f" of a guessed length, {paper.DEFAULT_ROWS}," if work.has_open_length else ""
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
    elif is_gpu(device) and paper.fits(found):
        yield "That should fit. Another model, program or large tensor may be holding memory."
    if settings := list(
        _settings_that_fit(engine, work.with_rows(found.slices.rows), found, device)
    ):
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
    engine: Engine, work: paper.Workload, present: Estimate, device: str
) -> Iterator[str]:
    """Yield single changes that fit. If there are none, try each with `recompute` as well."""

    def lines(base: Options, prefix: str) -> Iterator[str]:
        for family in _changes(base, work, present.slices.held[0], device):
            for text, options, own in family:
                with contextlib.suppress(CannotCut):  # The model has too few layers for the stages.
                    found = paper.estimate_if_possible(engine, own, options)
                    if found and paper.fits(found) and found.peaks[device] < present.peaks[device]:
                        peak = max(found.peaks[on] for on in {device, *options.layout.devices})
                        yield f"  {prefix}{text}: about {units.size(peak)}"
                        break

    found = list(lines(engine.options, ""))
    if not found and not engine.options.recompute:
        found = list(lines(dataclasses.replace(engine.options, recompute=True), "recompute=True, "))
    yield from found


Change = tuple[str, Options, paper.Workload]


def _changes(
    options: Options, work: paper.Workload, own_rows: int, device: str
) -> Iterator[list[Change]]:
    """Yield each kind of change, from its mildest form to its strongest."""
    layout, rows = options.layout, work.rows or 1
    place = "CPU:0" if is_gpu(device) else "spread"
    if options.weights_device != place:
        yield [(f'weights_device="{place}"', options.with_weights_on(place), work)]
    factors = [n for n in (2, 4, 8, 16, 32) if n <= own_rows]

    def laid_out(stages: int, micro_batches: int) -> Options:
        replicas = devices.into_replicas(layout.devices, stages)
        cuts = options.stages if stages == layout.stages else stages
        own = Layout(layout.host, replicas, micro_batches)
        return dataclasses.replace(options, layout=own, stages=cuts)

    if is_gpu(device):
        counts = [layout.micro_batches * factor for factor in factors]
        yield [(f"micro_batches={n}", laid_out(layout.stages, n), work) for n in counts]
        if not options.recompute:
            yield [("recompute=True", dataclasses.replace(options, recompute=True), work)]
        more = range(layout.stages + 1, len(layout.devices) + 1)
        pairs = [(n, min(4 * n, own_rows * n)) for n in more if not len(layout.devices) % n]
        yield [(f"stages={n}, micro_batches={m}", laid_out(n, m), work) for n, m in pairs]
    yield [(f"a batch of {rows // n} rows", options, work.with_rows(rows // n)) for n in factors]
