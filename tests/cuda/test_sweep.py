"""No stock model crashes, compiles late, blocks the host, or brings back a shape unlike Keras."""

import functools
import importlib
import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests import nullcuda
from tests.cuda.steps import assert_is_quick, compiled, late_step
from tests.sharding.test_layer_sweep import MIX_ROWS, USES, Use, on_images

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::replicate.ReplicateWarning")]

POLICIES = "float32", "mixed_float16", "mixed_bfloat16"
settings = pytest.mark.parametrize(
    ("policy", "place"), [(policy, place) for policy in POLICIES for place in ("CPU:0", "spread")]
)

LAYERS = USES | dict.fromkeys(MIX_ROWS, on_images())
LAYERS["Conv2D with groups"] = Use((2, 2), USES["Conv2D"].x, {"groups": 2})
# The first two need cuFFT and a solver. The others take a size from what a GPU has computed.
BEYOND_NULL_CUDA = """
    MelSpectrogram RandomPerspective ContrastLimitedAdaptiveHistogramEqualization RandomCrop
    RandomElasticTransform
    """.split()
IN_A_MODEL = 12  # Layers share a model, as each model takes seconds to start.


def branch(name):
    use = LAYERS[name]
    arguments = use.arguments() if callable(use.arguments) else use.arguments
    dtype = "string" if use.x.dtype == object else use.x.dtype.name
    x = inputs = keras.Input(use.x.shape[1:], dtype=dtype)
    x = layers.Dense(x.shape[-1])(x) if use.differentiable else x
    # Only the CPU can compute a vocabulary's indices.
    with tf.device("CPU:0" if name.endswith(("Lookup", "Vectorization")) else None):
        layer = getattr(layers, name.split()[0])(*arguments, **use.options)
    x = use.apply(layer, x)
    return inputs, layers.Flatten(dtype="float32")(ops.cast(x, "float32"))


def side_by_side(names):
    inputs, outputs = zip(*map(branch, names), strict=True)
    joined = ops.concatenate(outputs, 1) if outputs[1:] else outputs[0]
    return keras.Model(inputs if inputs[1:] else inputs[0], layers.Dense(2)(joined))


def kind_of(name):
    """Only XLA can count a loop's turns here, and it would leave out one that is beside cuDNN."""
    is_loop = any(word in name for word in ("Cell", "ConvLSTM", "RNN"))
    return is_loop, LAYERS[name].differentiable


def in_groups():
    names = sorted((name for name in LAYERS if name not in BEYOND_NULL_CUDA), key=kind_of)
    for _, members in itertools.groupby(names, kind_of):
        own = list(members)
        yield from (own[i : i + IN_A_MODEL] for i in range(0, len(own), IN_A_MODEL))


@functools.cache
def keras_can_trace(name, policy):
    """Some layers fail in 16 bits on one device too."""
    keras.config.set_dtype_policy(policy)
    try:
        model = side_by_side([name])
        model.compile("sgd", "mse")
        x = tf.TensorSpec((4, *model.inputs[0].shape[1:]), model.inputs[0].dtype)
        tf.function(model.test_step).get_concrete_function((x, tf.TensorSpec((4, 2))))
        tf.function(functools.partial(model, training=True)).get_concrete_function(x)
    except (TypeError, ValueError) as error:
        print(f"Plain Keras cannot trace {name} under {policy}: {error}")
        return False
    return True


def assert_trains_quickly(build, policy, place, batch=None, plain_xla="auto"):
    def step(**options):
        model = compiled(build, policy, **options)
        return late_step(model, batch)

    # Keras's loss scaling would have the CPU scatter by ids that no GPU has computed.
    plain_step = functools.partial(step, scales=False, xla=plain_xla)
    assert_is_quick(step(gpus=2, weights_device=place), plain_step)


@settings
@pytest.mark.parametrize("names", in_groups(), ids=lambda names: f"{names[0]} to {names[-1]}")
def test_layers(names, policy, place):
    nullcuda.configure(copy_limit=65536, flag=0)  # Or a loop that asks a GPU would never end.
    names = [name for name in names if policy == "float32" or keras_can_trace(name, policy)]
    x = tuple(LAYERS[name].x[:4] for name in names)
    x = tuple(own.astype(str) if own.dtype == object else own for own in x)
    batch = x if x[1:] else x[0], np.ones((4, 2), "float32")
    # "auto" leaves most preprocessing uncompiled, so that is compared with Keras's own kernels.
    xla = LAYERS[names[0]].differentiable and "auto"
    assert_trains_quickly(functools.partial(side_by_side, names), policy, place, batch, xla)


FAMILIES = """
    ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 MobileNet
    MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception
    """.split()
MOST_LAYERS = 70  # Later ones repeat these, and a whole model takes minutes to compile.


def kind_of_operation(operation):
    """What tells one use of a layer from another, apart from its width."""
    config = operation.get_config()
    names = "activation padding use_bias".split()
    return type(operation), config.get("groups", 1) > 1, *(str(config.get(n)) for n in names)


def shortened(name):
    """The model up to where its body has shown each kind of layer, with a head of its own."""
    whole = getattr(keras.applications, name)(
        include_top=False, weights=None, input_shape=(96, 96, 3)
    )
    firsts = {kind_of_operation(own): i for i, own in reversed(list(enumerate(whole.operations)))}
    last = max(i for i in firsts.values() if i < MOST_LAYERS)
    features = layers.GlobalAveragePooling2D()(whole.operations[last].output)
    return keras.Model(whole.input, layers.Dense(10)(layers.Dropout(0.2)(features)))


@settings
@pytest.mark.parametrize("name", FAMILIES)
def test_applications(name, policy, place):
    assert_trains_quickly(functools.partial(shortened, name), policy, place)


def ids(*shape):
    return np.ones(shape, "int32")


# How each example builds its model, and a batch where the model leaves a length open.
EXAMPLES = {
    "char_lstm": (lambda own: own.model_fn(8), (ids(8, 5), np.ones((8, 5, 128), "f"))),
    "digits": (lambda own: own.model_fn(), None),
    "gan": (lambda own: own.GAN(), np.ones((8, 64), "f")),
    "pipeline": (lambda own: own.model_fn(), None),
    "recommender": (lambda own: own.model_fn(), ({"user": ids(8), "item": ids(8)}, ids(8, 1))),
    "seq2seq": (lambda own: own.model_fn(), ((ids(8, 5), ids(8, 5)), np.ones((8, 5, 29), "f"))),
    "transfer_learning": (lambda own: own.build(None), None),
}


@settings
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name, policy, place, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    build, batch = EXAMPLES[name]
    assert_trains_quickly(lambda: build(importlib.import_module(name)), policy, place, batch)
