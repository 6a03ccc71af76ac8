"""Read and set the state of a layer's call, and what Keras attaches to its tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking
from keras.src.backend.common.symbolic_scope import in_symbolic_scope as in_symbolic_scope
from keras.src.layers.layer import CallContext

from replicate._compat.keras_saving import is_for_tracking
from replicate.util.changes import Scope, overridden


def call_method_of(operation: keras.Operation) -> str:
    return "quantized_call" if getattr(operation, "quantization_mode", None) else "call"


def is_set_by_a_call(name: str) -> bool:
    """Tell whether Keras itself may set this attribute of a layer that it calls."""
    own = "_build_shapes_dict", "_called", "_parent_path", "_path", "_dropout_mask"
    return name in (*own, "_recurrent_dropout_mask") or is_for_tracking(name)


def is_rematerialized(operation: keras.Operation) -> bool:
    """Tell whether it was made in a `keras.RematScope`, so that its gradient calls it again."""
    return getattr(operation, "_remat_mode", None) is not None


def batch_size_unchecked(rnn: keras.layers.RNN) -> Scope:
    """Keras 3.12 and 3.13 check a stateful RNN's batch size in Python, even if it is a tensor."""
    return overridden(rnn, _expected_batch_size=None)


def accept_any_arguments(layer: keras.Layer) -> None:
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


get_mask: Callable[[tf.Tensor], tf.Tensor | None] = masking.get_keras_mask


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    if mask is not None:
        masking.set_keras_mask(tensor, mask)


def get_logits(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_logits", None)


def set_logits(tensor: tf.Tensor, logits: tf.Tensor | None) -> None:
    if logits is not None:
        tensor._keras_logits = logits


def call_arguments() -> dict[str, Any]:
    """Return what Keras is passing down to the layers being called, such as `training`."""
    ongoing = global_state.get_global_attribute("current_call_ctx")
    values = vars(ongoing) if ongoing else {}
    return {name: value for name, value in values.items() if name != "entry_layer"}


def is_in_call() -> bool:
    return global_state.get_global_attribute("current_call_ctx") is not None


@contextlib.contextmanager
def keeping_call_arguments() -> Iterator[None]:
    """Undo any change to the call's arguments, such as `training`, if the code inside fails."""
    ongoing = global_state.get_global_attribute("current_call_ctx")
    before = dict(vars(ongoing)) if ongoing else {}
    try:
        yield
    except BaseException:
        if ongoing:
            vars(ongoing).clear()
            vars(ongoing).update(before)
        raise


@contextlib.contextmanager
def calling_with(arguments: dict[str, Any]) -> Iterator[None]:
    """Call layers as a model would: they inherit `arguments`, and none clears its losses."""
    outer = global_state.get_global_attribute("current_call_ctx")
    inner = CallContext(entry_layer=None)
    vars(inner).update(arguments)
    global_state.set_global_attribute("current_call_ctx", inner)
    try:
        yield
    finally:
        global_state.set_global_attribute("current_call_ctx", outer)


def stateless_scope() -> keras.StatelessScope | None:
    return global_state.get_global_attribute("stateless_scope")


def autocast_dtype() -> str | None:
    scope = global_state.get_global_attribute("autocast_scope")
    return scope.dtype if scope else None


def autocasting(dtype: str | None) -> Scope:
    module = getattr(keras.src.backend.common, "autocast_scope", keras.src.backend.common.variables)
    return module.AutocastScope(dtype)


def claim_loss(layers: Sequence[keras.Layer], loss: tf.Tensor) -> keras.Layer:
    """Return the layer that added `loss` under a stateless scope."""
    found = next((layer for layer in layers if id(loss) in layer._loss_ids), layers[0])
    found._loss_ids.discard(id(loss))
    return found


def own_moments(
    layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the statistics of these inputs alone."""
    with overridden(layer, synchronized=False):
        return type(layer)._moments(layer, inputs, mask)


def with_moments(layer: keras.Layer, moments: Callable[..., tuple[tf.Tensor, tf.Tensor]]) -> Scope:
    """Have a BatchNormalization take its mean and variance from `moments(inputs, mask)`."""
    return overridden(layer, _moments=moments)


def call_as_keras_does(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)
