"""`profile`, the names that a profiler shows, and the command that checks a machine."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import replicate
from replicate._compat import tf_profiles
from replicate.diagnostics import check
from replicate.diagnostics.profile_report import Timings, report
from replicate.driver.options import Options
from replicate.ir.layout import Layout
from replicate.plan.omissions import Omit
from tests import fakegpu
from tests.parts import floats, stack
from tests.rig import DEVICES, assert_close, needs_emulation, needs_gpus, parallelize, seeded, slow
from tests.saving.test_resume import with_unlisted_state

X, Y = floats(64), floats(1)


def build():
    body = [layers.Dense(64, name=f"d{i}") for i in range(3)]
    return stack((64,), *body, layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1))


def compiled():
    parallel = parallelize(seeded(build), 2)
    parallel.compile("adam", "mse", metrics=["mae"], jit_compile=False)
    return parallel


def test_profiling_changes_nothing():
    results = []
    for profiles in False, True:
        parallel = compiled()
        parallel.train_on_batch(X, Y)
        if profiles:
            found = replicate.profile(parallel, X, Y, batch_size=8)
        results.append((parallel.train_on_batch(X, Y), parallel.get_weights()))
    assert_close(*results, 0)
    assert found.step_seconds > 0 and found.peak_memory["CPU:0"] > 0
    assert f"The bottleneck is {found.bottleneck}" in str(found) and "Speed-up" in str(found)


@pytest.mark.parametrize("place", ["CPU:0", "spread", DEVICES[0]])
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"stages": 2, "micro_batches": 2}])
@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_every_kind_of_plan_can_be_profiled(place, options, jit_compile):
    def with_a_table():
        body = layers.Flatten(), layers.Dense(256), layers.LayerNormalization(), layers.Dense(1)
        return keras.Sequential([keras.Input((4,), dtype="int32"), layers.Embedding(9, 64), *body])

    parallel = parallelize(with_a_table, 2, weights_device=place, **options)
    parallel.compile(keras.optimizers.Adam(global_clipnorm=1.0), "mse", jit_compile=jit_compile)
    before, ids = parallel.get_weights(), np.arange(32).reshape(8, 4) % 9
    assert replicate.profile(parallel, ids, np.ones(8), batch_size=8).step_seconds > 0
    assert_close(before, parallel.get_weights(), 0)


@needs_emulation
def test_each_timed_step_lacks_just_its_own_part():
    parallel, seen = compiled(), []
    parallel.make_train_function()
    for omit in Omit.NOTHING, Omit.UPDATE, Omit.UPDATE | Omit.COPIES:
        step = parallel._new_step("train", omit=omit)
        step([(X[:2], Y[:2])])
        copies, kernels = fakegpu.watch(lambda step=step: step([(X[:2], Y[:2])]))
        moved = sum(size for link, size in copies.items() if ">" in link) > parallel.count_params()
        seen.append((kernels[DEVICES[1], "matmuls"], ("host", "Sqrt") in kernels, moved))
    assert seen == [(11, True, True), (11, False, True), (11, False, False)]


@pytest.mark.parametrize(
    "timings, bottleneck, advice",
    [
        (Timings(3, True, 2, 2, 2), "input", "num_parallel_calls"),
        (Timings(1, False, 2, 2, 2), "compute", ".prefetch("),
        (Timings(1, True, 2, 2, 2), "compute", "mixed precision"),
        (Timings(0, True, 9, 8, 2), "copies", '"spread"'),
        (Timings(0, True, 9, 2, 3), "update", '"spread"'),
    ],
)
def test_the_report_names_the_limit_and_one_change(timings, bottleneck, advice):
    found = report(timings, {}, Options(Layout("CPU:0", (("GPU:0",), ("GPU:1",)))), 8, 4, 1e8, 4.0)
    assert found.bottleneck == bottleneck and advice in str(found).splitlines()[-1]


def test_small_weights_are_not_worth_spreading():
    timings, options = Timings(0, True, 10, 7, 6), Options(Layout("CPU:0", (("GPU:0",),)))
    advice = [
        '"spread"' in str(report(timings, {}, options, 8, 8, size, 1.0)) for size in (15e3, 15e6)
    ]
    assert advice == [False, True]


def test_a_generator_loses_no_batch():
    def train(profiles):
        parallel, batches = compiled(), ((X + i, Y) for i in range(9))
        if profiles:
            replicate.profile(parallel, batches)
        parallel.fit(batches, shuffle=False, verbose=0)
        return parallel.optimizer.iterations, parallel.get_weights()

    assert_close(train(False), train(True), 0)


def test_state_that_keras_does_not_list_is_put_back():
    def train(profiles):
        parallel = parallelize(seeded(with_unlisted_state), 2)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05), 4.0)
        parallel.compile(optimizer, "mse", jit_compile=False)
        if profiles:
            replicate.profile(parallel, floats(8), floats(3))
        return [parallel.train_on_batch(floats(8), floats(3)) for _ in range(3)]

    assert_close(train(False), train(True), 0)


def test_what_cannot_be_profiled_is_refused():
    with pytest.raises(ValueError, match="Call `compile`"):
        replicate.profile(parallelize(build, 2), X, Y)
    with pytest.raises(ValueError, match="empty"):
        replicate.profile(compiled(), tf.data.Dataset.from_tensors((X, Y)).take(0))


@needs_gpus
def test_a_section_carries_its_layers_names():
    parallel = compiled()
    names = " ".join(
        n.name for n in tf_profiles.executed_nodes(lambda: parallel.train_on_batch(X, Y))
    )
    assert "/d0/" in names and "/d0_backward/" in names


def test_a_part_that_crashes_is_reported_and_the_rest_go_on(monkeypatch, capsys):
    program = (
        "import os, sys; print('in', t := sys.argv[1], flush=True); t == 'Links' and os.abort()"
    )
    monkeypatch.setattr(check, "_PROGRAM", program)
    assert not check.print_report()
    printed = capsys.readouterr().out
    assert all(f"in {title}" in printed for title in check.PARTS)
    assert printed.count("FAILED") == 1 and printed.endswith("**Failed: Links**\n")


@pytest.mark.slow
@needs_emulation
@pytest.mark.parametrize("broken", [0, 1])
def test_the_check_command(broken, monkeypatch, tmp_path):
    monkeypatch.setenv("FAKEGPU_COUNT", "2")
    monkeypatch.setenv("FAKEGPU_BROKEN_PEERS", str(broken))
    command = [sys.executable, "-m", "replicate", "check"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("FAILED")) == (broken, broken), done.stdout
    assert replicate.__version__ in done.stdout and "| MirroredStrategy |" in done.stdout
    assert done.stdout.count("**corrupts**") == 2 * broken
