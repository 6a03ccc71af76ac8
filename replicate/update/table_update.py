"""Update the rows of a host's table that a step does not touch, without waiting for its gradient.

Keras's optimizers rewrite every row, but a row that was not looked up has a gradient of zero. So
the touched rows are set aside as soon as the ids are known, and the whole table takes a step with
no gradient. When the gradient comes, the rows that were set aside take their true step, and are
written back. Every row goes through the optimizer's own arithmetic exactly once.
"""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras import optimizers

from replicate._compat import keras_variables
from replicate.parameters import optimizer_state
from replicate.tracing.tensors import Gradient

# Each of these updates a row from that row's own gradient and slots alone.
_ROW_BY_ROW = (
    optimizers.Adadelta,
    optimizers.Adagrad,
    optimizers.Adam,
    optimizers.Adamax,
    optimizers.AdamW,
    optimizers.Ftrl,
    optimizers.Lion,
    optimizers.Nadam,
    optimizers.RMSprop,
    optimizers.SGD,
)
_FEWEST_ROWS = 1024  # A smaller table is rewritten in no time.

UpdateStep = Callable[[Gradient, tf.Variable, tf.Tensor], None]


def suits(optimizer: keras.Optimizer, table: keras.Variable) -> bool:
    """Tell whether the update of this table, with a sparse gradient, may go in two parts."""
    is_whole_step = optimizer.gradient_accumulation_steps or "update_step" in vars(optimizer)
    return type(optimizer) in _ROW_BY_ROW and not is_whole_step and table.shape[0] >= _FEWEST_ROWS


class TwoPartUpdate:
    """This takes the place of an optimizer's `update_step`, while its update is traced."""

    def __init__(self, optimizer: keras.Optimizer, tables: Sequence[keras.Variable]) -> None:
        self._plain: UpdateStep = optimizer.update_step
        slots = list(optimizer_state.slots_of(optimizer))
        # Each table and slot has a variable for the rows that are set aside.
        self.states = {
            id(keras_variables.storage(table)): [
                (own, keras_variables.for_some_rows(own))
                for own in (table, *(slot for slot, weight in slots if weight is table))
            ]
            for table in tables
        }

    def __call__(self, gradient: Gradient, variable: tf.Variable, rate: tf.Tensor) -> None:
        state = self.states.get(id(variable), [])
        if len(state) < 2 or not isinstance(gradient, tf.IndexedSlices):
            return self._plain(gradient, variable, rate)  # With no slot it is sparse already.
        stores = [keras_variables.storage(own) for own, _ in state]
        rows, positions = tf.unique(gradient.indices)
        aside = [tf.gather(store.value(), rows) for store in stores]
        with tf.control_dependencies(aside):  # or the table would be copied for those reads
            nothing = tf.zeros([0, *variable.shape[1:]], gradient.dtype), tf.zeros([0], rows.dtype)
            self._plain(tf.IndexedSlices(*nothing, gradient.dense_shape), variable, rate)
        with tf.control_dependencies([tf.identity(gradient.values)]):
            for (_, few), values in zip(state, aside, strict=True):
                few.assign(values, read_value=False)
        with keras_variables.stored_in(state):
            own = tf.IndexedSlices(gradient.values, positions, tf.shape(state[0][1]))
            self._plain(own, state[0][1], rate)
        for store, (_, few) in zip(stores, state, strict=True):
            tf.raw_ops.ResourceScatterUpdate(
                resource=store.handle, indices=rows, updates=few.value()
            )
            tf.raw_ops.DisableCopyOnRead(resource=store.handle)  # or each look-up would copy it
