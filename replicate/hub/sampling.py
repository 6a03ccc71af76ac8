"""Have KerasHub's sampler, on each slice of the prompts, do what it does on the whole batch.

Three things tie the prompts together. The loop begins at the end of the shortest one. A prompt's
random numbers depend on its position in the batch. And the loop ends when all have stopped.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from replicate.parameters import layer_traits
from replicate.tracing.tensors import Nest, filled, tensors_in
from replicate.util.changes import current, overridden

Stops = tuple[int, ...] | None


class Part(NamedTuple):
    inputs: Nest
    positions: tf.Tensor  # of its prompts in the batch
    sources: tf.Tensor  # For each of the batch's prompts, this has its position here, or else 0.
    least_turns: tf.Tensor  # The loop goes on so long, even if all these prompts have stopped.


class Outcome(NamedTuple):
    outputs: Nest
    turns: tf.Tensor
    seeds: list[tf.Tensor]  # the sampler's, at the end


def as_one_loop(
    model: keras.Model, inputs: Nest, counts: Sequence[int], by_slice: Callable[..., Outcome]
) -> Nest:
    """Run `by_slice(inputs, shortest, least_turns)`, a second time if some slice ended too soon."""
    sampler, mask = model.sampler, _prompt_mask(inputs)
    lengths = np.zeros(1) if mask is None else np.count_nonzero(mask, axis=-1)
    # KerasHub's own preprocessors cut off all that follows a stop token.
    is_cut = model.preprocessor is not None and layer_traits.is_stock_code(type(model.preprocessor))
    # Where a loop begins decides its seeds, its beams, and where so many turns end.
    begins_freely = is_cut and _is(sampler, "GreedySampler")
    needs_shortest = counts[1:] and np.ptp(lengths) and not begins_freely
    shortest = tf.constant(lengths.argmin(), tf.int32) if needs_shortest else None
    seeds = [tf.identity(seed) for seed in sampler.variables]
    outputs, turns, _ = by_slice(inputs, shortest, tf.constant(0))
    if not np.ptp(turns) or (is_cut and not _is(sampler, "BeamSampler")):
        return outputs
    for variable, seed in zip(sampler.variables, seeds, strict=True):
        variable.assign(seed)
    return by_slice(inputs, shortest, tf.reduce_max(turns)).outputs


def parts(
    inputs: Nest, counts: Sequence[int], shortest: tf.Tensor | None, least_turns: tf.Tensor
) -> list[Part]:
    """Divide the prompts. Each slice gets the `shortest` one too, so that all begin alike."""
    rows, found = sum(counts), []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)]):
        own = tf.range(start, stop)
        sources = tf.pad(own - start, [[start, rows - stop]])
        if shortest is not None:
            own = tf.concat([own, [shortest]], 0)
            sources = tf.tensor_scatter_nd_update(sources, [[shortest]], [stop - start])
        tensors = (tf.gather(t, own) if t.shape[:1] == [rows] else t for t in tensors_in(inputs))
        found.append(Part(filled(inputs, tensors), own, sources, least_turns))
    return found


def joined(sampler: Any, outcomes: list[Outcome], counts: Sequence[int]) -> Outcome:
    """Join the slices' outputs, and leave the seeds as the longest loop has left them."""

    def join(*tensors: tf.Tensor) -> tf.Tensor:
        return tf.concat([t[:count] for t, count in zip(tensors, counts, strict=True)], 0)

    outputs, turns, seeds = zip(*outcomes, strict=True)
    longest = tf.argmax(tf.stack(turns))
    last = [tf.stack(each)[longest] for each in zip(*seeds, strict=True)]
    for variable, seed in zip(sampler.variables, last, strict=True):
        variable.assign(seed)
    return Outcome(tf.nest.map_structure(join, *outputs), tf.stack(turns), last)


def generate_step(model: keras.Model, stops: Stops, part: Part) -> Outcome:
    sampler, turns = model.sampler, [tf.constant(0)]
    counted = functools.partial(_counted, current(sampler, "run_loop"), part, turns)
    methods: dict[str, Callable[..., Nest]] = {"run_loop": counted}
    if sampler.variables:
        draw = current(sampler, "get_next_token")
        methods["get_next_token"] = lambda scores: tf.gather(
            draw(tf.gather(scores, part.sources)), part.positions
        )
    with overridden(sampler, **methods):
        outputs = model.generate_step(part.inputs, stops)
    return Outcome(outputs, turns[-1], list(map(tf.convert_to_tensor, sampler.variables)))


def _counted(
    run_loop: Callable[..., Nest],
    part: Part,
    turns: list[tf.Tensor],
    cond: Callable[..., tf.Tensor],
    body: Callable[..., Nest],
    loop_vars: Nest,
    **options: Any,
) -> Nest:
    """Run the sampler's loop for at least the part's turns, and add their count to `turns`."""
    count, *results = run_loop(
        cond=lambda turn, *values: tf.logical_or(cond(*values), turn < part.least_turns),
        body=lambda turn, *values: (turn + 1, *body(*values)),
        loop_vars=(tf.constant(0), *loop_vars),
        **options,
    )
    turns.append(count)
    return tuple(results)


def stops_in_padding(inputs: Nest, stops: Stops) -> bool:
    """Tell whether a prompt's padding holds a stop token.

    KerasHub takes such a row for finished, until it has been written over.
    """
    tokens, mask = inputs.get(f"{_prefix(inputs)}token_ids"), _prompt_mask(inputs)
    tokens = inputs.get("predict_token_ids", tokens)  # RWKV7's sampler fills these.
    if stops is None or tokens is None or mask is None:
        return False
    return bool(np.isin(tokens.numpy()[mask == 0], stops).any())


def _prefix(inputs: Nest) -> str:
    return "decoder_" if "decoder_token_ids" in inputs else ""


def _prompt_mask(inputs: Nest) -> np.ndarray | None:
    mask = inputs.get(f"{_prefix(inputs)}padding_mask")
    return None if mask is None else mask.numpy()


def _is(sampler: object, name: str) -> bool:
    return type(sampler).__name__ == name
