"""What is compiled, how often, and what the user sees meanwhile."""

from unittest import mock

import keras
import pytest
from keras import layers

from replicate._compat import tf_profiles
from replicate.steps.keras_steps import Steps
from replicate.tracing.trace import Trace
from replicate.util import waiting
from tests import fakegpu
from tests.parts import floats, stack
from tests.rig import (
    assert_close,
    needs_emulation,
    needs_gpus,
    pair,
    parallelize,
    run_python,
    seeded,
)

X, Y = floats(6)[:11], floats(1)[:11]


def residual(blocks=5):
    x = inputs = keras.Input((6,))
    x = layers.Dense(64)(x)
    for _ in range(blocks):
        x = x + layers.Dense(64)(layers.Dense(64, "tanh")(x))
    return keras.Model(inputs, layers.Dense(1, name="head")(x))


def programs(action):
    calls = [node for node in tf_profiles.executed_nodes(action) if node.attr["_XlaMustCompile"].b]
    return {node.attr["f"].func.name for node in calls if "GPU" in node.device}


@needs_emulation
def test_a_short_last_batch_is_exact_and_not_compiled():
    plain, parallel = pair(lambda: residual(1), 2)
    results = []
    for model in plain, parallel:
        model.compile("sgd", "mse", jit_compile=model is parallel)
        history = model.fit(X, Y, 8, validation_data=(X, Y), shuffle=False, verbose=0).history
        results.append((history, model.get_weights(), model.predict(X, 8, verbose=0)))
    assert_close(*results)
    full, both = (
        fakegpu.watch(lambda n=n: parallel.fit(X[:n], Y[:n], 8, verbose=0))[1] for n in (8, 11)
    )
    assert (
        both["GPU:1", "XLA"] == full["GPU:1", "XLA"]
        and both["GPU:1", "matmuls"] > full["GPU:1", "matmuls"]
    )


@needs_gpus
def test_a_run_that_resumes_at_its_short_batch_draws_the_same_numbers(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch:
                raise KeyboardInterrupt

    def weights(*callbacks):
        build = seeded(lambda: stack((6,), layers.Dense(8), layers.Dropout(0.5), layers.Dense(1)))
        parallel = parallelize(build, 2)
        parallel.compile("sgd", "mse", jit_compile=True)
        parallel.fit(X, Y, 8, 2, shuffle=False, verbose=0, callbacks=list(callbacks))
        return parallel.get_weights()

    with pytest.raises(KeyboardInterrupt):
        weights(keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1), Stop())
    assert_close(weights(), weights(keras.callbacks.BackupAndRestore(tmp_path / "backup")), 0)


@pytest.mark.parametrize("loss", ["mse", keras.losses.MeanSquaredError()], ids=["name", "object"])
def test_a_step_with_no_code_of_the_users_is_traced_once(loss):
    parallel = parallelize(lambda: residual(1), 2)
    parallel.compile("adam", loss, jit_compile=False)
    with mock.patch.object(Trace, "run", autospec=True, side_effect=Trace.run) as run:
        with mock.patch.object(Steps, "run", autospec=True, side_effect=Steps.run) as step:
            parallel.fit(X[:8], Y[:8], 8, verbose=0)
    assert (step.call_count, run.call_count) == (1, 1)


@needs_gpus
def test_equal_blocks_share_a_program_with_each_other_and_with_later_steps():
    parallel = parallelize(residual, 2)
    parallel.compile("sgd", "mse")
    first = programs(lambda: parallel.test_on_batch(X[:8], Y[:8]))
    for layer in parallel.layers:
        layer.trainable = layer.name == "head"
    parallel.compile("adam", "mse")
    assert 1 < len(first) <= 4 and programs(lambda: parallel.test_on_batch(X[:8], Y[:8])) == first
    assert programs(lambda: parallel.train_on_batch(X[:8], Y[:8])) & first


@pytest.mark.slow
@needs_emulation
def test_what_is_compiled_side_by_side_is_not_compiled_again(tmp_path):
    code = """
        import glob, os, sys, keras, numpy as np, replicate
        from replicate.driver import precompile

        def compile_and_count(*arguments, compile=precompile.compile_ahead):
            compile(*arguments)
            print(count())

        def count():
            return len(glob.glob(f"{sys.argv[1]}/*subgraph*before_optimizations.txt"))

        os.cpu_count, precompile.compile_ahead = lambda: 8, compile_and_count
        dense = [keras.layers.Dense(width, "tanh") for width in (64, 96, 128, 1)]
        parallel = replicate.to_multi_gpu(keras.Sequential([keras.Input((64,)), *dense]), 2)
        parallel.compile("sgd", "mse")
        parallel.train_on_batch(np.ones((7, 64)), np.ones((7, 1)))
        print(count())
    """
    flags = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}", "CUDA_VISIBLE_DEVICES": "0,1"}
    before, after = map(int, run_python(code, tmp_path, **flags).stdout.split())
    assert before == after > 4


@pytest.mark.parametrize("verbose", [0, 2])
def test_a_long_wait_is_shown_unless_the_loop_is_silent(verbose, monkeypatch, capsys):
    monkeypatch.setattr(waiting, "PATIENCE", 0.001)
    parallel = parallelize(lambda: residual(1), 2)
    parallel.compile("sgd", "mse", jit_compile=False)
    parallel.fit(X, Y, validation_data=(X, Y), verbose=verbose)
    printed = capsys.readouterr().out
    stages = "tracing the training step", "compiling the training step", "tracing the evaluation"
    assert all(stage in printed for stage in stages) if verbose else not printed
    parallel.fit(X, Y, validation_data=(X, Y), verbose=verbose)
    assert "replicate" not in capsys.readouterr().out
