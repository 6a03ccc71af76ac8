"""Recognise the layers that need special care, and list a layer's variables."""

import types
from collections.abc import Iterable, Mapping, Sequence

import keras
import tensorflow as tf
from keras import layers

from replicate._compat import keras_graphs, keras_saving, keras_training
from replicate.util.changes import without_overrides

# Their work needs ops that have no GPU kernel, or is an embedding lookup. That runs once, because
# Keras's optimizers square a sparse gradient before they add its duplicates.
_HOST_LAYERS = (
    layers.CategoryEncoding,
    layers.Discretization,
    layers.Embedding,
    layers.HashedCrossing,
    layers.Hashing,
    layers.IntegerLookup,
    layers.StringLookup,
    layers.TextVectorization,
    keras.utils.FeatureSpace,
)
# No call of a layer that has been built runs these methods.
OUTSIDE_CALLS = frozenset(
    """
    __deepcopy__ __del__ __delattr__ __getstate__ __init__ __init_subclass__ __new__ __reduce__
    __repr__ __setattr__ __setstate__ __str__ build build_from_config compile compile_from_config
    compute_metrics compute_output_shape compute_output_spec evaluate export fit from_config
    get_build_config get_compile_config get_config load_assets load_lora_weights load_own_variables
    load_weights make_predict_function make_test_function make_train_function metrics predict
    predict_on_batch predict_step quantize reset_metrics reset_state reset_states save save_assets
    save_lora_weights save_own_variables save_to_preset save_weights summary test_on_batch test_step
    train_on_batch train_step
    """.split()
)
_STOCK_PACKAGES = "builtins", "keras", "keras_hub", "replicate", "tensorflow"


def belongs_on_host(layer: keras.Operation, kwargs: Mapping[str, object]) -> bool:
    # In reverse, a ReversibleEmbedding is a large matrix product.
    return isinstance(layer, _HOST_LAYERS) and not kwargs.get("reverse")


def densifies_by_row(layer: keras.Operation, args: Sequence[object]) -> bool:
    """Tell whether one of Keras's own layers takes a ragged or sparse input.

    Those keep its rows.
    """
    uneven = bool(args) and isinstance(args[0], tf.RaggedTensor | tf.SparseTensor)
    is_stock = isinstance(layer, keras.Layer) and keras_graphs.is_stock(type(layer))
    return uneven and is_stock and not isinstance(layer, layers.Lambda | keras.Model)


def runs_own_code(layer: keras.Operation) -> bool:
    """Tell whether the layer itself, and not one inside it, runs code that is not Keras's."""
    names = "activation", "activity_regularizer", "recurrent_activation"
    code = [type(layer), *filter(None, (getattr(layer, name, None) for name in names))]
    is_stock = all(map(keras_graphs.is_stock, code)) and not isinstance(layer, layers.Lambda)
    return not is_stock or bool(own_methods(layer))


def has_own_code(model: keras.Operation) -> bool:
    return any(map(runs_own_code, keras_graphs.operations_in(model) or [model]))


def has_call(model: keras.Model) -> bool:
    """Tell whether it can be called. A model that only trains others may have just its steps."""
    return "call" in vars(model) or type(model).call is not keras.Model.call


def own_methods(layer: keras.Operation) -> list[object]:
    """Return the code that a user has put in the place of Keras's, where a call may run it.

    That may be in a subclass, on the layer itself, or patched into Keras's class.
    """
    kind = type(layer)
    stock = [each for each in kind.__mro__ if is_stock_code(each)]
    own = {**vars(layer), "loss": None}  # `compile` puts the loss in the place of an old method.
    holders = [own, *(vars(each) for each in kind.__mro__ if each not in stock)]
    found = [kind.call, kind.__call__]
    for name, value in (item for holder in holders for item in list(holder.items())):
        if (callable(value) or isinstance(value, property)) and name not in OUTSIDE_CALLS:
            if any(name in vars(each) for each in stock):
                found.append(without_overrides(value))
    return [code for code in found if code is not None and not is_stock_code(code)]


def is_stock_code(code: object) -> bool:
    """A function goes by its globals, since `functools.wraps` lends it another's module."""
    code = getattr(code, "__func__", code)
    if isinstance(code, types.FunctionType):
        module = code.__globals__.get("__name__") or ""
    else:
        module = code.__module__ if isinstance(code, type) else ""
    return module.partition(".")[0] in _STOCK_PACKAGES


def keeps_rows_apart(layer: keras.Operation) -> bool:
    """Tell whether the layer is known to keep rows apart, whatever its ops suggest."""
    return not runs_own_code(layer) and type(layer).__name__ not in ("CutMix", "MixUp", "Mosaic")


def may_read_batch_size(layer: keras.Operation) -> bool:
    """Tell whether the layer, or any in it, may read the batch's size in Python.

    Keras's own do not, but for some that augment images.
    """
    inner = keras_graphs.operations_in(layer) or [layer]
    return any(runs_own_code(x) or is_preprocessing(x) for x in inner)


def is_preprocessing(layer: keras.Operation) -> bool:
    return "preprocessing" in type(layer).__module__


def has_own_scoring(model: keras.Model) -> bool:
    """Tell whether its loss, a metric or its own penalty runs code that is not Keras's."""
    regularizer = model.activity_regularizer
    code = [type(model).compute_loss, *[regularizer] * (regularizer is not None)]
    return bool(keras_training.scoring_code(model)) or not all(map(keras_graphs.is_stock, code))


def is_batch_norm(layer: keras.Operation) -> bool:
    return isinstance(layer, layers.BatchNormalization)


def trains_batch_norm(model: keras.Model) -> bool:
    return any(is_batch_norm(layer) and layer.trainable for layer in keras_graphs.layers_in(model))


def is_plain_norm(layer: keras.Operation) -> bool:
    """Tell whether it is a batch norm whose statistics follow Keras's rule."""
    return is_batch_norm(layer) and not own_methods(layer)


def is_per_example(layer: keras.Operation) -> bool:
    """Tell whether the user has said that the layer's Python functions keep examples apart."""
    return bool(getattr(layer, "per_example", False))


def is_stateful_rnn(layer: keras.Operation) -> bool:
    return isinstance(layer, layers.RNN) and layer.stateful and layer.states is not None


def rnn_states(among: list[keras.Layer]) -> list[keras.Variable]:
    return keras.tree.flatten([list(layer.states) for layer in among if is_stateful_rnn(layer)])


def parallel_models_in(model: keras.Model) -> list[keras.Model]:
    """Return the parallel models inside this one. They keep their own devices and owners."""
    inner = keras_graphs.layers_in(model)
    return [x for x in inner if issubclass(type(x), keras_saving.SavedAsTemplate)]


def own_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model and its layers, but for any parallel models among them, and theirs."""
    inner = parallel_models_in(model)
    others = {id(layer) for each in inner for layer in [each, *keras_graphs.layers_in(each)]}
    return [layer for layer in keras_graphs.layers_in(model) if id(layer) not in others]


def is_packable(dtype: tf.DType, shape: Iterable[int | None]) -> bool:
    """Tell whether a variable travels with others. Seeds and counters are too small to matter."""
    return (dtype.is_floating or dtype in (tf.int8, tf.uint8)) and all(shape)


def variables_of(operation: keras.Operation) -> list[keras.Variable]:
    """Return all that a layer may read or assign: weights, seeds, metrics and RNN state."""
    if not isinstance(operation, keras.Layer):
        return []
    found = operation.variables + rnn_states(keras_graphs.layers_in(operation))
    for metric in keras.Layer.metrics.fget(operation):
        found += metric.variables
    return list({id(variable): variable for variable in found}.values())
