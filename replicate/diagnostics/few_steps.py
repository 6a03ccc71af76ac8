"""Run a few steps as `predict` and `fit` run them, and note what comes of them."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_variables
from replicate.diagnostics.observations import CHANGES, Observation
from replicate.diagnostics.sides import Side
from replicate.feeding import lookahead
from replicate.parameters import layer_traits
from replicate.steps.methods import is_stock_method
from replicate.tracing.tensors import Nest, leading_size, tensors_in

_BATCHES = 4
MOST_IN_ONE_STEP = 2  # Whatever `steps_per_execution` is, a step takes at most so many batches.


class FewSteps:
    def __init__(self, side: Side, data: Nest, trains: bool, predicts: bool) -> None:
        self._side, self._template = side, side.template
        x = keras.utils.pack_x_y_sample_weight(keras.utils.unpack_x_y_sample_weight(data)[0])
        self._data, self._x = _dataset_of(data), _dataset_of(x)
        self._train = side.step_function("train") if trains else None
        self._predict = side.step_function("predict") if predicts else None

    def observe(self, into: Observation) -> None:
        """Predict, train, and predict again, so that any stale copy of a weight shows."""
        template, metrics = self._template, set(map(id, self._template.metrics_variables))
        state = [v for v in layer_traits.variables_of(template) if id(v) not in metrics]
        self._note_predictions(into, "outputs")
        if self._train:
            before = list(map(_value, state))
            with self._batches(self._data, "train") as batches:
                for step in range(_BATCHES // template.steps_per_execution):
                    into.note("losses in `fit`", step, self._train(batches))
            for variable, old in zip(reversed(state), reversed(before), strict=True):
                into.note_change(CHANGES, variable, old, _value(variable), _BATCHES)
            self._note_predictions(into, "outputs afterwards")

    def _note_predictions(self, into: Observation, kind: str) -> None:
        if self._predict:
            with self._batches(self._x.take(2), "predict") as batches:
                for step, batch in enumerate(batches):
                    into.note(kind, step, self._predict([batch]))

    @contextlib.contextmanager
    def _batches(self, dataset: tf.data.Dataset, kind: str) -> Iterator[Iterator[Nest]]:
        with tf.device("CPU:0"):
            batches = iter(dataset)
        if is_stock_method(self._template, f"make_{kind}_function"):
            batches = lookahead.Batches(batches, dataset.element_spec)
        with lookahead.in_loop(lookahead.Loop(self._template)):
            yield batches


def _value(variable: keras.Variable) -> np.ndarray:
    with tf.device((store := keras_variables.storage(variable)).device):
        return store.numpy()


def _dataset_of(batch: Nest) -> tf.data.Dataset:
    """Return batches that hold the same samples, each in another order."""
    batch, leaves = keras.tree.lists_to_tuples(batch), tf.nest.flatten(batch)
    rows = int(leading_size(tensors_in(batch)[0]))
    can_turn = all(
        leaf is None or (isinstance(leaf, tf.Tensor) and leaf.shape[:1] == [rows])
        for leaf in leaves
    )

    def turned(shift: int) -> tf.data.Dataset:
        def turn(leaf: Nest) -> Nest:
            is_turned = can_turn and leaf is not None
            return tf.gather(leaf, np.roll(range(rows), shift)) if is_turned else leaf

        return tf.data.Dataset.from_tensors(tf.nest.map_structure(turn, batch))

    with tf.device("CPU:0"):
        return functools.reduce(tf.data.Dataset.concatenate, map(turned, range(_BATCHES)))
