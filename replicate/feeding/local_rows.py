"""Describe a batch of which this process holds only its own rows of the inputs."""

from typing import NamedTuple

import tensorflow as tf

from replicate.emit.slices import Count, Slices
from replicate.tracing.tensors import Nest, leading_size, map_tensors


class LocalRows(NamedTuple):
    """This takes the place of a batch's `x`."""

    own: Nest
    ruler: tf.Tensor  # it has the batch's rows, and no entries

    @property
    def rows(self) -> Count:
        return leading_size(self.ruler)

    def specs(self) -> Nest:
        """Return the specs of the whole batch's inputs."""
        return map_tensors(lambda t: tf.TensorSpec(self._shape(t), t.dtype), self.own)

    def in_place(self, slices: Slices) -> tuple[Nest, dict[int, tf.Tensor]]:
        """Return the inputs with other processes' rows blank, and this one's rows by their ids.

        A split reads the own rows, so the blanks only carry a shape, and a graph prunes them.
        """
        sources = {}

        def padded(own: tf.Tensor) -> tf.Tensor:
            rest = tf.unstack(tf.shape(own))[1:]
            before = tf.zeros([slices.first_row, *rest], own.dtype)
            after = tf.zeros([self.rows - slices.first_row - leading_size(own), *rest], own.dtype)
            whole = tf.concat([before, own, after], 0, "with_blanks")
            whole.set_shape(self._shape(own))
            sources[id(whole)] = own
            return whole

        return map_tensors(padded, self.own), sources

    def _shape(self, own: tf.Tensor) -> tf.TensorShape:
        return self.ruler.shape[:1] + own.shape[1:]


def spec_of_joined(batch: Nest, shards_spec: Nest) -> Nest:
    """Return the spec of the batches that are joined from shards, if those leave the rows open."""
    specs = [spec for spec in tf.nest.flatten(shards_spec) if hasattr(spec, "shape")]
    if not specs or not all(spec.shape.rank and spec.shape[0] is None for spec in specs):
        return None
    if isinstance(batch, tuple) and isinstance(batch[0], LocalRows):
        return LocalRows(shards_spec[0], tf.TensorSpec([None, 0])), *shards_spec[1:]
    return shards_spec
