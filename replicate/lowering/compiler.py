"""Decide which subgraphs XLA compiles, and make a kernel of each."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from replicate.ir.graph import Group, Site, Step, Subgraph
from replicate.lowering import xla
from replicate.lowering.kernels import FunctionCache, Kernel
from replicate.lowering.program import Program
from replicate.tracing import ops
from replicate.tracing.tensors import tensors_named

# Inlined, a subgraph starts before its last weight has come. But TensorFlow's passes over the
# step's graph take more than linear time, and with a copy for each slice a large one takes minutes.
_MOST_INLINED = 1000  # ops

# For each forward group, and its backward pass, why XLA does not compile it. Empty if it does.
Obstacles = dict[Group, str]


class Compiler:
    def __init__(
        self,
        program: Program,
        jit_compile: bool | str,
        device: str,
        cache: FunctionCache,
        site: Site = Site.SLICES,
    ) -> None:
        """Only the subgraphs at that `site` are compiled."""
        self._site, self._cache = site, cache
        self._program, self._jit_compile, self._device = program, jit_compile, device
        given = program.trace.stand_ins.placeholders
        self._fixed = all(t.shape.rank is not None and None not in t.shape[1:] for t in given)

    def obstacle(self, subgraph: Subgraph) -> str:
        """Say why XLA is not to compile the subgraph's ops, if it is not."""
        if not self._jit_compile:
            return "XLA is off for this call"
        if subgraph.group.site is not self._site:
            return "the work runs once"
        operations, layers_of = self._program.operations(subgraph), self._program.layers_of
        drawn = (op.type for op in ops.within(operations) if ops.is_draw(op))
        if not all(map(self._program.numbers.allows_xla, drawn)):
            return "XLA would draw other random numbers"
        if not xla.is_possible(operations, layers_of):
            return "a layer or an op does not support XLA"
        if self._jit_compile is True:
            return ""
        if not self._fixed:
            return "an input's length is open, and each length would be compiled"
        pays = xla.pays(operations, layers_of, self._device)
        return "" if pays else "XLA is not known to make the ops quicker"

    def kernels(
        self, steps: Sequence[Step], later: Sequence[Step], obstacles: Obstacles
    ) -> dict[Subgraph, Kernel]:
        """Make a kernel for each subgraph.

        `later` holds a backward pass that will read what these leave.
        """
        subgraphs = [step for step in (*steps, *later) if isinstance(step, Subgraph)]
        sizes: dict[Site, int] = collections.Counter()
        if self._program.has_sections:
            for subgraph in subgraphs:
                sizes[subgraph.group.site] += len(subgraph.nodes)
        return {
            subgraph: Kernel(
                self._program.trace.graph,
                self._cache,
                subgraph,
                not obstacles[subgraph.group.backward_of or subgraph.group],
                small=max(len(subgraph.nodes), sizes[subgraph.group.site]) < _MOST_INLINED,
            )
            for subgraph in steps
            if isinstance(subgraph, Subgraph)
        }

    def obstacles(self, steps: Sequence[Step], recompute: bool) -> Obstacles:
        families: dict[Group, list[Subgraph]] = collections.defaultdict(list)
        for step in steps:
            if isinstance(step, Subgraph):
                families[step.group.backward_of or step.group].append(step)
        return {group: self._of_family(own, recompute) for group, own in families.items()}

    def _of_family(self, family: list[Subgraph], recompute: bool) -> str:
        """Choose once for a subgraph and its backward pass."""
        graph = self._program.trace.graph
        tensors = tensors_named(
            graph, (v for subgraph in family for v in subgraph.inputs + subgraph.outputs)
        )
        # Apart, the two hand over every activation, which on a CPU leaves XLA nothing to gain.
        apart = not recompute and any(subgraph.group.backward_of for subgraph in family)
        apart &= not (self._program.has_sections and self._device.startswith("GPU"))
        if self._jit_compile == "auto" and apart:
            return "its two passes run apart, which leaves XLA nothing to gain"
        opaque = (t.dtype in (tf.variant, tf.resource, tf.string) for t in tensors)
        if self._jit_compile and any(opaque):
            return "text, a list or a variable goes in or out"
        return next(filter(None, map(self.obstacle, family)), "")
