"""KerasHub's backbones and tasks, in the environment that `make test-hub` makes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from replicate._compat import tf_devices
from tests import fakegpu
from tests.models import Case
from tests.parts import floats, ints
from tests.rig import (
    DEVICES,
    assert_close,
    needs_emulation,
    needs_gpus,
    our_warnings,
    pair,
    parallelize,
    seeded,
)

keras_hub = pytest.importorskip("keras_hub", reason="run by `make test-hub`")
models = keras_hub.models
VERSION = tuple(map(int, keras_hub.__version__.split(".")[:2]))

from tests.hub_models import (  # noqa: E402
    BACKBONES,
    GIVEN,
    LABELS,
    PROMPTS,
    TEXTS,
    TOKENS,
    adapted,
    both_ends,
    causal,
    causal_with_a_tokenizer,
    image_classifier,
    llama,
    retinanet,
    rwkv,
    segformer,
    segmenter,
    seq2seq,
    stable_diffusion,
    text_classifier,
)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_head_on_a_backbone_trains_as_on_one_device(name):
    def build():
        backbone = BACKBONES[name]()
        return keras.Model(backbone.input, keras.layers.Dense(3)(backbone(backbone.input)[:, 0]))

    case = Case(build, TOKENS)
    with our_warnings() as warned:
        assert_close(*map(case.exercise, pair(build, 3)), 2e-4)
    assert warned == []


TASKS = {
    "text": (text_classifier, TEXTS, LABELS),
    "images": (image_classifier, 255 * np.abs(floats(12, 12, 3, rows=12)), LABELS),
    "segments": (segmenter, floats(16, 16, 3, rows=12), ints(3, 16, 16, rows=12)),
    "segformer": (segformer, floats(16, 16, 3, rows=12), ints(3, 16, 16, rows=12)),
    "causal": (causal, TOKENS, ints(20, 6)),
    "seq2seq": (seq2seq, both_ends(TOKENS), ints(20, 6)),
    "lora": (adapted, TOKENS, ints(20, 6)),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_trains_as_on_one_device_and_its_preset_opens(name, tmp_path):
    build, x, y = TASKS[name]

    def results(model):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.02), loss, metrics=[], jit_compile=False)
        history = model.fit(x, y, batch_size=6, shuffle=False, verbose=0).history
        return history, model.get_weights(), model.predict(x, verbose=0)

    plain, parallel = pair(build, 3, sync_batch_norm=True, strict=True)
    assert_close(results(plain), got := results(parallel), 5e-4)
    if plain.preprocessor is None and VERSION < (0, 29):
        pytest.skip("It trains alike, but this KerasHub cannot save a task with no preprocessor.")
    parallel.save_to_preset(tmp_path)
    loaded = type(plain).from_preset(str(tmp_path))
    assert_close(got[-1], loaded.predict(x, verbose=0), 5e-4)


def test_a_detector_trains_as_on_one_device():
    x, corners = floats(32, 32, 3, rows=4), 8 * np.abs(floats(2, 2, rows=4))
    y = {"boxes": np.concatenate([corners, corners + 14], -1), "labels": ints(3, 2, rows=4)}

    def results(model):
        model.compile(keras.optimizers.SGD(1e-3), jit_compile=False)
        return model.fit(x, y, 4, epochs=2, shuffle=False, verbose=0).history, model.get_weights()

    plain, parallel = pair(retinanet, 2, sync_batch_norm=True)
    assert_close(results(plain), results(parallel), 5e-4)


def test_rwkv_generates_as_on_one_device():
    tokens, start = PROMPTS["token_ids"], np.pad(PROMPTS["token_ids"][:, :1], [(0, 0), (0, 4)])
    prompts = {"token_ids": np.tile(tokens, 2), "input_padding_mask": np.tile(GIVEN, 2)}
    prompts |= {"predict_token_ids": start, "padding_mask": start > 0}

    def results(model):
        model.compile(sampler="greedy", jit_compile=False)
        return generated(model, prompts)

    assert_close(*map(results, pair(rwkv, 2)))


def test_a_model_that_made_images_before_it_was_wrapped_makes_the_same():
    def images(model):
        ids = {name: ints(20, 5, rows=2) for name in ("clip_l", "clip_g")}
        return model.generate({"prompts": ids, "negative_prompts": ids}, 2, seed=1)

    model = stable_diffusion()
    assert_close(images(model), images(parallelize(model, 2)), 1)


def generated(model, prompts=PROMPTS, stops=(3, 7)):
    found = model.generate(dict(prompts), stop_token_ids=stops)
    tokens, mask = (found[key] for key in sorted(found, reverse=True))
    return np.where(mask, tokens, 0), mask


@pytest.mark.parametrize(
    "build, options",
    [
        (causal, {}),
        (llama, {"weights_device": "spread"}),
        (seq2seq, {}),
        (causal, {"stages": 2}),
        (llama, {"recompute": True}),
        (seq2seq, {"stages": 2}),
        (seq2seq, {"stages": ["transformer_encoder_layer_0"]}),
    ],
)
def test_greedy_generation_is_one_devices(build, options):
    prompts, pair_of = both_ends(PROMPTS) if build is seq2seq else PROMPTS, pair(build, **options)
    for model in pair_of:
        model.compile(sampler="greedy")
    assert_close(*(generated(model, prompts) for model in pair_of))


def test_bad_prompts_give_keras_hubs_own_error():
    with pytest.raises(KeyError, match="padding_mask"):
        generated(parallelize(causal), {"token_ids": PROMPTS["token_ids"]})


def test_stop_tokens_in_the_padding_give_one_devices_text_and_a_notice():
    prompts = {
        **PROMPTS,
        "token_ids": np.where(GIVEN, PROMPTS["token_ids"], [[7], [7], *[[0]] * 4]),
    }
    with our_warnings() as warned:
        pair_of = pair(causal)
        for model in pair_of:
            model.compile(sampler="greedy")
        assert_close(*(generated(model, prompts) for model in pair_of))
    assert len(warned) == 1 and "padding holds a stop token" in warned[0]


@needs_emulation
def test_generation_is_compiled_on_each_gpu_with_weights_that_stay_and_follow_changes():
    plain, parallel = pair(causal)
    for model in plain, parallel:
        model.compile(sampler="greedy")
    generated(parallel)
    copies, kernels = fakegpu.watch(lambda: generated(parallel))
    assert {device for device, op in kernels if op == "XLA"} == set(DEVICES[:4])
    assert sum(size for link, size in copies.items() if ">GPU:1" in link) < 500
    for model in plain, parallel:
        for weight in model.weights:
            weight.assign(weight + np.random.default_rng(0).normal(size=weight.shape))
    assert_close(generated(plain), generated(parallel))
    for model in plain, parallel:
        model.quantize("int8")
        model.compile(sampler="greedy")
    assert_close(generated(plain), generated(parallel))
    assert_close(plain.predict(TOKENS, verbose=0), parallel.predict(TOKENS, verbose=0), 1e-3)


def deep_gemma():
    sizes = {
        "num_query_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_dim": 256,
        "head_dim": 16,
    }
    return models.GemmaCausalLM(
        models.GemmaBackbone(256, 4, hidden_dim=32, **sizes), preprocessor=None
    )


@needs_emulation
@pytest.mark.parametrize("quantized", [False, True])
def test_on_stages_only_activations_travel_and_all_is_compiled_once(quantized, monkeypatch):
    limits = dict.fromkeys(tf_devices.memory_limits(), 2**16)  # so that the head is in blocks
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)
    plain, parallel = pair(deep_gemma, 2, stages=2)
    for model in plain, parallel:
        model.quantize("int8") if quantized else None
        model.compile(sampler="greedy")
    given = np.arange(32) < [[3], [4]]
    prompts = {"token_ids": ints(255, 32)[:2] * given, "padding_mask": given}
    assert_close(generated(plain, prompts, None), generated(parallel, prompts, None))
    copies, kernels = fakegpu.watch(lambda: generated(parallel, prompts, None))
    cache = 2 * 4 * 2 * 32 * 16 * 4  # Each of the 29 tokens would move this much.
    assert sum(size for link, size in copies.items() if ">" in link) < 5 * cache, copies
    assert {device for device, op in kernels if op == "XLA"} == set(DEVICES[:2])
    assert not [op for _, op in kernels if op in ("Einsum", "Softmax", "Rsqrt")]


def deep_bart():
    backbone = models.BartBackbone(256, 4, 2, 32, 64, dropout=0.0, max_sequence_length=32)
    return models.BartSeq2SeqLM(backbone, preprocessor=None)


@needs_emulation
def test_a_seq2seq_models_caches_stay_on_their_stages():
    plain, parallel = pair(deep_bart, 2, stages=["transformer_decoder_layer_1"])
    for model in plain, parallel:
        model.compile(sampler="greedy")
    given = np.arange(32) < [[3], [4]]
    prompts = both_ends({"token_ids": ints(255, 32)[:2] * given, "padding_mask": given})
    assert_close(generated(plain, prompts, None), generated(parallel, prompts, None))
    if VERSION < (0, 32):
        pytest.skip("It generates alike, but this KerasHub keeps each cache as one tensor.")
    copies, _ = fakegpu.watch(lambda: generated(parallel, prompts, None))
    cache = 2 * 4 * 2 * 32 * 32 * 4  # There are two of this size, and 29 tokens.
    assert sum(size for link, size in copies.items() if ">" in link) < 5 * cache, copies


def wide_llama(dtype=None):
    backbone = models.LlamaBackbone(256, 6, 2, 256, 512, 1, dtype=dtype)
    return models.LlamaCausalLM(backbone, preprocessor=None)


def peak_of_generation(parallel):
    parallel.compile(sampler="greedy")
    tf.config.experimental.reset_memory_stats(DEVICES[1])
    before = tf.config.experimental.get_memory_info(DEVICES[1])["current"]
    generated(parallel, {name: value[:2] for name, value in PROMPTS.items()})
    return tf.config.experimental.get_memory_info(DEVICES[1])["peak"] - before


@needs_emulation
def test_a_gpu_that_generates_holds_the_weights_once():
    parallel = parallelize(wide_llama, 2)
    assert 1 <= peak_of_generation(parallel) / (4 * parallel.count_params()) < 1.4


@needs_emulation
@pytest.mark.parametrize("kind, megabytes", [("int8", 10), ("mixed_bfloat16", 20)])
def test_generation_fits_where_the_weights_do_but_their_converted_copies_do_not(
    kind, megabytes, monkeypatch
):
    limits = dict.fromkeys(tf_devices.memory_limits(), megabytes * 2**20)
    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)
    parallel = parallelize(lambda: wide_llama(None if kind == "int8" else kind), 2)
    if kind == "int8":
        parallel.quantize(kind)
    assert peak_of_generation(parallel) < megabytes * 2**20


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("sampler", ["beam", "contrastive", "top_p"])
def test_samplers_work(sampler, stages):
    pair_of = pair(llama, 2, stages=stages)
    for model in pair_of:
        own = keras_hub.samplers.TopPSampler(1e-6, seed=1) if sampler == "top_p" else sampler
        model.compile(sampler=own)
    assert_close(*map(generated, pair_of))


SAMPLERS = {
    "beam": lambda: "beam",
    "greedy": lambda: "greedy",
    "random": lambda: keras_hub.samplers.RandomSampler(seed=1),
    "top_k": lambda: keras_hub.samplers.TopKSampler(3, seed=1),
    "top_p": lambda: keras_hub.samplers.TopPSampler(0.9, seed=1),
}


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_token_is_one_devices_even_past_the_mask(sampler, stages, jit_compile):
    lengths = np.array([4, 3, 5, 2, 4])[:, None]
    mask = np.arange(12) < lengths
    prompts = {"token_ids": (ints(20, 12, rows=5) + 1) * mask, "padding_mask": mask}
    stops, results = range(1, 100, 2), []
    for model in (
        seeded(llama)(),
        parallelize(seeded(llama), 2 * stages, stages=stages, strict=True),
    ):
        model.compile(sampler=SAMPLERS[sampler](), jit_compile=jit_compile)
        results.append([model.generate(prompts, stop_token_ids=stops) for _ in range(2)])
    assert_close(*results, 0)


def test_a_slice_that_begins_sooner_and_stops_at_once_still_ends_with_the_others():
    mask = np.arange(12) < [[6], [2]]
    prompts = {"token_ids": (ints(20, 12, rows=2) + 1) * mask, "padding_mask": mask}
    plain, parallel = pair(llama, 2)
    for model in plain, parallel:
        model.compile(sampler="greedy", jit_compile=False)
    slow_one, quick_one = plain.generate(prompts, stop_token_ids=None)["token_ids"]
    stops = [next(token for token in quick_one[2:7] if token and token not in slow_one[6:9])]
    assert_close(*(model.generate(prompts, stop_token_ids=stops) for model in (plain, parallel)), 0)


def test_a_sampler_of_your_own_sees_the_whole_batch():
    class Favourite(keras_hub.samplers.Sampler):
        def get_next_token(self, probabilities):
            return tf.argmax(probabilities + tf.reduce_sum(probabilities, 0), -1)

    with our_warnings() as warned:
        both = pair(llama, 2)
        for model in both:
            model.compile(sampler=Favourite())
        assert_close(*map(generated, both))
    assert len(warned) == 1 and "Favourite" in warned[0]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_no_replicas_loop_waits_for_anothers_random_numbers(jit_compile):
    parallel = parallelize(causal, stages=2)
    parallel.compile(sampler=keras_hub.samplers.RandomSampler(seed=1), jit_compile=jit_compile)
    generated(parallel)
    (function,) = parallel.make_generate_function()._functions.values()
    (concrete,) = function._list_all_concrete_functions()
    graph = concrete.graph
    first, second = (op for op in graph.get_operations() if op.type.endswith("While"))
    earlier, stack = set(), [second]
    while stack:
        op = stack.pop()
        new = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - earlier
        earlier |= new
        stack += new
    assert first not in earlier


@needs_emulation
def test_a_lora_step_moves_only_the_adapters():
    def build():
        return models.GPT2CausalLM(models.GPT2Backbone(500, 2, 2, 128, 512), preprocessor=None)

    parallel = parallelize(lambda: adapted(build))
    parallel.compile("sgd")
    batch = {key: value[:4, :1] for key, value in TOKENS.items()}, ints(20, 1)[:4]
    parallel.train_on_batch(*batch)
    copies = fakegpu.watch(lambda: parallel.train_on_batch(*batch))[0]
    adapters = sum(4 * np.prod(weight.shape) for weight in parallel.trainable_weights)
    assert sum(size for link, size in copies.items() if "host" in link) < 3 * adapters


def test_a_backbones_own_methods_change_the_template(tmp_path):
    plain, parallel = pair(BACKBONES["gpt2"], 2)
    for model in plain, parallel:
        model.enable_lora(2)
    assert len(parallel.template.trainable_weights) == len(plain.trainable_weights) > 0
    with pytest.warns(UserWarning, match="plain KerasHub ignores them"):
        parallel.save_lora_weights(tmp_path / "adapters.lora.h5")
    plain.load_lora_weights(tmp_path / "adapters.lora.h5")
    assert_close(plain.get_weights(), parallel.get_weights())


def test_a_file_of_adapters_keeps_the_biases_that_were_trained_with_them(tmp_path):
    trained, fresh = (parallelize(seeded(adapted), 2) for _ in range(2))
    trained.compile(keras.optimizers.SGD(1.0), jit_compile=False)
    trained.train_on_batch(TOKENS, ints(20, 6))
    with pytest.warns(UserWarning, match="besides the adapters are trainable"):
        trained.backbone.save_lora_weights(tmp_path / "adapters.lora.h5")
    fresh.backbone.load_lora_weights(tmp_path / "adapters.lora.h5")
    assert_close(trained.get_weights(), fresh.get_weights(), 0)


@needs_gpus
def test_a_reloaded_model_generates_with_no_notice_about_its_tokenizer(tmp_path):
    causal_with_a_tokenizer().save(tmp_path / "model.keras")
    plain = keras.saving.load_model(tmp_path / "model.keras")
    parallel = parallelize(lambda: keras.saving.load_model(tmp_path / "model.keras"), 2)
    for model in plain, parallel:
        model.compile(sampler="greedy", jit_compile=False)
    with our_warnings() as warned:
        assert parallel.generate(TEXTS[:2], 20) == plain.generate(TEXTS[:2], 20)
    assert warned == []


LONG = {"vocabulary_size": 128, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 16}
GROUPED = {"num_query_heads": 2, "num_key_value_heads": 1}


@needs_gpus
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.LlamaCausalLM(models.LlamaBackbone(**LONG, **GROUPED), None),
        lambda: models.GemmaCausalLM(
            models.GemmaBackbone(**LONG, **GROUPED, head_dim=4, final_logit_soft_cap=3), None
        ),
        lambda: models.GPT2CausalLM(models.GPT2Backbone(**LONG, num_heads=2), None),
    ],
    ids=["llama", "gemma", "gpt2"],
)
def test_a_long_sequence_takes_its_attention_and_its_head_in_chunks(build, chunked):
    ids = ints(128, 64, rows=4)
    mask = np.arange(64) < np.array([[64], [9], [40], [1]])

    def results(model):
        model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
        x = {"token_ids": ids, "padding_mask": mask}
        return model.train_on_batch(x, ids[::-1], mask), model.get_weights()

    assert_close(*map(results, pair(lambda: adapted(build), 2, recompute=True)), 1e-4)
    assert ["Softmax" in types for types in chunked] == [True, False]
