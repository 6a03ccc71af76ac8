"""Follow Keras's `fit` from step to step, to stop it between two or to start it there."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_graphs, keras_loops
from replicate.driver.engine import Engine
from replicate.feeding import lookahead
from replicate.parameters.optimizer_state import optimizers_of
from replicate.saving.resume import progress
from replicate.saving.resume.backup import Backup
from replicate.saving.resume.progress import METRICS, UNLISTED, Arrays, Progress
from replicate.saving.resume.replay import Replay, digest_of
from replicate.steps import loops
from replicate.steps.dry_run import dry_run
from replicate.steps.methods import is_stock_method
from replicate.tracing import user_code
from replicate.tracing.tensors import Nest
from replicate.util import termination
from replicate.util.notices import warn

Logs = dict[str, Any] | None


@contextlib.contextmanager
def resumable(
    model: keras.Model, engine: Engine, call: loops.Arguments, graph: Callable[[], tf.Graph | None]
) -> Iterator[None]:
    """Make the `fit` inside resumable.

    Nothing changes unless the chief has a `BackupAndRestore`. `graph` gives the training step
    that ran last.
    """
    given = [c for c in call.callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
    backups = [Backup(callback, engine.template) for callback in given]
    with contextlib.ExitStack() as stack:
        if engine.process_group.anywhere("the start of a call", bool(backups)):
            run = _Fit(model, engine, call, backups, graph, stack)
            for backup in backups:
                stack.enter_context(backup.kept())
            stack.enter_context(keras_loops.seeing_epochs(model, run.follow))
            stack.enter_context(
                call.with_callbacks(model, [_First(run), *call.callbacks, _Last(run)])
            )
            # Or a later `fit` would begin at that epoch too.
            stack.callback(setattr, model, keras_loops.RESUME_EPOCH, None)
        yield


class _Fit:
    """Every process keeps the same count of one `fit`, but only the chief has backups."""

    def __init__(
        self,
        model: keras.Model,
        engine: Engine,
        call: loops.Arguments,
        backups: list[Backup],
        graph: Callable[[], tf.Graph | None],
        stack: contextlib.ExitStack,
    ) -> None:
        self.model, self.process_group, self._engine = model, engine.process_group, engine
        self._call, self._backups, self._stack = call, backups, stack
        self._callbacks = call.callbacks
        self.epochs: keras_loops.Epochs | None = None  # an override of `fit` may have its own loop
        self.now = Progress()
        self.step_end = 0
        self.before_validation: Arrays | None = None
        self._is_over = False
        self._source: Backup | None = None
        self._resumed: Progress | None = None
        self._real_graph = graph
        self._dry_graph: tf.Graph | None = None

    def follow(self, epochs: keras_loops.Epochs) -> None:
        self.epochs = epochs
        self.now.batching = {
            "batches in an epoch": epochs.steps,
            "batch_size": self._call.get("batch_size"),
            "steps_per_execution": self.model.steps_per_execution,
            "shards": self.process_group.count if self.process_group.sharded else 1,
        }
        self._stack.enter_context(epochs.run_by(self._steps))
        # The data's iterator and its buffers must not wait for the garbage collector.
        self._stack.callback(setattr, self, "epochs", None)
        self._stack.enter_context(keras_loops.with_last_logs(self.model, lambda: self.now.logs))
        self._stack.enter_context(termination.deferred())
        for backup in self._backups:
            self._stack.enter_context(backup.saving(self._progress))

    # Starting

    def prepare(self) -> None:
        """Check the backups, and build the model before the callback loads its weights.

        The callback builds just one optimizer, and no metric.
        """
        damage = next(filter(None, (backup.make_ready() for backup in self._backups)), "")
        if self.process_group.anywhere("the start of a call", bool(damage)):
            raise OSError(self.process_group.from_chief(damage.encode(errors="replace")).decode())
        self._source = next((own for own in reversed(self._backups) if own.exists()), None)
        if self.epochs and self.process_group.anywhere("the start of a call", self._must_trace()):
            step = self._engine.template.train_step
            self._dry_graph = dry_run(self._engine, step, self.epochs.spec, updates=True)

    def _must_trace(self) -> bool:
        """Tell whether the backup has parts that only a trace of the step builds, or finds."""
        template, saved = self._engine.template, self._source and self._source.progress()
        if not self._source or not user_code.of_training(template).effect:
            return bool(self._source)
        arrays = Progress.from_bytes(saved).arrays if saved else {}
        parts = [*keras_graphs.layers_in(template), *optimizers_of(template)]
        is_built = all(part.built for part in parts if part is not template.optimizer)
        lacks_metrics = len(arrays.get(METRICS, [])) > len(template.metrics_variables)
        return not is_built or lacks_metrics or bool(arrays.get(UNLISTED))

    def model_state(self) -> Arrays:
        return progress.model_state(self._engine.template, self._real_graph() or self._dry_graph)

    def resume(self) -> None:
        """Restore the progress. This comes after the callbacks have begun and reset themselves."""
        if not self.epochs:
            return
        saved = b""
        if self._source:
            from_keras = Progress(getattr(self.model, keras_loops.RESUME_EPOCH) or 0)
            saved = self._source.progress() or from_keras.to_bytes()
        saved = self.process_group.from_chief(saved)
        self._resumed = resumed = Progress.from_bytes(saved) if saved else None
        setattr(self.model, keras_loops.RESUME_EPOCH, resumed.epoch if resumed else None)
        self.now.seed = self._replay().keep_the_shuffle(resumed.seed if resumed else None)
        if resumed:
            self._check_batching(resumed)
            self.now.epoch = resumed.epoch
            progress.restore_callbacks(resumed, self._callbacks)
            template, graph = self._engine.template, self._dry_graph
            for name in progress.restore_model_state(template, graph, resumed.arrays):
                if name != METRICS or resumed.batch:
                    warn(
                        f"The backup's {name} do not fit '{self.model.name}', and start afresh. If "
                        "the model is as it was, run one batch through it before `fit`."
                    )
            if resumed.epoch < (self._call.get("epochs") or resumed.epoch + 1):
                earlier = range(self._call.get("initial_epoch") or 0, resumed.epoch)
                self._replay().pass_over_epochs(len(earlier))

    def _replay(self) -> Replay:
        assert self.epochs
        return Replay(self.epochs, self.process_group, self.model.steps_per_execution)

    def _check_batching(self, resumed: Progress) -> None:
        for name, was in resumed.batching.items():
            if resumed.batch and was != self.now.batching[name]:
                warn(
                    f"The backup was made {resumed.batch} batches into epoch {resumed.epoch + 1}, "
                    f"with {name}: {was}. Received: {self.now.batching[name]}. That epoch starts "
                    "again from the backup's weights, so some samples are seen twice. To go on "
                    "from the next step, stop now and run as before."
                )
                resumed.batch = 0
                resumed.arrays.pop(METRICS, None)

    def _reenter(self, resumed: Progress) -> None:
        """Undo what Keras did in beginning the epoch again, such as a change of learning rate."""
        template = self._engine.template
        if self._source:
            self.model.load_weights(self._source.weights)
        self.process_group.take_chiefs(template)
        progress.restore_model_state(template, self._dry_graph, resumed.arrays)
        self.now.batch, self.now.logs = resumed.batch, resumed.logs

    # Running

    def _steps(self) -> Iterator[tuple[Any, ...]]:
        """Yield the steps of one epoch that are still to run, as Keras's loop takes them."""
        assert self.epochs
        resumed, self._resumed, self.now.batch = self._resumed, None, 0
        if resumed and resumed.batch is not None and resumed.epoch == self.now.epoch:
            self._reenter(resumed)
        done, replay, digests = self.now.batch, self._replay(), list[int]()
        self.now.digests = digests

        def note(batch: Nest) -> None:
            digests.extend([digest_of(batch)] if self._backups else [])

        for *numbers, batches in self.epochs.as_keras_does():
            first, spec = numbers[0], getattr(batches, "element_spec", None)
            taken = replay.take(batches) if first < done else None
            if resumed and taken is not None:
                if replay.were_done(resumed, len(digests), own := list(map(digest_of, taken))):
                    digests += own
                    continue
                self.model.reset_metrics()
                done = self.now.batch = first
            self.stop_if_asked()
            self.step_end = first + self.model.steps_per_execution
            if taken or is_stock_method(self._engine.template, "make_train_function"):
                batches = lookahead.Watched(itertools.chain(taken or [], batches), spec, note)
            yield *numbers, batches

    # Stopping

    def _progress(self) -> Progress:
        arrays = dict(self.before_validation or self.model_state())
        reached = dataclasses.replace(self.now, watchers={}, arrays=arrays)
        progress.note_callbacks(reached, self._callbacks)
        return reached

    def stop_if_asked(self) -> None:
        if not self.process_group.stopping:
            return
        if self.step_end or self._is_over:  # or nothing is new
            for backup in self._backups:
                keras_loops.back_up(backup.callback)
                print(
                    f"\nStopped by SIGTERM. The backup is in {backup.callback.backup_dir}: run the "
                    "same command to go on.",
                    file=sys.stderr,
                )
        # A scheduler may kill them all as soon as one has left.
        self.process_group.anywhere("the end of a call", True)
        raise termination.ending()

    def finish(self) -> None:
        """Stop here if a signal has come, because the callbacks may take long to end."""
        if self.model.stop_training:
            self.now.epoch = max(self.now.epoch, self._call.get("epochs") or 0)
        self._stop_if_any_was_asked()

    def delete_backups(self) -> None:
        """Delete the backups once the callbacks have ended.

        A signal that comes meanwhile has them written again.
        """
        self._is_over = True
        self._stop_if_any_was_asked()
        for backup in self._backups:
            backup.delete()
        self._stop_if_any_was_asked()

    def _stop_if_any_was_asked(self) -> None:
        if self.model.stop_training:
            termination.yield_to_own_handler()
        self.process_group.anywhere("the end of a call", True)
        self.stop_if_asked()


class _Follower(keras.callbacks.Callback):
    def __init__(self, run: _Fit) -> None:
        super().__init__()
        self._run = run


class _First(_Follower):
    def on_train_begin(self, logs: Logs = None) -> None:
        self._run.prepare()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._run.now.epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._run.now.batch, self._run.now.logs = self._run.step_end, dict(logs or {})

    def on_test_begin(self, logs: Logs = None) -> None:
        self._run.before_validation = self._run.model_state()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.now.epoch = epoch + 1
        self._run.now.batch = self._run.before_validation = None

    def on_train_end(self, logs: Logs = None) -> None:
        self._run.finish()


class _Last(_Follower):
    def on_train_begin(self, logs: Logs = None) -> None:
        self._run.resume()

    def on_train_end(self, logs: Logs = None) -> None:
        self._run.delete_backups()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Validation winds up first, as a callback may have swapped the weights for it."""
        if self._run.process_group.stopping and not self.model.stop_training:
            self.model.stop_evaluating = True

    def on_test_end(self, logs: Logs = None) -> None:
        if self.model.stop_evaluating and not self.model.stop_training:
            self._run.stop_if_asked()
