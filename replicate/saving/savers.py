"""Make the template's own ways of saving atomic, and keep them from dropping what was trained.

`ModelCheckpoint` on the template calls Keras's own `save`, which writes in place.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import h5py
import keras
import tensorflow as tf

from replicate._compat import keras_training
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_of, state_of
from replicate.parameters.owners import bytes_of
from replicate.saving import checkpoints
from replicate.util import changes
from replicate.util.notices import warn

_OVERHEAD = 4096  # HDF5 needs fewer bytes than this to describe a variable or a layer.
_BESIDE_ADAPTERS = "replicate_trained"  # Users' files of adapters have this group.


def install(template: keras.Model, host: str) -> None:
    """Replace those methods of the template, and of models in it, that users have not written."""
    for model in (own for own in layer_traits.own_layers(template) if isinstance(own, keras.Model)):
        for name, replacement in _REPLACEMENTS.items():
            usual = getattr(type(model), name, None)
            is_free = name not in vars(model) or getattr(vars(model)[name], "func", 0) is _replaced
            if is_free and usual and usual.__module__.startswith(("keras.", "keras_hub.")):
                method = usual.__get__(model)
                own = functools.partial(_replaced, model, method, replacement, host)
                functools.update_wrapper(own, method, updated=())
                changes.keep(model, name, changes.setting(name, own))


def size_of_file(model: keras.Model) -> int:
    """Return about the most bytes that the model's file may take."""
    state = (variable for own in optimizers_of(model) for variable in state_of(own))
    layers = len(layer_traits.own_layers(model))
    return sum(bytes_of(v) + _OVERHEAD for v in [*model.weights, *state]) + layers * _OVERHEAD


def _replaced(
    model: keras.Model,
    method: Callable[..., Any],
    replacement: Callable[..., None],
    host: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    given = inspect.signature(method).bind(*args, **kwargs)
    path_name, path = next(iter(given.arguments.items()))
    overwrite = given.arguments.get("overwrite", True)

    def usual(to: Any) -> None:
        given.arguments[path_name] = to
        # On the default device each weight would pass through a GPU, and may not fit.
        with contextlib.nullcontext() if method.__name__ == "export" else tf.device(host):
            method(*given.args, **given.kwargs)

    replacement(model, usual, path, overwrite)


def _save(model: keras.Model, write: checkpoints.Write, path: Any, overwrite: bool) -> None:
    checkpoints.save_atomically(write, path, overwrite, size_of_file(model))
    own = set(map(id, model.weights))
    trained = itertools.chain(*map(keras_training.variables_trained_by, optimizers_of(model)))
    if left_out := [variable.name for variable in trained if id(variable) not in own]:
        warn(
            f"The optimizer of '{model.name}' trains {len(left_out)} variables that are not among "
            f"the model's weights, such as '{left_out[0]}', so the saved file lacks them. Create "
            "them with `add_weight`, in a layer that is an attribute of the model."
        )


def _save_folder(model: keras.Model, write: checkpoints.Write, path: Any, _: bool) -> None:
    checkpoints.save_atomically(write, path)


def _save_adapters(model: keras.Model, write: checkpoints.Write, path: Any, _: bool) -> None:
    """Save KerasHub's file of LoRA adapters, with any other weights that are trainable."""
    trainable = set(map(id, model.trainable_weights))
    others = {
        position: weight
        for position, weight in enumerate(model.weights)
        if id(weight) in trainable and not weight.name.startswith("lora_kernel_")
    }

    def with_others(to: str) -> None:
        write(to)
        with h5py.File(to, "r+") as stored:
            for position, weight in others.items():
                with tf.device(weight.value.device):
                    stored[f"{_BESIDE_ADAPTERS}/{position}"] = weight.numpy().astype(_wide(weight))

    size = sum(bytes_of(weight) + 2 * _OVERHEAD for weight in model.trainable_weights)
    checkpoints.save_atomically(with_others, path, room=size)
    if others:
        warn(
            f"{len(others)} weights of '{model.name}' besides the adapters are trainable, such as "
            f"'{next(iter(others.values())).path}'. They are in the file, and `load_lora_weights` "
            "restores them after `to_multi_gpu`, but plain KerasHub ignores them. For a file that "
            "it opens whole, freeze them before training, or use `save_to_preset`."
        )


def _load_adapters(model: keras.Model, read: checkpoints.Write, path: Any, _: bool) -> None:
    read(path)
    with tf.io.gfile.GFile(path, "rb") as file, h5py.File(file) as stored:
        weights = model.weights
        for position, value in stored.get(_BESIDE_ADAPTERS, {}).items():
            with tf.device((weight := weights[int(position)]).value.device):
                weight.assign(value[()])


def _wide(weight: keras.Variable) -> str:
    return "float32" if weight.dtype == "bfloat16" else weight.dtype  # which HDF5 lacks


_REPLACEMENTS = {
    "export": _save_folder,
    "load_lora_weights": _load_adapters,
    "save": _save,
    "save_lora_weights": _save_adapters,
    "save_to_preset": _save_folder,
    "save_weights": _save,
}
