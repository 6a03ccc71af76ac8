"""Name the Python code that is to run on the devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from replicate._compat import keras_training
from replicate.tracing.inputs import Rows
from replicate.tracing.tensors import Nest
from replicate.tracing.user_code import UserCode


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """`function(*arguments)`, which calls `model`. The model's inputs come first."""

    model: keras.Layer  # the template, or a layer in it
    function: Callable[..., Nest]
    arguments: Sequence[Nest]
    told: Mapping[int, Rows] = dataclasses.field(default_factory=dict)  # first axes, by ids
    scores: bool = False  # It ends in the loss, which takes in the layers' penalties.

    @functools.cached_property
    def code(self) -> UserCode:
        objects = tf.nest.flatten(self.arguments)
        if self.scores:
            objects += keras_training.scoring_code(self.model)
            objects += [weight.regularizer for weight in self.model.weights]
        return UserCode(self.model, *objects)
