"""Record what a run needs, besides its weights and optimizer, to go on as if never stopped."""

import collections
import dataclasses
import io
import itertools
import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks

from replicate._compat import keras_loops, keras_variables
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import optimizers_of, state_of
from replicate.steps import step_state
from replicate.steps.step_state import Resource
from replicate.tracing import tf_random

_WATCHERS = callbacks.EarlyStopping, callbacks.ModelCheckpoint, callbacks.ReduceLROnPlateau
_WATCHED = "best", "best_epoch", "cooldown_counter", "stopped_epoch", "wait"

METRICS, UNLISTED = "metrics", "other variables and tables"
Arrays = dict[str, list[np.ndarray]]


@dataclasses.dataclass
class Progress:
    """Users' backups hold these fields by name, so add to them, and change none."""

    epoch: int = 0
    batch: int | None = None  # how many are done. None until the epoch's callbacks have begun it.
    batching: dict[str, int | None] = dataclasses.field(default_factory=dict)  # what `batch` counts
    logs: dict[str, object] = dataclasses.field(default_factory=dict)  # of the last step
    watchers: dict[str, dict[str, float | None]] = dataclasses.field(default_factory=dict)
    arrays: Arrays = dataclasses.field(default_factory=dict)
    digests: list[int] | None = None  # of the epoch's batches so far. Older backups have none.
    seed: int | None = None  # of Keras's own shuffle, where that has none

    def to_bytes(self) -> bytes:
        """Return an `.npz` file, with the fields as JSON under "fields"."""
        fields = {**vars(self), "arrays": {name: len(own) for name, own in self.arrays.items()}}
        stored: dict[str, Any] = {
            f"{name} {i}": array.astype("float32") if array.dtype.kind == "V" else array  # bfloat16
            for name, own in self.arrays.items()
            for i, array in enumerate(own)
        }
        stored["fields"] = np.array(json.dumps(fields, default=lambda v: np.asarray(v).tolist()))
        np.savez(file := io.BytesIO(), **stored)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Progress":
        stored = np.load(io.BytesIO(data))
        fields = json.loads(stored["fields"].item())
        counts = fields.pop("arrays").items()
        arrays = {name: [stored[f"{name} {i}"] for i in range(count)] for name, count in counts}
        return cls(**fields, arrays=arrays)


def _unsaved(model: keras.Model) -> dict[str, list[keras.Variable]]:
    """Return the model's variables that a file of weights leaves out."""
    metrics = model.metrics_variables
    known = set(map(id, model.weights + metrics))
    others = [
        variable for variable in layer_traits.variables_of(model) if id(variable) not in known
    ]
    return {
        METRICS: metrics,
        "seeds and RNN states": [*others, keras_variables.global_seed()],
        "seeds of tf.random": [tf_random.state()],
    }


def _unlisted(model: keras.Model, step: tf.Graph | None) -> list[Resource]:
    """Return what the step writes, and neither the model nor its optimizers list."""
    optimizers = optimizers_of(model)
    listed = [*model.weights, *itertools.chain(*_unsaved(model).values())]
    listed += [variable for own in optimizers for variable in own.variables]
    written = step_state.written_in(step) if step else []
    held = [Resource.of(variable) for own in optimizers for variable in state_of(own)]
    found = {id(resource.handle): resource for resource in [*held, *written]}
    known = {id(Resource.of(variable).handle) for variable in listed}
    return [resource for key, resource in found.items() if key not in known]


def model_state(model: keras.Model, step: tf.Graph | None) -> Arrays:
    """Return all the state that a file of weights leaves out. `step` is the training step."""
    arrays = {name: [v.numpy() for v in own] for name, own in _unsaved(model).items()}
    with tf.device("CPU:0"):  # These may hold text, which NumPy would pickle.
        values = (value for resource in _unlisted(model, step) for value in resource.read())
        arrays[UNLISTED] = [
            np.frombuffer(tf.make_tensor_proto(value).SerializeToString(), "uint8")
            for value in values
        ]
    return arrays


def restore_model_state(model: keras.Model, step: tf.Graph | None, arrays: Arrays) -> list[str]:
    """Restore the state, and return the names of the parts that do not fit this model."""
    unfit = []
    for name, variables in _unsaved(model).items():
        saved = arrays.get(name, [])
        if [tuple(v.shape) for v in variables] == [array.shape for array in saved]:
            for variable, array in zip(variables, saved, strict=True):
                keras_variables.storage(variable).assign(array.astype(variable.dtype))
        elif name in arrays:
            unfit.append(name)
    if arrays.get(UNLISTED) and not _restore(_unlisted(model, step), arrays[UNLISTED]):
        unfit.append(UNLISTED)
    return unfit


def _restore(resources: list[Resource], serialized: list[np.ndarray]) -> bool:
    """Write the values, and return True, unless their types or their ranks are others."""
    protos = [tf.make_tensor_proto(0).FromString(each.tobytes()) for each in serialized]
    dtypes = [dtype for resource in resources for dtype in resource.dtypes]
    ranks = [np.ndim(value) for resource in resources for value in resource.read()]
    saved = [(tf.as_dtype(proto.dtype), len(proto.tensor_shape.dim)) for proto in protos]
    if saved != list(zip(dtypes, ranks, strict=True)):
        return False
    values = map(tf.make_ndarray, protos)
    for resource in resources:
        resource.write([next(values) for _ in resource.dtypes])
    return True


def _watchers(among: Sequence[callbacks.Callback]) -> dict[str, callbacks.Callback]:
    """Name the callbacks that watch a metric.

    They go by class and not by position, because only the chief has those that write.
    """
    counts, found = collections.Counter[str](), {}
    for callback in among:
        if isinstance(callback, _WATCHERS):
            kind = f"{type(callback).__name__} of {callback.monitor}"
            counts[kind] += 1
            found[f"{kind}, {counts[kind]}"] = callback
    return found


def note_callbacks(progress: Progress, among: Sequence[callbacks.Callback]) -> None:
    for name, callback in _watchers(among).items():
        if callback.monitor_op is not None:  # or it has seen no epoch yet
            progress.watchers[name] = {k: v for k, v in vars(callback).items() if k in _WATCHED}
            progress.arrays[name] = getattr(callback, "best_weights", None) or []


def restore_callbacks(progress: Progress, among: Sequence[callbacks.Callback]) -> None:
    for name, callback in _watchers(among).items():
        if name in progress.watchers:
            keras_loops.choose_direction(callback)
            vars(callback).update(progress.watchers[name])
            if progress.arrays[name]:
                callback.best_weights = progress.arrays[name]
