"""Keep the parallel models of a cluster's processes in step."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import callbacks

from replicate._compat import keras_loops, keras_saving
from replicate.cluster import agreement, batches, settings, state
from replicate.cluster.process_group import ClusterGroup
from replicate.driver.engine import Engine
from replicate.emit.process_group import ALONE
from replicate.feeding import lookahead
from replicate.model import ParallelModel
from replicate.parameters.optimizer_state import optimizers_of
from replicate.steps import loops, routing
from replicate.util.changes import overridden

_CHIEF_ONLY = (
    callbacks.BackupAndRestore,
    callbacks.CSVLogger,
    callbacks.ModelCheckpoint,
    getattr(callbacks, "OrbaxCheckpoint", callbacks.ModelCheckpoint),  # from Keras 3.13
    callbacks.ProgbarLogger,
    callbacks.RemoteMonitor,
    callbacks.TensorBoard,
)
_COUNTS = "epochs", "initial_epoch", "steps_per_epoch", "validation_freq"


class ClusterModel(keras_loops.SeesItsData, ParallelModel):
    def __init__(self, engine: Engine) -> None:
        group = engine.process_group
        assert isinstance(group, ClusterGroup)
        self.__dict__.update(_group=group, _connection=group.connection, _sharded=group.sharded)
        self.__dict__.update(_in_call=False, _calls_compared=set(), _steps_taken=0, _alone=None)
        super().__init__(engine)
        if group.sharded:  # A shard's predictions are its own business.
            options = dataclasses.replace(engine.asked, shares=engine.target.own_shares)
            follower = Engine(engine.template, options, ALONE, leader=engine)
            self.__dict__.update(_alone=ParallelModel(follower))

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if keras_saving.is_exporting():
            return super().call(inputs, *args, **kwargs)
        if self._sharded:
            raise ValueError(
                "With `join_cluster(sharded=True)` a direct call cannot see the whole batch. Use "
                "`fit`, `predict` or the `*_on_batch` methods, or your own `train_step`."
            )
        mode = repr(kwargs.get("training"))
        if mode not in self._calls_compared and not routing.stays_plain():
            given = batches.as_tensors(inputs), args, kwargs
            self._compare(lambda given: self.template(given[0], *given[1], **given[2]), given)
            self._calls_compared.add(mode)
        batches.assert_same(self._group, inputs)
        return super().call(inputs, *args, **kwargs)

    def _drive(self, name: str, args: Any, kwargs: Any) -> Any:
        if self._alone and name == "predict_on_batch":
            return self._alone.predict_on_batch(*args, **kwargs)
        return super()._drive(name, args, kwargs)

    def _loop(self, method: Callable[..., Any], name: str, call: loops.Arguments) -> Any:
        """Run the loop from the chief's state, and leave its output and files to the chief."""
        nested = self._in_call  # as when `fit` validates
        with contextlib.ExitStack() as stack:
            stack.enter_context(overridden(self, _in_call=True))
            if self._connection.index:
                call.set("verbose", 0)
            if not nested:
                self._connection.meet(f"a call of `{name}`")
            if not (nested and isinstance(call.get("callbacks"), callbacks.CallbackList)):
                stack.enter_context(
                    call.with_callbacks(self, self._own_callbacks(name, call, stack))
                )
            if name == "fit":
                self._check_fit(call)
            elif not nested:
                state.take_chiefs(self._connection, self.template)
            if self._alone and name == "predict":
                results = self._alone.predict(*call.args, **call.kwargs)
            else:
                results = super()._loop(method, name, call)
        self._connection.meet("the end of a call")  # the chief's files are whole by now
        return results

    def _check_fit(self, call: loops.Arguments) -> None:
        if not call.callbacks:
            raise TypeError(
                f"In a cluster, the `fit` of '{self.name}' must take `callbacks`. Give "
                "it `**kwargs`, and pass them on to `super().fit`."
            )
        defaults = inspect.signature(keras.Model.fit).parameters
        counts = {name: call.get(name) or defaults[name].default for name in _COUNTS}
        agreement.check_same(
            self._connection, "ways to train", settings.of_mapping("`fit`", counts)
        )

    def _own_callbacks(
        self, name: str, call: loops.Arguments, stack: contextlib.ExitStack
    ) -> list[callbacks.Callback]:
        kept = call.callbacks
        if self._connection.index:
            kept = [callback for callback in kept if not isinstance(callback, _CHIEF_ONLY)]
            for callback in kept:
                if "verbose" in vars(callback):
                    stack.enter_context(overridden(callback, verbose=0))
        return [_StayTogether(), *kept, _StartTogether()] if name == "fit" else kept

    def _compare(self, step: Callable[[Any], Any], data: Any) -> None:
        # That scope would also stop the step's own tape.
        with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
            agreement.check_same_code(self._connection, self._engine, step, data)

    def _agree_on_length(self, own: int | None) -> int | None:
        if not self._sharded:
            return own
        lengths = self._connection.meet("the count of batches", -1 if own is None else own)
        return None if lengths.min() < 0 else int(lengths.max())

    def _agree_on_seeds(self, own: int | None) -> Iterator[int] | None:
        """Return the chief's seed for each epoch.

        If it has none, draw new ones as one device would.
        """
        if self._sharded:
            return None
        offer = own is None, secrets.randbits(30) if own is None else own
        offers = self._connection.meet("the count of batches", *offer)
        is_drawn, seed = offers[0].tolist()
        return itertools.count(seed, is_drawn)

    def _wrap_step(self, kind: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        function = super()._wrap_step(kind, function)
        if not self._in_call:
            self._take_chiefs_training_state()
        unchecked = [getattr(self.template, f"{kind}_step")]

        @functools.wraps(function, updated=())
        def step(data: Any) -> Any:
            if self._sharded:
                agreed = batches.joined_shards(self._group, kind, iter(data), self._engine)
            else:
                agreed = batches.same_batches(self._connection, kind, iter(data))
            count = len(data) if kind == "predict" else self.steps_per_execution
            taken = lookahead.Taken(agreed, count, source=data)
            if unchecked:
                self._compare(unchecked[0], batches.as_one_device_takes(taken[0]))
                if kind == "train":  # its optimizers are built now
                    agreement.check_same(
                        self._connection, "optimizers", settings.of_decay(self.template)
                    )
                unchecked.clear()
            self._steps_taken += len(taken)
            with self._connection.errors_unwrapped():
                return function(list(taken) if kind == "predict" else taken)

        return step

    def _take_chiefs_training_state(self) -> None:
        """Take the chief's epoch, weights and optimizers.

        The chief may have restored a backup that no other process can read.
        """
        optimizers = optimizers_of(self.template)
        built = sum(optimizer.built << i for i, optimizer in enumerate(optimizers))
        epoch = getattr(self, keras_loops.RESUME_EPOCH) or 0
        everyones = self._connection.meet("the start of a call", built, epoch)
        built, epoch = everyones[0].tolist()
        setattr(self, keras_loops.RESUME_EPOCH, epoch or None)
        with tf.device(self._engine.host):
            for i, optimizer in enumerate(optimizers):
                if built >> i & 1 and not optimizer.built:
                    optimizer.build(self.trainable_variables)
        state.note_learning_rates(self._connection, self.template)
        state.take_chiefs(self._connection, self.template, optimizers=True)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        if not self._connection.index:
            super().summary(*args, **kwargs)

    def _save(self, write: Callable[[Any], None], filepath: Any, overwrite: bool) -> None:
        if self._connection.index:
            return self._group.saves.wait_for(self.template, filepath)
        with self._group.saves.writing(self.template, filepath):
            super()._save(write, filepath, overwrite)


class _StayTogether(callbacks.Callback):
    """This callback comes first, so that no checkpoint is made of weights that have drifted."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        steps, self.model._steps_taken = self.model._steps_taken, 0
        state.check_together(self.model._connection, self.model.template, epoch, steps)


class _StartTogether(callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.model._take_chiefs_training_state()
