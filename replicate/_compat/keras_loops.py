"""Follow and steer the loop of Keras's `fit`, and its backups."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers import data_adapters
from tensorflow.python.eager import context

from replicate.util.changes import Scope, current, overridden

RESUME_EPOCH = "_initial_epoch"


class SeesItsData:
    """This mixin lets a model set the length of an epoch, and the seeds that shuffle arrays."""

    _agree_on_length: Callable[[int | None], int | None]
    _agree_on_seeds: Callable[[int | None], Iterator[int] | None]

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            adapter = iterator.data_adapter
            if seeds := _draws_its_order(adapter) and self._agree_on_seeds(context.global_seed()):
                _shuffle_by(seeds, iterator, adapter)
            iterator.data_adapter = types.SimpleNamespace(
                original=adapter,
                num_batches=self._agree_on_length(adapter.num_batches),
                on_epoch_begin=adapter.on_epoch_begin,
                on_epoch_end=adapter.on_epoch_end,
            )


def _draws_its_order(adapter: Any) -> bool:
    """Tell whether it shuffles arrays by TensorFlow's global seed, as Keras does before 3.16."""
    return bool(getattr(adapter, "_shuffle", False)) and not hasattr(adapter, "_epoch")


def _shuffle_by(seeds: Iterator[int], iterator: Any, adapter: Any) -> None:
    """Have each pass over the arrays take the next seed."""

    def dataset() -> Any:
        # `tf.random.set_seed` would also restart the program's own draws.
        with overridden(context.context(), _seed=next(seeds)):
            made = adapter.get_tf_dataset()
        return strategy.experimental_distribute_dataset(made)

    strategy, iterator._get_iterator = iterator._distribute_strategy, dataset


class Epochs:
    """This wraps the iterator that gives `fit` its steps.

    A step is a tuple that begins with the number of its first batch, and ends with an iterator.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self.steps = iterator.steps_per_epoch or iterator.data_adapter.num_batches
        self.spec = iterator._distributed_dataset.element_spec
        self.is_stream = bool(iterator.steps_per_epoch)  # an epoch goes on from the last
        self._adapter = getattr(iterator.data_adapter, "original", iterator.data_adapter)
        self.is_unseeded = _draws_its_order(self._adapter) and context.global_seed() is None

    def shuffle_by(self, seeds: Iterator[int]) -> None:
        if _draws_its_order(self._adapter):
            _shuffle_by(seeds, self._iterator, self._adapter)

    def as_keras_does(self) -> Iterator[tuple[Any, ...]]:
        return type(self._iterator)._enumerate_iterator(self._iterator)

    def run_by(self, epoch: Callable[[], Iterator[tuple[Any, ...]]]) -> Scope:
        return overridden(self._iterator, _enumerate_iterator=epoch)

    def ending_with_the_data(self) -> Scope:
        """Open a scope in which a `StopIteration` ends the epoch, and tells Keras its length."""
        return self._iterator.catch_stop_iteration()


def seeing_epochs(model: keras.Model, see: Callable[[Epochs], None]) -> Scope:
    """Show `see` the epochs of the first loop that starts. Any later loop is a validation."""
    build, unseen = current(model, "_maybe_symbolic_build"), [see]

    def seeing(iterator: Any = None, data_batch: Any = None) -> None:
        build(iterator=iterator, data_batch=data_batch)
        if iterator is not None and unseen:
            unseen.pop()(Epochs(iterator))

    return overridden(model, _maybe_symbolic_build=seeing)


def with_last_logs(model: keras.Model, last: Callable[[], dict[str, object]]) -> Scope:
    """Supply the logs for an epoch that has no step left to run.

    Keras takes its keys from the last step's logs.
    """
    choose = current(model, "_get_metrics_result_or_logs")
    return overridden(model, _get_metrics_result_or_logs=lambda logs: choose(logs or last()))


def choose_direction(watcher: keras.callbacks.Callback) -> None:
    """Have the callback decide now whether higher is better.

    By itself it decides at the end of its first epoch, and then also forgets its `best`.
    """
    if watcher.monitor_op is None:
        watcher._set_monitor_op()


def backup_paths(backup: keras.callbacks.BackupAndRestore) -> tuple[str, str]:
    return str(backup._weights_path), str(backup._training_metadata_path)


def earlier_backup_paths(backup: keras.callbacks.BackupAndRestore) -> tuple[str, str]:
    """Return the paths of the older backup that `double_checkpoint` keeps."""
    return str(backup._prev_weights_path), str(backup._prev_training_metadata_path)


def back_up(backup: keras.callbacks.BackupAndRestore) -> None:
    backup._save_model()


def around_backups(
    backup: keras.callbacks.BackupAndRestore, around: Callable[[Callable[[], None]], None]
) -> Scope:
    return overridden(backup, _save_model=functools.partial(around, current(backup, "_save_model")))


def backing_up_as(backup: keras.callbacks.BackupAndRestore, metadata: str, epoch: int) -> Scope:
    """Have the callback write that epoch to that file.

    By itself it counts from 0 until an epoch has ended, wherever it resumed.
    """
    return overridden(backup, _training_metadata_path=metadata, _current_epoch=epoch)


# Older versions take a training batch inside their graph, with the shapes of the dataset's spec.
TAKES_BATCHES_IN_PYTHON = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


def dataset_of(x: Any, y: Any, batch_size: int | None) -> tf.data.Dataset:
    """Return the batches that `fit` would make of this data."""
    return data_adapters.get_data_adapter(x, y, batch_size=batch_size).get_tf_dataset()
