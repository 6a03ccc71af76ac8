"""What the workers of the tests run."""

import copy
import functools
import os
import pickle
import signal
import time
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers

import replicate
from benchmarks import private_memory
from replicate._compat import tf_devices, tf_profiles
from replicate.parameters import owners
from replicate.plan import cost
from replicate.tuning import speeds
from tests import parts, resuming
from tests.cluster import disagreements
from tests.models import CASES
from tests.parts import X, Y, mlp

MODELS = "mlp masked_loss stateful_lstm whole_batch_loss synchronized coupled".split()
MORE_MODELS = (
    "assigning_layer dict_io own_steps ragged regularized saturated_softmax sparse strings "
    "transformer"
).split()
SHARDS = {"uneven": ([4, 4, 4, 3], [6, 1]), "as_the_devices": ([6, 4, 2], [3, 2, 1])}


def compiled(model):
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-4), "mse", metrics=["mae"])
    return model


# Each of these is given a way to wrap a model, and must give the same for a plain one.


def shuffled_by_keras(wrap):
    """With the chief's seed, its order is the one that a single process would draw."""
    model = compiled(wrap(mlp))
    stoppers = [callbacks.ReduceLROnPlateau(patience=1, min_delta=9, verbose=1)]
    stoppers.append(callbacks.EarlyStopping(patience=2, min_delta=9, verbose=1))
    options = {"batch_size": 8, "epochs": 9, "validation_split": 0.2, "verbose": 0}
    return model.fit(X, Y, callbacks=stoppers, **options).history, model.get_weights()


def single_batches(wrap):
    model = compiled(wrap(mlp))
    logs = [model.train_on_batch(X[:rows], Y[:rows]) for rows in (7, 1)]
    return logs, model.test_on_batch(X, Y), model.predict_on_batch(X[:2]), model.get_weights()


def second_derivatives(wrap):
    model, x = wrap(mlp), tf.constant(X)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            outputs = tf.square(model(x))
        penalty = tf.reduce_mean(tf.square(inner.gradient(outputs, x)))
    return [gradient.numpy() for gradient in outer.gradient(penalty, model.trainable_weights)]


def several_steps_at_once(wrap):
    model = wrap(mlp)
    model.compile("sgd", "mse", steps_per_execution=2)
    history = model.fit(X, Y, batch_size=5, shuffle=False, verbose=0).history
    return history, model.predict(X, batch_size=5, verbose=0)


def chosen_settings(wrap):
    """Workers that chose differently would wait for each other in different steps."""
    model = compiled(wrap(mlp, weights_device="auto"))
    return model.fit(X, Y, batch_size=10, shuffle=False, verbose=0).history, model.get_weights()


def copies(wrap):
    """A worker whose copy had left the cluster would go on from its own, other weights."""
    model = compiled(wrap(mlp))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for twin in twins:
        twin.set_weights([w + worker_index() for w in twin.get_weights()])
        twin.fit(X, Y, batch_size=12, shuffle=False, verbose=0)
    return [twin.get_weights() for twin in twins]


def worker_index():
    return replicate.join_cluster().index


SAME_AS_PLAIN = [
    copies,
    shuffled_by_keras,
    single_batches,
    second_derivatives,
    several_steps_at_once,
    chosen_settings,
]


def shard_rows(name):
    """Each worker's batches, as row numbers."""
    rows = iter(range(len(X)))
    return [[[next(rows) for _ in range(size)] for size in sizes] for sizes in SHARDS[name]]


def batches_of(batches):
    specs = tf.TensorSpec([None, 8]), tf.TensorSpec([None, 3])
    return tf.data.Dataset.from_generator(
        lambda: ((X[rows], Y[rows]) for rows in batches), output_signature=specs
    )


def train_on(model, batches):
    data = batches_of(batches).apply(tf.data.experimental.assert_cardinality(len(batches)))
    history = compiled(model).fit(data, epochs=2, shuffle=False, verbose=0).history
    return history, model.evaluate(data, verbose=0), model.get_weights()


def two_outputs():
    x = keras.Input((8,))
    return keras.Model(x, [layers.Dense(3, name="up")(x), layers.Dense(3, name="down")(x)])


def logs_of_each_output(model, batches, steps_per_execution):
    """Before 3.16, Keras weighs these by the shapes that the step was traced for."""
    data = batches_of(batches).map(lambda x, y: (x, (y, -y)))
    data = data.apply(tf.data.experimental.assert_cardinality(len(batches)))
    model.compile("sgd", ["mse", "mae"], steps_per_execution=steps_per_execution)
    return model.fit(data, shuffle=False, verbose=0).history


def four_epochs(model, *extra):
    options = {"batch_size": 8, "epochs": 4, "shuffle": False, "verbose": 0}
    history = compiled(model).fit(X, Y, callbacks=list(extra), **options)
    return history.epoch, model.get_weights()


class Job:
    def __init__(self, folder, index):
        self.folder, self.index = folder, index
        self.own_folder = folder / f"files-{self.index}"
        self.own_folder.mkdir(exist_ok=True)

    def wrap(self, build, **options):
        """Only the chief's initial weights are right."""
        keras.utils.set_random_seed(self.index)
        return replicate.to_multi_gpu(build, **options)

    def exercises(self, names):
        for name in names:
            yield name, lambda name=name: CASES[name].exercise(self.wrap(CASES[name].build))

    def more_models(self):
        return self.exercises(MORE_MODELS)

    def healthy(self):
        yield from self.exercises(MODELS)
        for function in SAME_AS_PLAIN:
            yield function.__name__, functools.partial(function, self.wrap)
        yield "micro", lambda: CASES["mlp"].exercise(self.wrap(mlp, micro_batches=2))
        yield "resumed", lambda: four_epochs(self.wrap(mlp), self.backup())
        yield "files", self.write_files
        yield "dropout", lambda: self.wrap(dropout)(np.ones((3, 64)), training=True).numpy()
        yield "verify", lambda: replicate.verify(compiled(self.wrap(mlp)), X, Y).ok
        yield "profile", self.profile
        yield "other_batches", self.shuffle_without_a_seed
        yield "other_models", lambda: self.wrap(lambda: parts.around(layers.Dense(4 + self.index)))
        yield "other_options", lambda: self.wrap(mlp, sync_batch_norm=bool(self.index))
        yield "other_calls", self.go_astray
        for cause, job in disagreements.REFUSED.items():
            yield cause, functools.partial(job, self.wrap, self.index)
        for name, (_, job) in disagreements.ALLOWED.items():
            yield name, functools.partial(job, self.wrap, self.index)
        yield "saved", self.save_and_load
        yield "not_saved", self.fail_to_save
        yield "other_sums", lambda: self.wrap(mlp)._connection.sum(np.ones(9 + self.index, "f"))
        yield "spare_memory", self.spare_memory
        yield "preempted", self.preempt
        replicate.join_cluster(sharded=True)
        yield "preempted_shards", self.preempt_shards
        for name in SHARDS:
            yield name, lambda name=name: train_on(self.wrap(mlp), shard_rows(name)[self.index])
        yield "blanks", self.blank_rows
        yield "own_shard", lambda: self.wrap(mlp).predict(X[self.index :: 2], verbose=0)

    def outputs_of_shards(self):
        replicate.join_cluster(sharded=True)
        for name, count in zip(SHARDS, (2, 1), strict=True):
            yield name, functools.partial(self.log_each_output, name, count)

    def log_each_output(self, name, steps_per_execution):
        own = shard_rows(name)[self.index]
        return logs_of_each_output(self.wrap(two_outputs), own, steps_per_execution)

    def unequal(self):
        yield "auto", self.choose_for_a_weaker_worker
        yield "given", lambda: noisy_epochs(self.wrap(noisy, shares=[1, 2, 9]))
        yield "too_few", lambda: self.wrap(mlp, shares=[1, 2])
        replicate.join_cluster(sharded=True)
        rows = shard_rows("as_the_devices")[self.index]
        yield "shards", lambda: train_on(self.wrap(mlp, shares=[3, 1, 2]), rows)

    def choose_for_a_weaker_worker(self):
        """The second worker's device is half as quick as the chief's two, and far smaller."""
        limits = dict.fromkeys(["CPU:1", "CPU:2"], 2**19 if self.index else 2**30)
        with (
            mock.patch.object(speeds, "_seconds", lambda *_: 1 + self.index),
            mock.patch.object(tf_devices, "memory_limits", lambda: limits),
        ):
            model = self.wrap(noisy, micro_batches="auto", shares="auto")
            results, target = noisy_epochs(model), model._engine.target
        return results, target.shares, target.layout.micro_batches

    def on_gpus(self):
        yield "environment", lambda: (self.index, os.environ["CUDA_VISIBLE_DEVICES"], grows())
        yield "spread", self.spread
        with mock.patch.object(cost, "_LEAST_SHARD", 0):
            yield "in_shards", lambda: single_batches(self.wrap)

    def spread(self):
        model = self.wrap(wide, weights_device="spread", sync_batch_norm=True)
        result = clipped(model)
        return result, sorted({owners.of(v) for v in model.trainable_weights})

    def save_and_load(self):
        """The chief's disk is slow, and it has saved alone just before."""
        model, path, found = self.wrap(mlp), self.folder / "shared.weights.h5", []
        save = model.template.save_weights
        vars(model.template)["save_weights"] = lambda *args: (time.sleep(0.5), save(*args))
        for value in 1, 2:
            if not self.index:
                model.save_weights(path)
            model.set_weights([np.full_like(w, value) for w in model.get_weights()])
            model.save_weights(path)
            model.load_weights(path)
            found.append(model.get_weights()[0].mean())
        started = time.monotonic()
        if self.index:
            model.save_weights(self.folder / "never.weights.h5")
        model.predict_on_batch(X)
        return found, time.monotonic() - started < 150  # It would wait 180 s for the chief.

    def profile(self):
        model = compiled(self.wrap(mlp))
        return replicate.profile(model, X, Y, batch_size=12).step_seconds > 0, model.get_weights()

    def fail_to_save(self):
        def full(*args):
            raise OSError("The disk is full")

        model = self.wrap(mlp)
        vars(model.template)["save_weights"] = full
        model.save_weights(self.folder / "full.weights.h5")

    def spare_memory(self):
        """What a call needs beyond the weights, as a share of them, when they must all be sent."""
        model = self.wrap(lambda: parts.stack((8,), layers.Dense(4096), layers.Dense(4096)))
        model.predict(X[:2], verbose=0)
        model.weights[2].assign(tf.fill((4096, 4096), 1.0 + self.index))
        with private_memory.watched() as seen:
            model.predict(X[:2], verbose=0)
        return np.unique(model.weights[2]).tolist(), (seen.peak - seen.first) / 2**26

    def blank_rows(self):
        """The ops that pad the inputs and were not pruned, in steps of fixed and of open size."""
        model, rows = compiled(self.wrap(disagreements.linear())), shard_rows("as_the_devices")
        steps = (functools.partial(model.train_on_batch, X[r], Y[r]) for r in rows[self.index])
        ran = [[node.name for node in tf_profiles.executed_nodes(step)] for step in steps]
        return [len(names) > 0 for names in ran[:2]], [
            n for names in ran for n in names if "blank" in n
        ]

    def stop_and_resume(self, strike, *given, **options):
        """Only the chief has a backup, and only the other is terminated."""
        folder = None if self.index else self.folder / "preempted"
        first = self.wrap(disagreements.linear())
        try:
            resuming.run(first, folder, *given, *[strike] * self.index, **options)
        except SystemExit as stop:
            resumed = resuming.run(self.wrap(disagreements.linear()), folder, *given, **options)
            return (stop.code, int(first.optimizer.iterations)), resumed

    def preempt(self):
        strike = resuming.Terminate("on_test_batch_end", 11)
        return self.stop_and_resume(strike, *resuming.with_memory())

    def preempt_shards(self):
        data = {"x": batches_of(shard_rows("uneven")[self.index])}
        strike = resuming.Terminate("on_train_batch_end", 10)
        return self.stop_and_resume(strike, data=data, validates=False)

    def dies(self):
        yield "error", lambda: self.interrupted(signal.SIGKILL, self.backup())

    def freezes(self):
        yield "error", lambda: self.interrupted(signal.SIGSTOP)

    def interrupted(self, how, *extra):
        def strike(epoch, logs):
            if self.index and epoch == 2:
                os.kill(os.getpid(), how)

        checkpoint = callbacks.ModelCheckpoint(self.folder / "last.keras")
        striker = callbacks.LambdaCallback(on_epoch_begin=strike)
        four_epochs(self.wrap(mlp), striker, checkpoint, *extra)

    def backup(self):
        return callbacks.BackupAndRestore(self.own_folder / "backup")

    def write_files(self):
        model = compiled(self.wrap(mlp))
        writers = [
            callbacks.ModelCheckpoint(self.own_folder / "checkpoint.keras"),
            callbacks.CSVLogger(self.own_folder / "log.csv"),
            callbacks.TensorBoard(self.own_folder / "board"),
        ]
        model.fit(X, Y, callbacks=writers, validation_data=(X, Y))
        model.save_weights(self.own_folder / "saved.weights.h5")
        model.summary()
        return model.get_weights()

    def shuffle_without_a_seed(self):
        data = tf.data.Dataset.from_tensor_slices((X, Y))
        compiled(self.wrap(mlp)).fit(data.shuffle(99).batch(8), shuffle=False, verbose=0)

    def go_astray(self):
        model = compiled(self.wrap(mlp))
        (model.fit if self.index else model.evaluate)(X, Y, verbose=0)


def wide():
    """Large enough for several sections."""
    dense = functools.partial(layers.Dense, 64, "tanh", kernel_regularizer="l2")
    return parts.stack(
        (8,), dense(), dense(), layers.BatchNormalization(), dense(), layers.Dense(3)
    )


def clipped(model):
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3, global_clipnorm=0.5), "mse")
    history = model.fit(X, Y, batch_size=11, epochs=2, shuffle=False, verbose=0).history
    return history, model.predict(X, verbose=0), model.get_weights()


def noisy():
    body = layers.Dense(1024, "tanh"), layers.Dropout(0.2), layers.Dense(3)
    return parts.stack((8,), layers.BatchNormalization(), *body)


def noisy_epochs(model):
    x, y = np.tile(X, (12, 1)), np.tile(Y, (12, 1))
    model.compile("sgd", "mse")
    history = model.fit(x, y, batch_size=250, epochs=2, shuffle=False, verbose=0).history
    return history, model.predict(x, 250, verbose=0), model.get_weights()


def grows():
    return [
        tf.config.experimental.get_memory_growth(g) for g in tf.config.get_visible_devices("GPU")
    ]


def dropout():
    return parts.stack((64,), layers.Dropout(0.5))
