"""A pipeline's overlap, its memory, and the quality of the automatic cut."""

import functools
import itertools
import statistics
import time
from typing import Any

import keras
import tensorflow as tf

from benchmarks import peers, timing
from benchmarks.busy import Busy
from benchmarks.profile import profile
from benchmarks.report import Bench
from benchmarks.workloads import Workload, classifier, transformer
from replicate.graph import axes, program, stages


def four_waits() -> keras.Model:
    pairs = ((keras.layers.Dense(16), Busy(name=f"busy_{i}")) for i in range(4))
    return classifier((16,), *itertools.chain(*pairs))


def overlap(bench: Bench) -> None:
    batch = Workload(four_waits, 128).batch(four_waits())
    options = {"stages": [f"busy_{i}" for i in range(3)], "micro_batches": 16}
    models = {
        "one": peers.compiled(peers.one_device, four_waits, []),
        "ours": peers.compiled(peers.ours, four_waits, bench.devices[:4], **options),
    }
    steps = timing.interleaved(models, batch, bench.rounds, steps=2)
    bench.say(
        f"Four waiting stages, 16 micro-batches: {steps['one'] / steps['ours']:.2f}x one device."
    )


def memory(bench: Bench) -> None:
    build = functools.partial(transformer, blocks=12, tokens=64)
    batch = Workload(build, 64).batch(build())

    def profiled(peer: Any, **options: Any) -> Any:
        model = peers.compiled(peer, build, bench.devices[:4], jit_compile=False, **options)
        timing.run(model, batch, 1)
        return profile(model, batch)

    one, rows = max(profiled(peers.one_device).peak.values()), []
    for recompute in False, True:
        found = profiled(peers.ours, stages=4, micro_batches=8, recompute=recompute)
        rows.append([recompute, found.fullest_device / 1e6, found.fullest_device / one])
    bench.say(
        f"Twelve transformer blocks, 4 stages, 8 micro-batches. One device: {one / 1e6:.0f} MB."
    )
    bench.table(["recompute", "Fullest device, MB", "÷ one device"], rows)


def seconds_of(call: program.Call, rows: int, rounds: int) -> float:
    """The layer's forward and backward pass, alone."""
    weights = getattr(call.operation, "trainable_weights", [])

    @tf.function(autograph=False)
    def step(inputs: list[Any]) -> Any:
        values = dict(zip(call.inputs, inputs, strict=True))
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            args, kwargs = call.arguments(values.__getitem__)
            output = call.operation(*args, **{**kwargs, "training": True})
        return output, tape.gradient(output, [inputs, weights], output)

    inputs, times = [tf.random.normal([rows, *slot.shape[1:]]) for slot in call.inputs], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        tf.reshape(step(inputs)[0], [-1])[0].numpy()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def resnet_times(rounds: int) -> tuple[program.Program, dict[program.Call, float]]:
    flat = program.from_graph(keras.applications.ResNet50(weights=None))
    axes.mark_axes(flat)
    return flat, {call: seconds_of(call, 8, rounds) for call in flat.calls if not call.is_plumbing}


def cut_quality(bench: Bench) -> None:
    (flat, seconds), rows = resnet_times(bench.rounds), []
    elapsed = dict(zip(seconds, itertools.accumulate(seconds.values()), strict=True))
    for count in 2, 4, 8:
        ends = [
            0,
            *(elapsed[call] for call in stages.choose_cuts(flat, count)),
            sum(seconds.values()),
        ]
        heaviest = max(stop - start for start, stop in itertools.pairwise(ends))
        rows.append([count, heaviest / stages.lightest_bottleneck(list(seconds.values()), count)])
    bench.table(["ResNet50's stages", "Heaviest ÷ the best cut's"], rows)


def run(bench: Bench) -> None:
    if len(bench.devices) >= 4:
        overlap(bench)
        memory(bench)
    cut_quality(bench)
