"""Read the host's variables once a step, and write back once what the replicas changed."""

from typing import Any

import keras
import tensorflow as tf

from replicate import private
from replicate.runtime import batch_norm, merging
from replicate.runtime.merging import Rule
from replicate.runtime.peers import Peers
from replicate.runtime.replica import Effects, Result, Sums
from replicate.runtime.tape import PlacedTape


class HostState:
    def __init__(self, tape: PlacedTape, peers: Peers) -> None:
        self._tape, self._peers = tape, peers
        self._values: dict[int, Any] = {}

    def read(self, variable: keras.Variable) -> Any:
        if id(variable) not in self._values:
            with private.autocasting(None):
                if variable.trainable:
                    value = self._tape.take(tf.convert_to_tensor(variable.value))
                else:
                    with private.stop_recording():
                        value = tf.identity(variable.value)
            self._values[id(variable)] = value
        return self._values[id(variable)]

    def write(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(value)
        self._values.pop(id(variable), None)

    def advance_batch_norm(self, layer: Any, sums: batch_norm.MomentSums) -> None:
        with private.stop_recording(), private.autocasting(None):
            batch_norm.advance(layer, sums)
        for variable in layer.non_trainable_weights:
            self._values.pop(id(variable), None)

    def commit(self, effects: Effects, totals: Sums, results: list[Result]) -> None:
        for layer, sums in zip(effects.normalized, totals.moments, strict=True):
            self.advance_batch_norm(layer, sums)
        for seed, count in effects.draws:
            self.write(seed, tf.add(self.read(seed), [0, count]))
        for variable, change in zip(effects.changed, totals.changes, strict=True):
            self.write(variable, merging.after_change(self.read(variable), change))
        for i, (variable, rule) in enumerate(effects.assigned):
            value = results[0].assigned[i]
            if rule is not Rule.SAME:
                own = merging.extreme(rule, tf.stack([result.assigned[i] for result in results]))
                value = merging.extreme(rule, tf.stack(self._peers.gather(own)))
            self.write(variable, value)
