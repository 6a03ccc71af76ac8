"""`REPLICATE_DISABLE`, and the part of `python -m replicate check` that takes every shortcut."""

import collections

import keras
import pytest

from replicate import model as model_module
from replicate._compat import keras_variables, tf_transfers
from replicate.diagnostics import check, shortcut_trial
from replicate.driver import batch_run, memo, planner, precompile, traffic
from replicate.feeding import prefetch, weight_cache
from replicate.lowering import chunk_regions, compile_cache, cuda
from replicate.parameters import wide_layers
from replicate.plan import scheduler
from replicate.steps import step_function
from replicate.tracing import batch_norm, tracer
from replicate.update import table_update
from replicate.util.shortcuts import VARIABLE, Shortcut
from tests.parts import X, Y, mlp
from tests.rig import DEVICES, assert_acts_alike, needs_gpus, parallelize, slow


def trained(wrap):
    model = wrap(mlp())
    model.layers[0].trainable = False
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    history = model.fit(X, Y, batch_size=10, epochs=2, shuffle=False, verbose=0).history
    return history, model.get_weights(), model.predict(X, 10, verbose=0), model(X)


@pytest.mark.parametrize("names", ["all", " Sends, order", *(slow(s.value) for s in Shortcut)])
def test_no_switch_changes_a_result(names, monkeypatch):
    monkeypatch.setenv(VARIABLE, names)
    assert_acts_alike(trained, count=2)


def test_an_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "prefetch,cash")
    with pytest.raises(
        ValueError, match=r"weight_cache.*Received: REPLICATE_DISABLE='prefetch,cash'"
    ):
        parallelize(mlp)


def spy_on_shortcuts(monkeypatch):
    """Count the calls of one function of each shortcut, by which it shows that it is taken."""
    taken = collections.Counter()

    def spy(shortcut, owner, name, counts=lambda args, result: True):
        usual = getattr(owner, name)

        def counted(*args, **kwargs):
            result = usual(*args, **kwargs)
            taken[shortcut] += bool(counts(args, result))
            return result

        monkeypatch.setattr(owner, name, counted)

    def gave_something(args, result):
        return result

    spy(Shortcut.SENDS, tf_transfers, "send")
    spy(Shortcut.ORDER, planner, "ordered")
    spy(Shortcut.PACKING, traffic, "of", lambda args, _: args[1].policy.packs)
    spy(Shortcut.PEER_SUMS, scheduler, "all_reduce")
    spy(Shortcut.POOLED_MOMENTS, batch_norm, "cast_apart")
    spy(Shortcut.PREFETCH, prefetch.Prefetcher, "inputs", gave_something)
    spy(Shortcut.WEIGHT_CACHE, weight_cache.WeightCache, "tensors")
    spy(Shortcut.EARLY_UPDATE, batch_run.BatchRun, "train")
    spy(Shortcut.TABLE_UPDATE, table_update.TwoPartUpdate, "__init__", lambda args, _: args[2])
    spy(Shortcut.LOOP_OPTIMIZER, model_module, "take_over_optimizers")
    spy(Shortcut.FUSION, planner, "fused")
    spy(Shortcut.PRECOMPILE, precompile, "compile_ahead")
    spy(Shortcut.COMPILE_CACHE, compile_cache, "open_for")
    spy(Shortcut.DIRECT_LAUNCH, cuda, "launching_directly")
    spy(Shortcut.SHORT_BATCH, step_function.StepFunction, "_unoptimised")
    spy(Shortcut.PLAN_CACHE, memo.Memo, "forget_the_oldest")
    spy(Shortcut.RETRACE, tracer, "Comparison")
    spy(Shortcut.BLOCKS, wide_layers, "cut_of", gave_something)
    spy(Shortcut.CHUNKS, chunk_regions, "find", gave_something)
    spy(Shortcut.LAZY_INIT, keras_variables, "fill_at_first_use")
    return taken


@pytest.mark.slow
@needs_gpus
@pytest.mark.parametrize(("names", "expected"), [("", set(Shortcut)), ("all", set())])
def test_the_check_takes_every_shortcut_that_is_on(names, expected, monkeypatch):
    monkeypatch.setenv(VARIABLE, names)
    taken = spy_on_shortcuts(monkeypatch)
    assert shortcut_trial.compare(DEVICES[:2])
    assert set(+taken) == expected


@pytest.mark.parametrize(
    ("needed", "advice"),
    [
        ({"prefetch"}, "`REPLICATE_DISABLE=prefetch`"),
        ({"weight_cache", "early_update"}, "weight_cache,early_update"),
        ({"a new driver"}, "every shortcut off too"),
    ],
)
def test_the_check_says_which_shortcut_to_turn_off(needed, advice, monkeypatch, capsys):
    program = (
        f"import os, sys; off = set(os.environ.get('{VARIABLE}', '').split(','));"
        f"sys.exit(3 * (sys.argv[1] == 'Every shortcut' and not off >= {needed}))"
    )
    monkeypatch.setattr(check, "_PROGRAM", program)
    assert not check.print_report()
    assert advice in capsys.readouterr().out
