"""Choose an owner for each of a model's weights."""

import copy
from collections.abc import Hashable, Mapping
from typing import TypeVar

import keras
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.ir.layout import Layout
from replicate.parameters import layer_traits, wide_layers
from replicate.parameters.owners import bytes_of, move_variables
from replicate.parameters.wide_layers import Capacity
from replicate.parameters.xla_support import bar_xla
from replicate.util import devices

T = TypeVar("T", bound=Hashable)
_WITH_SLOTS, _TEMPORARIES = 3, 3  # These are multiples of a weight's size, under Adam.
_LARGER = 16  # A weight is at least so many times the size of those that go with it.
_FOR_WEIGHTS = 0.75  # of a GPU's memory. The rest is left for activations.


class ParameterPlacement:
    """This chooses each weight's owner when it first sees the weight.

    The owner is the host, unless the weights are `spread` over the devices.
    """

    def __init__(
        self, layout: Layout, spread: bool, capacity: Capacity, moves_tables: bool
    ) -> None:
        self._layout, self.spread = layout, spread
        self._capacity, self._moves_tables = capacity, moves_tables
        self._chosen: dict[int, tuple[keras.Variable, str]] = {}
        self._loads = dict.fromkeys(layout.devices, 0)

    def copy(self) -> "ParameterPlacement":
        other = copy.copy(self)
        other._chosen, other._loads = dict(self._chosen), dict(self._loads)
        return other

    def owner_of(self, variable: keras.Variable) -> str:
        is_chosen = self.spread and id(variable) in self._chosen
        return self._chosen[id(variable)][1] if is_chosen else self._layout.host

    def place(self, model: keras.Model, stages: Mapping[Hashable, int]) -> None:
        """Move the model's variables to their owners."""
        variables = self.choose(model, stages)
        bar_xla(model, self.spread or self._layout.host != devices.default())
        move_variables((variable, self.owner_of(variable)) for variable in variables)

    def choose(self, model: keras.Model, stages: Mapping[Hashable, int]) -> list[keras.Variable]:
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

    def _choose(self, model: keras.Model, stages: Mapping[Hashable, int], others: set[int]) -> None:
        new = {
            id(weight): weight
            for weight in model.weights
            if id(weight) not in self._chosen
            and id(weight) not in others
            and layer_traits.is_packable(tf.as_dtype(weight.dtype), weight.shape)
        }
        if not new:
            return
        layers, host, tables = keras_graphs.layers_in(model), self._layout.host, []
        for layer in layers:
            for weight in self._held_back(layer):
                if new.pop(id(weight), None) is not None:
                    self._chosen[id(weight)] = weight, host
                    tables += [weight] if self._may_move(layer) else []
        if self._layout.stages > 1:
            # A frozen weight is cached where it is read. On any other GPU it would be held twice.
            is_sole = len(self._layout.replicas) == 1
            new = {key: w for key, w in new.items() if w.trainable or (is_sole and key in stages)}
        sizes = {key: bytes_of(weight) for key, weight in new.items()}
        self._place_tables(tables, sum(sizes.values()))
        chosen = share_out(sizes, stages, self._layout, self._loads)
        self._chosen |= {key: (new[key], owner) for key, owner in chosen.items()}

    def _held_back(self, layer: keras.Layer) -> list[keras.Variable]:
        """Return the layer's weights that are not shared out with the others."""
        if layer_traits.belongs_on_host(layer, {}):
            return layer.weights
        # The host pools these statistics, and each would take a copy of its own to a GPU.
        if layer_traits.is_batch_norm(layer) and layer.built:
            return [layer.moving_mean, layer.moving_variance]
        cut = wide_layers.cut_of(layer, {}, self._capacity)
        return [weight for weight, _ in cut.weights] if cut else []

    def _may_move(self, layer: keras.Layer) -> bool:
        """Tell whether it is a plain table. One that may be the head too is read by every GPU."""
        is_plain = isinstance(layer, keras.layers.Embedding) and len(layer.weights) == 1
        is_head = hasattr(layer, "tie_weights") and (
            self._layout.stages > 1 or wide_layers.cut_of(layer, {"reverse": True}, self._capacity)
        )
        return self._moves_tables and is_plain and not is_head

    def _place_tables(self, tables: list[keras.Variable], dense: int) -> None:
        """Give each table that fits, from the largest down, to the device that holds the least.

        `dense` is the size of the other weights. The optimizer is taken to be Adam.
        """
        layout = self._layout
        others = dense * (2 / layout.stages + _WITH_SLOTS / len(layout.devices))
        room = _FOR_WEIGHTS * self._capacity.total - others
        for table in sorted(tables, key=bytes_of, reverse=True):
            device, size = min(layout.devices, key=self._loads.__getitem__), bytes_of(table)
            needed = size * (_WITH_SLOTS + _TEMPORARIES if table.trainable else 1)
            if _WITH_SLOTS * self._loads[device] + needed <= room:
                self._chosen[id(table)] = table, device
                self._loads[device] += size


def share_out(
    sizes: Mapping[T, int], stages: Mapping[Hashable, int], layout: Layout, loads: dict[str, int]
) -> dict[T, str]:
    """Give each weight, from the largest down, to the device of its stage that holds the least.

    A weight that is not in `stages` may go to any device. Its size is added to `loads`. A small
    one, such as a bias, goes with the large one before it. That saves copies and compiled updates.
    """
    parties: list[list[T]] = []
    for key, size in sizes.items():
        first = parties[-1][0] if parties else None
        if first is not None and stages.get(first) == stages.get(key):
            if _LARGER * (size + sum(map(sizes.__getitem__, parties[-1][1:]))) <= sizes[first]:
                parties[-1].append(key)
                continue
        parties.append([key])
    chosen: dict[T, str] = {}
    for party in sorted(parties, key=lambda own: -sizes[own[0]]):
        key = party[0]
        devices = [own[stages[key]] for own in layout.replicas] if key in stages else layout.devices
        chosen |= dict.fromkeys(party, min(devices, key=loads.__getitem__))
        loads[chosen[key]] += sum(map(sizes.__getitem__, party))
    return chosen
