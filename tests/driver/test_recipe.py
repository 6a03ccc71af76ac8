"""Lowering is a function of a call and a target, and the recipe says what it chose."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers

import replicate
from replicate.driver.calls import CallSpec
from replicate.driver.target import Target
from replicate.util.shortcuts import VARIABLE
from tests.parts import X, mlp
from tests.rig import DEVICES, needs_gpus, parallelize

LEFT_OUT = {"results_device", "on_paper", "uncompiled", "omit", "spread"}


def test_every_field_of_a_call_and_all_but_a_few_of_a_target_are_in_the_key():
    assert all(field.compare for field in dataclasses.fields(CallSpec))
    target = parallelize(mlp, 2)._engine.target
    for name in {field.name for field in dataclasses.fields(Target)} - {"layout"}:
        changed = dataclasses.replace(target, **{name: "other"})
        assert (changed.for_program() == target.for_program()) == (name in LEFT_OUT), name


def test_estimates_and_replicas_leave_the_models_target_alone():
    parallel = parallelize(mlp, 2)
    before = parallel._engine.target
    replicate.estimate_memory(parallel, X)
    for replica in parallel.replicas:
        replica(X)
    assert parallel._engine.target is before
    assert len(parallel._engine.memo.planners) == 1, "equal replicas share a program"


def choices(caplog, **options):
    frozen = layers.Dense(8, trainable=False)
    model = keras.Sequential([keras.Input((512,)), frozen, layers.Dense(1)], name="net")
    parallel = parallelize(model, 2, **options)
    parallel.compile("sgd", "mse", jit_compile=not options)
    with caplog.at_level("INFO", "replicate"):
        parallel.fit(np.ones((32, 512), "f"), np.ones((32, 1)), batch_size=16, verbose=0)
    return [message.removeprefix("'net' ") for message in caplog.messages[:4]]


@needs_gpus
def test_each_choice_is_logged(caplog):
    compiled, cached, prefetched, blocks = choices(caplog)
    assert compiled.startswith("is compiled in")
    assert cached.startswith("has 2 weights cached") and prefetched.startswith("has 1 inputs")
    assert blocks.startswith("has no weights cut into blocks, since no stock layer exceeds")


@needs_gpus
def test_each_choice_that_is_not_taken_has_its_reason(caplog, monkeypatch):
    monkeypatch.setenv(VARIABLE, "blocks")
    reasons = [each.partition("since ")[2] for each in choices(caplog, recompute=True, stages=2)]
    assert reasons == [
        "XLA is off for this call.",
        "`recompute` is on.",
        "that needs one slice on each GPU.",
        "REPLICATE_DISABLE has `blocks`.",
    ]


@needs_gpus
def test_a_model_that_cannot_be_wrapped_is_left_as_it_was(monkeypatch):
    model = mlp()
    model.compile("adam", "mse", jit_compile=True)

    def state():
        places = [v.value.device for v in [*model.variables, *model.optimizer.variables]]
        return places, model.jit_compile, [layer.supports_jit for layer in (model, *model.layers)]

    def fail(*_):
        assert state()[0] != before[0] and not model.jit_compile
        raise MemoryError

    before, weights = state(), model.get_weights()
    monkeypatch.setattr("replicate.saving.savers.install", fail)
    with pytest.raises(MemoryError):
        replicate.to_multi_gpu(model, devices=DEVICES[:2])
    assert state() == before
    np.testing.assert_equal(model.get_weights(), weights)
