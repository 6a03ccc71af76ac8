"""Tiny KerasHub models with random weights, and data for them."""

import string

import keras
import keras_hub
import numpy as np
from keras_hub import models
from keras_hub.src.models.vae.vae_backbone import VAEBackbone

from replicate._compat import keras_graphs
from tests.parts import ROWS, ints

TOKENS = {"token_ids": ints(20, 6), "padding_mask": np.arange(6) <= np.arange(ROWS)[:, None] % 6}
SIZES = {"vocabulary_size": 20, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 16}
BACKBONES = {
    "gpt2": lambda: models.GPT2Backbone(**SIZES, num_heads=2, dropout=0.0),
    "distilbert": lambda: models.DistilBertBackbone(**SIZES, num_heads=2, dropout=0.0),
    "llama": lambda: models.LlamaBackbone(**SIZES, num_query_heads=2, num_key_value_heads=1),
}
WORDS = "red green blue fox hen owl runs sleeps".split()
TEXTS = [" ".join(WORDS[i % 5 : i % 5 + 2 + i % 3]) for i in range(12)]
LABELS = np.arange(12) % 3
GIVEN = np.arange(8) <= np.arange(6)[:, None] % 4
PROMPTS = {"token_ids": (ints(19, 8)[:6] + 1) * GIVEN, "padding_mask": GIVEN}


def text_classifier():
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = models.BertBackbone(**SIZES, num_heads=2, dropout=0.0, max_sequence_length=8)
    return models.BertTextClassifier(backbone, 3, preprocessor=preprocessor, dropout=0.0)


def image_classifier():
    converter = keras_hub.layers.ViTImageConverter((8, 8), scale=1 / 255)
    backbone = models.ViTBackbone((8, 8, 3), 4, 1, 2, 8, 16)
    preprocessor = models.ViTImageClassifierPreprocessor(converter)
    return models.ViTImageClassifier(backbone, 3, preprocessor=preprocessor)


def without_dropout(model):
    for layer in keras_graphs.layers_in(model):
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    return model


def segmenter():
    encoder = models.ResNetBackbone([64], [3], [64, 4], [1, 1], [1, 2], "basic_block")
    backbone = models.DeepLabV3Backbone(encoder, "P3", 8, [1])
    return without_dropout(models.DeepLabV3ImageSegmenter(backbone, 3))


def segformer():
    encoder = models.MiTBackbone(
        [1, 1], 2, [1, 2], [2, 1], 0.0, [3, 3], [2, 2], (16, 16, 3), [4, 8]
    )
    return without_dropout(models.SegFormerImageSegmenter(models.SegFormerBackbone(encoder, 8), 3))


def retinanet():
    encoder = models.ResNetBackbone([64], [3], [64, 4, 4], [1] * 3, [1, 2, 2], "basic_block")
    backbone = models.RetinaNetBackbone(encoder, 3, 4, False, image_shape=(32, 32, 3))
    return models.RetinaNetObjectDetector(backbone, 3, pre_logits_num_conv_layers=1)


def rwkv():
    return models.RWKV7CausalLM(models.RWKV7Backbone(8, 4, 1, 20, 16, 4, 4, 4, 4), None)


def stable_diffusion():
    vae = VAEBackbone(*[[32] * 4, [1] * 4] * 2, "mode")
    texts = (
        models.CLIPTextEncoder(20, 8, 8, 2, 2, 8, "gelu", -2, name=n) for n in ("clip_l", "clip_g")
    )
    shape = {"image_shape": (16, 16, 3)}
    backbone = models.StableDiffusion3Backbone(2, 8, 1, 2, 8, None, None, vae, *texts, **shape)
    return models.StableDiffusion3TextToImage(backbone, None)


def causal():
    return models.GPT2CausalLM(BACKBONES["gpt2"](), preprocessor=None)


def causal_with_a_tokenizer():
    tokens = ["!", "<|endoftext|>", "Ġ", "Ġr", *string.ascii_letters]
    tokenizer = models.GPT2Tokenizer({token: i for i, token in enumerate(tokens)}, ["Ġ r"])
    sizes = SIZES | {"vocabulary_size": len(tokens)}
    backbone = models.GPT2Backbone(**sizes, num_heads=2, dropout=0.0)
    return models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, 24))


def llama():
    return models.LlamaCausalLM(BACKBONES["llama"](), preprocessor=None)


def seq2seq():
    backbone = models.BartBackbone(**SIZES, num_heads=2, dropout=0.0, max_sequence_length=8)
    return models.BartSeq2SeqLM(backbone, preprocessor=None)


def adapted(build=causal):
    model = build()
    model.backbone.enable_lora(2)
    return model


def both_ends(data):
    return {f"{end}_{key}": value for end in ("encoder", "decoder") for key, value in data.items()}


def settings():
    return {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
