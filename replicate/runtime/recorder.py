"""A gradient tape that frees what it returns.

TensorFlow's keeps for ever a gradient that it returns for two sources, as those of `a + b`,
and with it the graph and its variables. This one collects the gradients as they pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from replicate import private

Gradients = list[Any]  # a tensor, IndexedSlices, a list of those, or None for each value


class Recorder(tf.GradientTape):
    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        super().__init__(persistent, watch_accessed_variables)
        self._origin = tf.constant(0.0)
        self._followed: dict[int, Any] = {}
        self._collected: dict[int, Any] = {}

    def follow(self, sources: Sequence[Any]) -> None:
        """As `watch`. Variables are left to the tape."""
        self.watch(self._origin)
        for source in sources:
            if isinstance(source, tf.Variable):
                self.watch(source)
            elif id(source) not in self._followed:
                self._followed[id(source)] = source
                collect = functools.partial(_collect, self._collected, id(source))
                private.record_operation([source], [self._origin], collect)

    def gradients(
        self, outputs: Sequence[Any], sources: Sequence[Any], seeds: Gradients | None = None
    ) -> Gradients:
        """An output whose seed is None is left out. With no `seeds`, all are ones."""
        if seeds is not None:
            outputs = [y for y, seed in zip(outputs, seeds, strict=True) if seed is not None]
            seeds = [seed for seed in seeds if seed is not None]
        direct = [self._origin, *(s for s in sources if id(s) not in self._followed)]
        found = dict(zip(map(id, direct), self.gradient(outputs, direct, seeds), strict=True))
        found.update(self._collected)
        self._collected.clear()
        return [found.get(id(source)) for source in sources]


def _collect(collected: dict[int, Any], key: int, gradient: Any) -> Gradients:
    collected[key] = gradient
    return [None]
