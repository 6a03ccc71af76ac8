"""Report where a step's time goes, and what is most likely to shorten it."""

import dataclasses

import keras

from replicate._compat import tf_devices
from replicate.driver.options import Options
from replicate.util import units

_WORTH_MENDING = 0.15  # of the step
_WORTH_SPREADING = 2**20  # Fewer bytes of weights take no time to copy or to update.
_ENOUGH_TO_NORMALIZE = 16  # samples. Statistics of fewer cost accuracy.
_MEANINGS = {
    "input": "the devices wait for the next batch",
    "compute": "the forward and backward passes",
    "copies": "weights and gradients travel, and nothing hides them",
    "update": "the optimizer works, and nothing hides it",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """What `replicate.profile` measured. Print it to read it.

    Attributes:
        step_seconds: The time of one training step.
        peak_memory: The most bytes that each device held. For "CPU:0" that is the whole process.
        bottleneck: What limits the step: "input", "compute", "copies" or "update".
    """

    step_seconds: float
    peak_memory: dict[str, int]
    bottleneck: str
    _text: str

    def __repr__(self) -> str:
        return self._text


@dataclasses.dataclass
class Timings:
    """Seconds for one batch."""

    input: float  # It is timed alone.
    overlaps_input: bool
    whole: float  # This is the step on a batch that is at hand.
    without_update: float
    compute: float
    exchanges: float | None = None  # of batch norm's statistics, which count among the copies

    def parts(self) -> dict[str, float]:
        """Return what each part adds to the step. Noise must not make one negative."""
        without_update = min(self.without_update, self.whole)
        compute = min(self.compute, without_update)
        return {
            "input": max(self.input - self.whole * self.overlaps_input, 0.0),
            "compute": compute,
            "copies": without_update - compute,
            "update": self.whole - without_update,
        }


def report(
    timings: Timings,
    peaks: dict[str, int],
    options: Options,
    rows: int,
    fewest: int,
    trained: int,
    one_gpu: float | str,
) -> Profile:
    """`fewest` is the rows of the smallest slice, and `trained` the bytes of trainable weights.

    `one_gpu` is plain Keras's seconds for as many rows, or the reason that there are none.
    """
    parts, limits = timings.parts(), tf_devices.memory_limits()
    step = sum(parts.values())
    bottleneck = "input" if timings.input > timings.whole else max(parts, key=parts.__getitem__)
    lines = [f"A step on {rows} rows takes {units.duration(step)}. The bottleneck is {bottleneck}."]
    for name, seconds in parts.items():
        lines.append(
            f"  {name:<8}{units.duration(seconds):>10} {seconds / step:4.0%}  {_MEANINGS[name]}"
        )
    if timings.exchanges is not None:
        lines.append(_of_exchanges(timings.exchanges, step, fewest))
    if isinstance(one_gpu, str):
        lines.append(f"There is no speed-up over one GPU to give, because {one_gpu}.")
    else:
        count = len(options.layout.devices)
        lines.append(
            f"Speed-up over plain Keras on one GPU: {one_gpu / step:.2f}, on {count} devices."
        )
    for device, peak in peaks.items():
        room = f" of {units.size(limits[device])}" if device in limits else ""
        lines.append(f"Peak memory on {device}: {units.size(peak)}{room}")
    has_room = all(2 * peak < limits[device] for device, peak in peaks.items() if device in limits)
    waste = max(("input", "copies", "update"), key=parts.__getitem__)
    is_worth_mending = bottleneck == "compute" and parts[waste] > _WORTH_MENDING * step
    target = waste if is_worth_mending else bottleneck
    lines.append(f"Most likely to help: {_advice(target, timings, options, has_room, trained)}")
    return Profile(step, peaks, bottleneck, "\n".join(lines))


def _of_exchanges(seconds: float, step: float, fewest: int) -> str:
    cost = f"Batch norm's exchanges of statistics take {units.duration(seconds)}"
    cost += f", or {seconds / step:.0%} of the step."
    if fewest < _ENOUGH_TO_NORMALIZE:
        return cost
    return f"{cost} `sync_batch_norm=False` saves that, but gives another result."


def _advice(part: str, timings: Timings, options: Options, has_room: bool, trained: int) -> str:
    layout = options.layout
    if part == "input" and not timings.overlaps_input:
        return (
            "end the dataset with `.prefetch(tf.data.AUTOTUNE)`, so that it runs during the step."
        )
    if part == "input":
        return (
            "make batches faster, with `num_parallel_calls` and `.cache()` in a dataset, or with "
            "`workers` in a PyDataset."
        )
    if options.recompute and has_room:
        return "try `recompute=False`, since the GPUs have memory to spare."
    could_spread = has_room and trained >= _WORTH_SPREADING and not (options.spread or options.auto)
    if part != "compute" and could_spread:
        return 'pass `weights_device="spread"`, which moves this work from the CPU to the GPUs.'
    if part != "compute":
        return "use a larger batch. This part takes as long for any number of rows."
    if layout.micro_batches < 4 * (layout.stages - 1):
        return f"pass `micro_batches={4 * layout.stages}`, so that the stages wait less."
    if keras.config.dtype_policy().compute_dtype == "float32":
        return 'use mixed precision, with `keras.config.set_dtype_policy("mixed_float16")`.'
    return "use more GPUs. These spend most of the step on arithmetic."
