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
from replicate.driver import preview
from replicate.lowering import stage_cuts
from replicate.parameters.wide_layers import UNLIMITED
from replicate.plan import stage_balance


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


def held(bench: Bench) -> None:
    build, rows = functools.partial(transformer, blocks=4, tokens=64), []
    for micro_batches in 8, 64:
        options = {"jit_compile": False, "stages": 4, "micro_batches": micro_batches}
        model = peers.compiled(peers.ours, build, bench.devices[:4], **options)
        batch = Workload(build, 4 * micro_batches).batch(build())
        before = [tf.config.experimental.get_memory_info(d)["current"] for d in bench.devices[:4]]
        for device in bench.devices[:4]:
            tf.config.experimental.reset_memory_stats(device)
        timing.run(model, batch, 2)
        peaks = (tf.config.experimental.get_memory_info(d)["peak"] for d in bench.devices[:4])
        rows.append([micro_batches, *((a - b) / 1e6 for a, b in zip(peaks, before, strict=True))])
    bench.say(
        "Four transformer blocks in 4 stages, 4 rows a micro-batch: each stage's peak, in MB."
    )
    bench.table(["Micro-batches", *(f"Stage {stage}" for stage in range(4))], rows)


def seconds_of(layer: keras.Layer, rows: int, rounds: int) -> float:
    """The layer's forward and backward pass, alone."""
    weights, declared = layer.trainable_weights, keras.tree.flatten(layer.input)

    @tf.function(autograph=False)
    def step(inputs: list[Any]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = layer(inputs if inputs[1:] else inputs[0], training=True)
        return output, tape.gradient(output, [inputs, weights], output)

    inputs, times = [tf.random.normal([rows, *each.shape[1:]]) for each in declared], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        tf.reshape(step(inputs)[0], [-1])[0].numpy()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def cut_quality(bench: Bench) -> None:
    model, rows = keras.applications.ResNet50(weights=None), []
    traced, sharding = preview.traced(model, UNLIMITED)
    seconds = {s: seconds_of(s.layer, 8, bench.rounds) for s in traced.recorder.spans[1:]}
    for count in 2, 4, 8:
        chosen = stage_cuts.stage_ends(count, 8, UNLIMITED, traced, sharding)
        elapsed = (sum(t for span, t in seconds.items() if span.start < end) for end in chosen)
        ends = [0, *elapsed, sum(seconds.values())]
        heaviest = max(stop - start for start, stop in itertools.pairwise(ends))
        rows.append(
            [
                count,
                heaviest / stage_balance.lightest_bottleneck(list(seconds.values()), [1] * count),
            ]
        )
    bench.table(["ResNet50's stages", "Heaviest ÷ the best cut's"], rows)


def run(bench: Bench) -> None:
    if len(bench.devices) >= 4:
        overlap(bench)
        memory(bench)
        if "GPU" in bench.devices[0]:
            held(bench)
    cut_quality(bench)
