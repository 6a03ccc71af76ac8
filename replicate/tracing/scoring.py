"""Write Keras's own step, up to its loss and metrics, as one function of tensors."""

import contextlib

import keras
import tensorflow as tf

from replicate._compat import keras_calls, keras_training
from replicate.parameters.optimizer_state import optimizers_of
from replicate.tracing import trace
from replicate.tracing.body import Body
from replicate.tracing.inputs import Rows
from replicate.tracing.tensors import Nest
from replicate.util.changes import current, overridden


class _Built(BaseException):
    """Keras has built the model, and was about to call it."""


def build(model: keras.Model, data: Nest, training: bool) -> None:
    """Have Keras build the model as its first call would, and stop short of that call."""
    call = current(model, "call")

    def only_symbolically(*args: Nest, **kwargs: Nest) -> Nest:
        if not keras_calls.in_symbolic_scope():
            raise _Built
        return call(*args, **kwargs)

    if not model.built:
        with overridden(model, call=only_symbolically), contextlib.suppress(_Built):
            x = keras.utils.unpack_x_y_sample_weight(data)[0]
            keras_calls.call_as_keras_does(model, x, training)
        # If the symbolic call failed, Keras leaves the rest to the real one, and tries no more.
        model.built = True


def of_batch(model: keras.Model, data: Nest, training: bool) -> Body:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    paired = Rows.ONE_EACH if keras_training.has_stock_loss(model) else Rows.NONE
    targets = set(map(id, keras.tree.flatten((y, sample_weight))))
    told = dict.fromkeys(targets - set(map(id, keras.tree.flatten(x))), paired)
    sizes = (t.shape[0] for t in keras.tree.flatten(x) if t is not None and t.shape.rank)
    arguments = x, y, sample_weight, tf.constant(next(sizes, None) or 1.0, tf.float32)

    def loss(x: Nest, y: Nest, sample_weight: Nest, known_rows: tf.Tensor) -> tf.Tensor:
        with keras_training.weighing_output_losses(model, known_rows):
            return _score(model, x, y, sample_weight, training)

    return Body(model, loss, arguments, told, scores=True)


def _score(model: keras.Model, x: Nest, y: Nest, sample_weight: Nest, training: bool) -> tf.Tensor:
    outputs = keras_calls.call_as_keras_does(model, x, training)
    x, y, outputs, sample_weight = trace.to_be_scored(x, y, outputs, sample_weight)
    loss = keras_training.loss_as_keras_does(model, x, y, outputs, sample_weight, training)
    rows = tf.shape(next(leaf for leaf in keras.tree.flatten(x) if leaf is not None))[0]
    keras_training.loss_tracker(model).update_state(loss, sample_weight=rows)
    if metrics := keras_training.compiled_metrics(model):
        reads = getattr(keras_calls.stateless_scope(), "reads", [])
        before = len(reads)
        metrics.update_state(y, outputs, sample_weight)
        updated = model.trainable_weights + [v for o in optimizers_of(model) for v in o.variables]
        if training and set(map(id, reads[before:])) & set(map(id, updated)):
            raise ValueError("A metric reads the weights, which it must see after their update.")
    return tf.reduce_sum(loss) if loss.shape.rank else loss
