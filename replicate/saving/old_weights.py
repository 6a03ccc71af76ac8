"""Read the weight files of Keras 2's `multi_gpu_model`, which hold the template as one layer."""

import itertools
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from replicate.util.notices import warn

Saved = list[tuple[str, Any]]  # each array, after the name of its layer


def read_nested(filepath: Any, template: keras.Model) -> Saved | None:
    """Return the nested model's weights, or None for any other kind of file."""
    if not str(filepath).endswith((".h5", ".hdf5")) or not h5py.is_hdf5(filepath):
        return None
    with h5py.File(filepath) as file:
        whole_model = "model_weights" in file
        root = _member(file, "model_weights") if whole_model else file
        names = _names(root, "layer_names")
        groups = {name: _member(root, name) for name in names}
        weighted = [name for name in names if _names(groups[name], "weight_names")]
        slicers = [name for name in names if name.startswith("lambda")]
        own = {layer.name for layer in template.layers}
        if len(weighted) != 1 or len(slicers) < 2 or weighted[0] in own:
            return None
        group = groups[weighted[0]]
        layers = [name.split("/")[0] for name in _names(group, "weight_names")]
        if weighted[0] in layers:  # an ordinary layer, named after its own weights
            return None
        arrays = (np.asarray(_member(group, name)) for name in _names(group, "weight_names"))
        return list(zip(layers, arrays, strict=True))


def _member(group: h5py.Group, path: str) -> h5py.HLObject:
    """Return what the file itself holds under that path.

    HDF5 can also point into any other file.
    """
    for name in path.split("/"):
        if isinstance(group.get(name, getlink=True), h5py.ExternalLink | h5py.SoftLink):
            raise ValueError(f"Expected weights stored in the file. Received: a link, '{path}'")
        group = group[name]
    if isinstance(group, h5py.Dataset):
        unstored = group.nbytes > max(2**32, 1000 * group.id.get_storage_size())
        if group.external or group.is_virtual or unstored:
            raise ValueError(
                f"Expected weights stored in the file. Received: only the shape of '{path}'"
            )
    return group


def _names(group: h5py.Group, key: str) -> list[str]:
    """Read a list of names. Keras splits a long one into `key0`, `key1` and so on."""
    chunks = itertools.takewhile(group.attrs.__contains__, (f"{key}{i}" for i in itertools.count()))
    keys = [key] if key in group.attrs else chunks
    return [tf.compat.as_text(name) for own in keys for name in group.attrs[own]]


def load(template: keras.Model, saved: Saved, by_name: bool, skip_mismatch: bool) -> None:
    """Check every shape, and only then assign the weights."""
    layers = [layer for layer in _plain_layers(template) if layer.weights]
    # The file lists trainable weights first. Names, if they agree, hold whatever was frozen.
    if by_name or {layer.name for layer in layers} == {name for name, _ in saved}:
        groups = [(layer, [a for name, a in saved if name == layer.name]) for layer in layers]
    else:
        groups = [(template, [array for _, array in saved])]
    pairs: list[tuple[Any, Any]] = []
    problems = []
    for layer, arrays in groups:
        weights = layer.trainable_weights + layer.non_trainable_weights
        expected, found = ([tuple(w.shape) for w in own] for own in (weights, arrays))
        if expected == found:
            pairs += zip(weights, arrays, strict=True)
        else:
            problems.append(f"'{layer.name}' expects {expected}, and found {found or 'nothing'}")
    if problems:
        names = list(dict.fromkeys(name for name, _ in saved))
        message = f"Could not restore: {'; '.join(problems)}. The file's layers are {names}."
        if not skip_mismatch:
            raise ValueError(
                f"{message} No weight was changed. Give your layers those names, or pass "
                "`by_name=True, skip_mismatch=True` to restore those that match."
            )
        warn(message)
    for weight, array in pairs:
        weight.assign(array)


def _plain_layers(layer: Any) -> list[Any]:
    if not isinstance(layer, keras.Model):
        return [layer]
    return [plain for inner in layer.layers for plain in _plain_layers(inner)]
