"""Keep Keras from compiling, with XLA, layers whose variables XLA could not reach."""

import contextlib
import weakref
from collections.abc import Iterator

import keras

from replicate._compat import keras_graphs, keras_training
from replicate.parameters import layer_traits

# Layers that support XLA, and say that they do not while their variables are out of its reach.
_barred: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def bar_xla(model: keras.Model, out_of_reach: bool) -> None:
    """Bar the model's layers from XLA if their variables are out of its reach, or lift the bar.

    XLA reads only its own device's variables, and a plain model runs on the default device.
    """
    for layer in layer_traits.own_layers(model):
        if out_of_reach and layer.supports_jit and (layer is model or layer.variables):
            layer.supports_jit = False
            _barred.add(layer)
            if keras_training.has_chosen_xla(layer):
                layer.jit_compile = False
                forget_functions(layer)
        elif not out_of_reach and layer in _barred:
            layer.supports_jit = True
            _barred.remove(layer)


def supports_xla(layer: keras.Layer) -> bool:
    """Tell whether XLA can compile the layer when it is handed its weights."""
    return layer.supports_jit or layer in _barred


@contextlib.contextmanager
def unbarred(model: keras.Model) -> Iterator[None]:
    """Lift the bar for a while, so that Keras judges support for XLA as it would have."""
    layers = [layer for layer in keras_graphs.layers_in(model) if layer in _barred]
    for layer in layers:
        layer.supports_jit = True
    try:
        yield
    finally:
        for layer in layers:
            layer.supports_jit = False


def keras_would_compile(model: keras.Model, jit_compile: bool | str) -> bool:
    """Tell whether plain Keras would compile the model's whole step, under that setting."""
    if jit_compile != "auto":
        return bool(jit_compile)
    with unbarred(model):
        return keras_training.chooses_xla_by_itself(model)


def forget_functions(model: keras.Model) -> None:
    """Drop the functions that Keras or KerasHub has made for the model, which may use XLA."""
    for name in "train_function", "test_function", "predict_function", "generate_function":
        if getattr(model, name, None) is not None:
            setattr(model, name, None)
