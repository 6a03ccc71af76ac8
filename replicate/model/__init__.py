"""Define the `keras.Model` that users hold."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from replicate._compat import keras_graphs, tf_tapes
from replicate.driver.engine import Engine
from replicate.driver.options import Options
from replicate.driver.target import unchanged
from replicate.emit.process_group import ALONE, ProcessGroup
from replicate.estimates import paper
from replicate.estimates.summary import describe
from replicate.ir.layout import Layout
from replicate.model.replicas import Replicas
from replicate.model.trainer import ParallelTrainer
from replicate.parameters import layer_traits
from replicate.parameters.optimizer_state import training_variables
from replicate.saving import checkpoints, old_weights, savers
from replicate.steps import methods, routing
from replicate.tracing.tensors import tensors_in
from replicate.tuning import search
from replicate.update.apply import take_over_optimizers
from replicate.util import changes, devices
from replicate.util.devices import check_no_strategy
from replicate.util.shortcuts import Shortcut

T = TypeVar("T")


class ParallelModel(ParallelTrainer):
    """This model runs its `template` on several devices. `to_multi_gpu` makes it.

    Use it as you would use any `keras.Model`. It has no state of its own: the weights, optimizer,
    loss and metrics are the template's, and so is any attribute that is not defined here.

    Attributes:
        template: The ordinary Keras model, on the same variables.
    """

    _replicas: Replicas
    _taped_calls: int

    def __init__(self, engine: Engine) -> None:
        template = engine.template
        state = [*layer_traits.variables_of(template), *training_variables(template)]
        with changes.undone_on_error([*layer_traits.own_layers(template), *state]):
            super().__init__(engine)
            savers.install(template, engine.host)
        self.__dict__.update(_taped_calls=0, _replicas=Replicas(engine))

    def __repr__(self) -> str:
        return f"<ParallelModel name={self.name}, devices={self._engine.target.layout.devices}>"

    def __reduce__(self) -> tuple[Any, ...]:
        options = dataclasses.asdict(self._engine.asked)
        return _restore, (self.template, options, self._jit_request)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelModel":
        template, engine = copy.deepcopy(self.template, memo), self._engine
        twin = type(self)(Engine(template, engine.asked, engine.process_group))
        twin.jit_compile = self._jit_request
        return twin

    @property
    def replicas(self) -> list[keras.Model]:
        """Return the template's graph as rebuilt for each replica. Training does not use these."""
        return self._replicas.models()

    # Calling

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(keras.backend.is_keras_tensor, keras.tree.flatten((args, kwargs)))):
            return super().__call__(*args, **kwargs)
        return self.call(*args, **kwargs)

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        check_no_strategy()
        outputs = routing.call(self._engine, unchanged, inputs, *args, **kwargs)
        if tf_tapes.is_recorded(tensors_in(outputs)):
            self._find_optimizers()
        return outputs

    def _find_optimizers(self) -> None:
        """Take over the optimizers that train this model's weights.

        A user's own loop has an optimizer of its own, which can be known once it is built.
        """
        host, calls = self._engine.host, self._taped_calls + 1
        self._taped_calls = calls
        is_away = self._engine.target.spread or host != devices.default()
        is_away &= self._engine.target.policy.uses(Shortcut.LOOP_OPTIMIZER)
        # The search takes a while, so an eager loop makes it ever more rarely.
        if is_away and (tf.inside_function() or calls.bit_count() == 1):
            take_over_optimizers(self.template.weights, host)

    def build(self, input_shape: Any = None) -> None:
        if not self.template.built:
            with tf.device(self._engine.host):
                self.template.build_from_config({"input_shape": input_shape})
            self._engine.place_variables()

    def reset_states(self) -> None:
        """Zero the state of every stateful RNN, unless the template has this method itself."""
        if methods.is_own(self.template, "reset_states"):
            return self.template.reset_states()
        with tf.device(self._engine.host):
            for layer in keras_graphs.layers_in(self.template):
                if isinstance(layer, keras.layers.RNN):
                    layer.reset_state()

    def get_weights(self) -> list[np.ndarray]:
        return self._on_host(self.template.get_weights)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        self._on_host(self.template.set_weights, weights)

    def _on_host(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call it off the default device. Each weight would pass through that, and may not fit."""
        with tf.device(self._engine.host):
            return method(*args, **kwargs)

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        result = self._on_host(self.template.quantize, *args, **kwargs)
        self.jit_compile = self._jit_request  # the steps have traced the old variables
        return result

    # Files

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Print the template's summary, then what runs where, and each device's memory."""
        self.template.summary(*args, **kwargs)
        given = inspect.signature(keras.Model.summary).bind_partial(self, *args).arguments
        work = self._steps.last_training() or paper.declared(self._engine, self._steps.jit_compile)
        text = describe(self._engine, work, functools.partial(search.estimate, self._engine))
        ({**given, **kwargs}.get("print_fn") or print)(text)

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Save the template. A crash or a full disk leaves the earlier file whole."""
        save = functools.partial(self._on_host, self.template.save)
        self._save(lambda to: save(to, True, *args, **kwargs), filepath, overwrite)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save the template's weights, as safely as `save`."""
        save = functools.partial(self._on_host, self.template.save_weights)
        self._save(lambda to: save(to, True, *args, **kwargs), filepath, overwrite)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Export the template for serving."""
        self._save(lambda to: self.template.export(to, *args, **kwargs), filepath, True)

    def _save(self, write: Callable[[Any], None], filepath: Any, overwrite: bool) -> None:
        checkpoints.save_atomically(write, filepath, overwrite)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Load the template's weights, and the optimizer's state if the file has it.

        Files that Keras 2's `multi_gpu_model` wrote, with the template nested inside, work too.
        """
        nested = old_weights.read_nested(filepath, self.template)
        with tf.device(self._engine.host):
            if nested is None:
                self.template.load_weights(filepath, skip_mismatch, **kwargs)
            else:
                old_weights.load(self.template, nested, kwargs.get("by_name", False), skip_mismatch)


# The kind of parallel model that this process makes, and its group. To join a cluster changes them.
_membership: list[tuple[type[ParallelModel], ProcessGroup]] = [(ParallelModel, ALONE)]


def wrap(template: keras.Model, options: Options) -> ParallelModel:
    kind, group = _membership[0]
    return kind(Engine(template, options, group))


def process_group() -> ProcessGroup:
    return _membership[0][1]


def join(kind: type[ParallelModel], group: ProcessGroup) -> None:
    _membership[0] = kind, group


def _restore(template: keras.Model, saved: dict[str, Any], jit_compile: bool | str) -> Any:
    """Unpickle a parallel model. Users' pickles name this function, so keep it as it is."""
    layout = Layout(**saved["layout"])
    for device in (layout.host, *layout.devices):
        devices.find(device)
    if process_group().count == 1 and len(saved.get("shares") or ()) != len(layout.replicas):
        saved = {**saved, "shares": None}  # Those were a cluster's.
    parallel = wrap(template, Options(**{**saved, "layout": layout}))
    parallel.jit_compile = jit_compile
    return parallel
