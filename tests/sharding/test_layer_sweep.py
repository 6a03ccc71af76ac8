"""Every public layer of `keras.layers` trains beside plain Keras."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.parts import floats, ints, stack
from tests.rig import assert_close, assert_notices, our_warnings, parallelize, seeded, slow

ROWS = 5
WORDS = np.array([["a"], ["b"], ["c"], ["a"], ["d"]], object)
IDS = ints(5, 2, rows=ROWS)
IMAGES = ints(255, 8, 8, 3, rows=ROWS).astype("float32")
SOUND = floats(64, rows=ROWS)


def grid(dimensions):
    return floats(*[4] * dimensions, 2, rows=ROWS)


@dataclasses.dataclass
class Use:
    arguments: Any = ()  # or a function that makes them, if they hold layers
    x: Any = dataclasses.field(default_factory=lambda: grid(1))
    options: dict = dataclasses.field(default_factory=dict)
    apply: Callable = lambda layer, x: layer(x)
    differentiable: bool = True


def listed(layer, x):
    return layer([x, ops.tanh(x)])


def twice(layer, x):
    return layer(x, ops.tanh(x))


def as_cell(cell, x):
    return layers.RNN(cell)(x)


def boxes(layer, x):
    given = {"images": x, "bounding_boxes": {"boxes": x[:, :4, :4, 0], "labels": x[:, :4, 0, 0]}}
    return layer(given)["bounding_boxes"]["boxes"]


def on_images(*arguments, **options):
    return Use(arguments, IMAGES, options, differentiable=False)


def with_few_bins(**options):
    """Keras traces a dozen ops for each bin of a histogram."""

    def apply(layer, x):
        layer.equalization.bins = 8
        return layer(x)

    return Use((), IMAGES, options, apply, differentiable=False)


def on_ids(*arguments, x=IDS, **options):
    return Use(arguments, x, options, differentiable=False)


def each(names, use):
    return dict.fromkeys(names.split(), use)


USES = {
    **each(
        "BatchNormalization ELU Flatten Identity LayerNormalization LeakyReLU Masking PReLU "
        "RMSNormalization ReLU Softmax UnitNormalization",
        Use(),
    ),
    **each("AlphaDropout Dropout GaussianDropout GaussianNoise Rescaling", Use((0.5,))),
    **each("Dense GRU LSTM SimpleRNN TernaryDense", Use((3,))),
    **each("GRUCell LSTMCell SimpleRNNCell", Use((3,), apply=as_cell)),
    **each(
        "Add AdditiveAttention Attention Average Concatenate Maximum Minimum Multiply Subtract",
        Use(apply=listed),
    ),
    **{
        name.format(n): Use(arguments, grid(n + name.startswith("ConvLSTM")))
        for n in (1, 2, 3)
        for name, arguments in {
            **each("AdaptiveAveragePooling{}D AdaptiveMaxPooling{}D", (2,)),
            **each("AveragePooling{}D MaxPooling{}D UpSampling{}D", (2,)),
            **each("Conv{}D Conv{}DTranspose ConvLSTM{}D", (2, 2)),
            **each("Cropping{}D ZeroPadding{}D", (1,)),
            **each("GlobalAveragePooling{}D GlobalMaxPooling{}D", ()),
            "SpatialDropout{}D": (0.5,),
        }.items()
    },
    **{f"DepthwiseConv{n}D": Use((2,), grid(n)) for n in (1, 2)},
    **{f"SeparableConv{n}D": Use((2, 2), grid(n)) for n in (1, 2)},
    **each(
        "AutoContrast RandomElasticTransform RandomErasing RandomFlip "
        "RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective Solarization",
        on_images(),
    ),
    **each(
        "RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomRotation "
        "RandomSaturation RandomSharpness RandomZoom",
        on_images(0.3),
    ),
    **each("CenterCrop RandomCrop Resizing", on_images(4, 4)),
    **each("RandomShear RandomTranslation", on_images(0.2, 0.2)),
    "Activation": Use(("gelu",)),
    "ActivityRegularization": Use((0.1, 0.1)),
    "AugMix": with_few_bins(num_chains=1, chain_depth=1, all_ops=False),
    "Bidirectional": Use(lambda: [layers.GRU(2)]),
    "CategoryEncoding": on_ids(5),
    "ContrastLimitedAdaptiveHistogramEqualization": on_images(tile_grid_size=(2, 2)),
    "Discretization": on_ids([0.0, 1.0], x=grid(1)),
    "Dot": Use((2,), apply=listed),
    "EinsumDense": Use(("abc,cd->abd", (4, 3))),
    "Embedding": on_ids(5, 3),
    "Equalization": on_images(bins=8),
    "GroupNormalization": Use((2,)),
    "GroupedQueryAttention": Use((2, 2, 1), apply=twice),
    "HashedCrossing": Use(
        (5,), IDS, apply=lambda layer, x: layer((x[:, :1], x[:, 1:])), differentiable=False
    ),
    "Hashing": on_ids(5, x=WORDS),
    "InputLayer": Use(((4, 2),), apply=lambda layer, x: keras.Sequential([layer, layers.ELU()])(x)),
    "IntegerLookup": on_ids(vocabulary=[1, 2]),
    "Lambda": Use((ops.tanh,)),
    "MaxNumBoundingBoxes": Use((2,), IMAGES, {"bounding_box_format": "xyxy"}, boxes, False),
    "MelSpectrogram": on_ids(16, 8, x=SOUND, num_mel_bins=4),
    "MultiHeadAttention": Use((2, 2), apply=twice),
    "Normalization": Use(options={"mean": 1.0, "variance": 2.0}),
    "Permute": Use(((2, 1),)),
    "Pipeline": Use(lambda: [[layers.Rescaling(2.0), layers.Dense(2)]]),
    "RNN": Use(lambda: [layers.GRUCell(2)]),
    "RandAugment": with_few_bins(num_ops=1),
    "RandomColorJitter": on_images(brightness_factor=0.2, contrast_factor=0.2),
    "RandomPosterization": on_images(4),
    "RepeatVector": Use((2,), grid(0)),
    "Reshape": Use(((-1, 4),)),
    "ReversibleEmbedding": Use(
        (5, 3), IDS, apply=lambda layer, x: layer(layer(x), reverse=True), differentiable=False
    ),
    "STFTSpectrogram": Use(("magnitude", 16, 8), SOUND[..., None]),
    "SpectralNormalization": Use(lambda: [layers.Dense(3)]),
    "StackedRNNCells": Use(lambda: [[layers.GRUCell(2), layers.LSTMCell(2)]], apply=as_cell),
    "StringLookup": on_ids(x=WORDS, vocabulary=["a", "b"]),
    "TextVectorization": on_ids(x=WORDS, vocabulary=["a", "b"], output_sequence_length=2),
    "TimeDistributed": Use(lambda: [layers.Dense(3)]),
}
USES = {name: use for name, use in USES.items() if hasattr(layers, name)}  # older Keras has fewer
MIX_ROWS = [name for name in ("CutMix", "MixUp", "Mosaic") if hasattr(layers, name)]
# Their code sums over the whole batch in a conditional, or loops over the rows in Python.
RUN_ONCE = ["AugMix", "RandomElasticTransform"]
BEYOND_XLA = ["CutMix", "MixUp", "RandomElasticTransform"]  # in plain Keras too
TESTED_APART = ["TFSMLayer"]
ABSTRACT = ["Layer", "Wrapper"]
NEED_ANOTHER_FRAMEWORK = ["FlaxLayer", "JaxLayer", "TorchModuleWrapper"]


def test_the_sweep_knows_every_layer():
    public = {
        found.__name__
        for _, found in inspect.getmembers(layers, inspect.isclass)
        if issubclass(found, keras.Layer)
    }
    assert public == {*USES, *MIX_ROWS, *TESTED_APART, *ABSTRACT, *NEED_ANOTHER_FRAMEWORK}


def model_with(name):
    use = USES[name]
    arguments = use.arguments() if callable(use.arguments) else use.arguments
    dtype = "string" if use.x.dtype == object else use.x.dtype.name
    x = inputs = keras.Input(use.x.shape[1:], dtype=dtype)
    if use.differentiable:
        x = layers.Dense(x.shape[-1])(x)
    x = use.apply(getattr(layers, name)(*arguments, **use.options), x)
    x = layers.Flatten()(ops.cast(x, "float32")) / (255 if use.x is IMAGES else 1)
    return keras.Model(inputs, layers.Dense(2)(x))


def assert_trains_alike(build, x, *notices, xla="auto"):
    results = []
    with our_warnings() as warned:
        plain, parallel = seeded(build)(), parallelize(seeded(build), 2)
        # Two eager steps are quicker than a trace, but some layers draw otherwise in a graph.
        has_seeds = len(plain.variables) > len(plain.weights)
        for model, eager in (plain, not has_seeds), (parallel, False):
            model.compile(keras.optimizers.SGD(0.02), "mse", run_eagerly=eager, jit_compile=xla)
            losses = [model.train_on_batch(x, floats(2, rows=ROWS)) for _ in range(2)]
            results.append((losses, model.get_weights(), [v.numpy() for v in model.variables]))
    assert_close(*results, 1e-4)
    assert_notices(warned, *notices)


@pytest.mark.parametrize("name", USES)
def test_layer_trains_as_on_one_device(name):
    notices, xla = ["Layer"] * (name in RUN_ONCE), name not in BEYOND_XLA and "auto"
    assert_trains_alike(lambda: model_with(name), USES[name].x, *notices, xla=xla)


def test_saved_model_layer(tmp_path):
    stack((2,), layers.Dense(2)).export(tmp_path, verbose=False)
    assert_trains_alike(
        lambda: stack((2,), layers.Dense(2), layers.TFSMLayer(tmp_path), layers.Dense(2)), grid(0)
    )


@pytest.mark.parametrize("name", MIX_ROWS)
def test_layer_that_mixes_rows_mixes_the_whole_batch(name):
    def build():
        mixer = getattr(layers, name)(name="mixer")
        return stack((8, 8, 3), mixer, layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(2))

    assert_trains_alike(build, IMAGES, "Layer 'mixer'", xla=name not in BEYOND_XLA and "auto")


@pytest.mark.parametrize("name", [slow("MobileNetV3Small"), slow("ResNet50"), "VGG16"])
def test_applications(name):
    def build():
        make = getattr(keras.applications, name)
        backbone = make(include_top=False, weights=None, input_shape=(32, 32, 3), pooling="avg")
        inputs = keras.Input((32, 32, 3))
        for layer in backbone.layers:  # as in fine-tuning
            layer.trainable = not isinstance(layer, layers.BatchNormalization)
        return keras.Model(inputs, layers.Dense(2)(ops.tanh(backbone(inputs))))

    assert_trains_alike(build, floats(32, 32, 3, rows=ROWS) / 10)
