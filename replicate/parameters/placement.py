"""Choose an owner for each of a model's weights."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.ir.layout import Layout
from replicate.parameters import layer_traits, wide_layers
from replicate.parameters.owners import bytes_of
from replicate.parameters.wide_layers import Capacity

T = TypeVar("T", bound=Hashable)
_WITH_SLOTS, _TEMPORARIES = 3, 3  # These are multiples of a weight's size, under Adam.
_LARGER = 16  # A weight is at least so many times the size of those that go with it.
_AMPLE = 0.25  # of a GPU's memory. While the weights take less, it does not matter who has more.
_ALIKE = 1.1  # Equal cards differ so much in memory, as when one drives a display.
_FOR_WEIGHTS = 0.75  # of a GPU's memory. The rest is left for activations.


Owners = Mapping[int, tuple[keras.Variable, str]]  # by the weights' ids


def own_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the model's variables, less those that a parallel model inside it has placed."""
    inner = layer_traits.parallel_models_in(model)
    others = {id(v) for each in inner for v in layer_traits.variables_of(each.template)}
    return [variable for variable in layer_traits.variables_of(model) if id(variable) not in others]


@dataclasses.dataclass(frozen=True)
class Spreader:
    layout: Layout
    capacity: Capacity
    moves_tables: bool
    shares: Sequence[float] | None  # of each replica
    memory: Mapping[str, int]  # of each GPU

    def owners(self, model: keras.Model, stages: Mapping[Hashable, int], before: Owners) -> Owners:
        """Add the weights that had no owner. One that `stages` has goes to its stage."""
        unplaced = set(map(id, own_variables(model))) - before.keys()
        new = {
            id(weight): weight
            for weight in model.weights
            if id(weight) in unplaced
            and layer_traits.is_packable(tf.as_dtype(weight.dtype), weight.shape)
        }
        if not new:
            return before
        chosen, tables, layout = dict(before), [], self.layout
        loads = {
            on: sum(bytes_of(w) for w, of in before.values() if of == on) for on in layout.devices
        }
        for layer in keras_graphs.layers_in(model):
            for weight in self._held_back(layer):
                if new.pop(id(weight), None) is not None:
                    chosen[id(weight)] = weight, layout.host
                    tables += [weight] if self._may_move(layer) else []
        if layout.stages > 1:
            # A frozen weight is cached where it is read. On any other GPU it would be held twice.
            is_sole = len(layout.replicas) == 1
            new = {key: w for key, w in new.items() if w.trainable or (is_sole and key in stages)}
        sizes = {key: bytes_of(weight) for key, weight in new.items()}
        chosen.update(self._of_tables(tables, sum(sizes.values()), loads))
        portions = self._portions(sum(sizes.values()) + sum(loads.values()))
        shared = share_out(sizes, stages, layout, loads, portions)
        return chosen | {key: (new[key], owner) for key, owner in shared.items()}

    def _portions(self, total: int) -> dict[str, float]:
        """Return how to divide so many bytes of weights: as the batch is, or else by memory."""
        layout, shares = self.layout, self.shares or [1.0] * len(self.layout.replicas)
        found = {on: n for n, own in zip(shares, layout.replicas, strict=True) for on in own}
        memory = {on: float(self.memory.get(on, self.capacity.total)) for on in found}
        each = _WITH_SLOTS * total / sum(found.values())
        if all(each * found[on] <= _AMPLE * memory[on] for on in found):
            return found
        is_alike = max(memory.values()) <= _ALIKE * min(memory.values())
        return dict.fromkeys(found, 1.0) if is_alike else memory

    def _held_back(self, layer: keras.Layer) -> list[keras.Variable]:
        """Return the layer's weights that are not shared out with the others."""
        if layer_traits.belongs_on_host(layer, {}):
            return layer.weights
        # The host pools these statistics, and each would take a copy of its own to a GPU.
        if layer_traits.is_batch_norm(layer) and layer.built:
            return [layer.moving_mean, layer.moving_variance]
        cut = wide_layers.cut_of(layer, {}, self.capacity)
        return [weight for weight, _ in cut.weights] if cut else []

    def _may_move(self, layer: keras.Layer) -> bool:
        """Tell whether it is a plain table. One that may be the head too is read by every GPU."""
        is_plain = isinstance(layer, keras.layers.Embedding) and len(layer.weights) == 1
        is_head = hasattr(layer, "tie_weights") and (
            self.layout.stages > 1 or wide_layers.cut_of(layer, {"reverse": True}, self.capacity)
        )
        return self.moves_tables and is_plain and not is_head

    def _of_tables(self, tables: list[keras.Variable], dense: int, loads: dict[str, int]) -> Owners:
        """Give each table that fits, from the largest down, to the device that holds the least.

        `dense` is the size of the other weights. The optimizer is taken to be Adam.
        """
        layout, chosen = self.layout, {}
        others = dense * (2 / layout.stages + _WITH_SLOTS / len(layout.devices))
        room = _FOR_WEIGHTS * self.capacity.total - others
        for table in sorted(tables, key=bytes_of, reverse=True):
            device, size = min(layout.devices, key=loads.__getitem__), bytes_of(table)
            needed = size * (_WITH_SLOTS + _TEMPORARIES if table.trainable else 1)
            if _WITH_SLOTS * loads[device] + needed <= room:
                chosen[id(table)] = table, device
                loads[device] += size
        return chosen


def share_out(
    sizes: Mapping[T, int],
    stages: Mapping[Hashable, int],
    layout: Layout,
    loads: dict[str, int],
    portions: Mapping[str, float],
) -> dict[T, str]:
    """Give each weight, from the largest down, to the device of its stage with most portion left.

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
        fullness = {on: (loads[on] + sizes[key] / 2) / portions[on] for on in devices}
        chosen |= dict.fromkeys(party, min(fullness, key=fullness.__getitem__))
        loads[chosen[key]] += sum(map(sizes.__getitem__, party))
    return chosen
