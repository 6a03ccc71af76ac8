"""Choose an owner for each of a model's weights."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import keras
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.ir.layout import Layout
from replicate.parameters import layer_traits
from replicate.parameters.owners import bytes_of, move_variables
from replicate.parameters.xla_support import bar_xla
from replicate.util import devices

T = TypeVar("T", bound=Hashable)


class ParameterPlacement:
    """This chooses each weight's owner when it first sees the weight.

    The owner is the host, unless the weights are `spread` over the devices.
    """

    def __init__(self, layout: Layout, spread: bool) -> None:
        self._layout, self.spread = layout, spread
        self._chosen: dict[int, tuple[keras.Variable, str]] = {}
        self._loads = dict.fromkeys(layout.devices, 0)

    def copy(self) -> "ParameterPlacement":
        other = ParameterPlacement(self._layout, self.spread)
        other._chosen, other._loads = dict(self._chosen), dict(self._loads)
        return other

    def owner_of(self, variable: keras.Variable) -> str:
        is_chosen = self.spread and id(variable) in self._chosen
        return self._chosen[id(variable)][1] if is_chosen else self._layout.host

    def place(self, model: keras.Model, stages: Mapping[int, int]) -> None:
        """Move the model's variables to their owners."""
        variables = self.choose(model, stages)
        bar_xla(model, self.spread or self._layout.host != devices.default())
        move_variables((variable, self.owner_of(variable)) for variable in variables)

    def choose(self, model: keras.Model, stages: Mapping[int, int]) -> list[keras.Variable]:
        """Return the variables that are the model's to place, having chosen their owners.

        A weight that `stages` has, by its id, is owned by a device of that stage.
        """
        others = {
            id(v)
            for inner in layer_traits.parallel_models_in(model)
            for v in layer_traits.variables_of(inner.template)
        }
        if self.spread:
            self._choose(model, stages, others)
        return [v for v in layer_traits.variables_of(model) if id(v) not in others]

    def _choose(self, model: keras.Model, stages: Mapping[int, int], others: set[int]) -> None:
        tables = (x for x in keras_graphs.layers_in(model) if layer_traits.belongs_on_host(x, {}))
        # The host pools these statistics, and each would take a copy of its own to a GPU.
        norms = (
            x for x in keras_graphs.layers_in(model) if layer_traits.is_batch_norm(x) and x.built
        )
        decided = (
            {id(weight) for layer in tables for weight in layer.weights}
            | {id(weight) for x in norms for weight in (x.moving_mean, x.moving_variance)}
            | self._chosen.keys()
            | others
        )
        new = {
            id(weight): weight
            for weight in model.weights
            if id(weight) not in decided
            and layer_traits.is_packable(tf.as_dtype(weight.dtype), weight.shape)
        }
        sizes = {key: bytes_of(weight) for key, weight in new.items()}
        chosen = share_out(sizes, stages, self._layout, self._loads)
        self._chosen |= {key: (new[key], owner) for key, owner in chosen.items()}


def share_out(
    sizes: Mapping[T, int], stages: Mapping[T, int], layout: Layout, loads: dict[str, int]
) -> dict[T, str]:
    """Give each weight, from the largest down, to the device of its stage that holds the least.

    A weight that is not in `stages` may go to any device. Its size is added to `loads`.
    """
    chosen = {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        devices = [own[stages[key]] for own in layout.replicas] if key in stages else layout.devices
        chosen[key] = min(devices, key=loads.__getitem__)
        loads[chosen[key]] += sizes[key]
    return chosen
