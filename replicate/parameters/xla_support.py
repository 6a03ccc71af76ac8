"""Keep Keras from compiling, with XLA, layers whose variables XLA could not reach."""

import contextlib
from collections.abc import Iterator

import keras

from replicate._compat import keras_graphs, keras_training
from replicate.parameters import layer_traits
from replicate.util import changes

_BAR = "supports_jit"  # A layer says that it does not, while its variables are out of XLA's reach.


def bar_xla(model: keras.Model, out_of_reach: bool) -> None:
    """Bar the model's layers from XLA if their variables are out of its reach, or lift the bar.

    XLA reads only its own device's variables, and a plain model runs on the default device.
    """
    for layer in layer_traits.own_layers(model):
        if out_of_reach and layer.supports_jit and (layer is model or layer.variables):
            changes.keep(layer, _BAR, changes.setting(_BAR, False))
            if vars(layer).get(keras_training.JIT_COMPILE):
                turn_off(layer)
        elif not out_of_reach and _BAR in changes.kept(layer):
            changes.undo(layer, _BAR)


def supports_xla(layer: keras.Layer) -> bool:
    """Tell whether XLA can compile the layer when it is handed its weights."""
    return layer.supports_jit or _BAR in changes.kept(layer)


@contextlib.contextmanager
def unbarred(model: keras.Model) -> Iterator[None]:
    """Lift the bar for a while, so that Keras judges support for XLA as it would have."""
    with contextlib.ExitStack() as stack:
        for layer in keras_graphs.layers_in(model):
            if _BAR in changes.kept(layer):
                stack.enter_context(changes.overridden(layer, supports_jit=True))
        yield


def keras_would_compile(model: keras.Model, jit_compile: bool | str) -> bool:
    """Tell whether plain Keras would compile the model's whole step, under that setting."""
    if jit_compile != "auto":
        return bool(jit_compile)
    with unbarred(model):
        return keras_training.chooses_xla_by_itself(model)


def turn_off(model: keras.Model) -> None:
    """Turn `jit_compile` off, and drop the functions that Keras or KerasHub has made under it."""
    changes.keep(model, "jit_compile", changes.setting(keras_training.JIT_COMPILE, False))
    for name in "train_function", "test_function", "predict_function", "generate_function":
        if getattr(model, name, None) is not None:
            setattr(model, name, None)
