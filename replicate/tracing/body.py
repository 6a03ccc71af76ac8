"""Name the Python code that is to run on the devices, and what is wanted of it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from replicate._compat import keras_training
from replicate.tracing.inputs import Rows
from replicate.tracing.tensors import Nest
from replicate.tracing.user_code import UserCode


class Mode(NamedTuple):
    """What is wanted of a call."""

    jit_compile: bool | str = False
    differentiated: bool = True
    outputs_only: bool = False  # nothing but the outputs can be read
    own_rows_only: bool = False  # of the inputs, other processes' rows may be blank
    # The call runs whole on the only replica, and its results stay where they are made.
    is_undivided: bool = False
    tables_on_device: bool = False  # That replica holds the embedding tables, and looks rows up.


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
