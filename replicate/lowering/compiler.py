"""Decide which subgraphs XLA compiles, and make a kernel of each."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from replicate.ir.graph import Group, Site, Step, Subgraph
from replicate.lowering import xla
from replicate.lowering.kernels import FunctionCache, Functions, Kernel
from replicate.lowering.program import Program
from replicate.tracing import ops
from replicate.tracing.tensors import tensors_named

# Inlined, a subgraph starts before its last weight has come. But TensorFlow's passes over the
# step's graph take more than linear time, and with a copy for each slice a large one takes minutes.
_MOST_INLINED = 1000  # ops


class Compiler:
    """This decides, for each subgraph of one program, whether XLA compiles it."""

    def __init__(
        self,
        program: Program,
        jit_compile: bool | str,
        device: str,
        cache: FunctionCache,
        site: Site = Site.SLICES,
    ) -> None:
        """Only the subgraphs at that `site` are compiled."""
        self._site = site
        self._program, self._jit_compile, self._device = program, jit_compile, device
        self._functions = Functions(program.trace.graph, cache)
        # Sequences of many lengths would be compiled once for each length, on each device.
        given = program.trace.stand_ins.placeholders
        self._fixed = all(t.shape.rank is not None and None not in t.shape[1:] for t in given)

    def is_candidate(self, subgraph: Subgraph) -> bool:
        if not self._jit_compile or subgraph.group.site is not self._site:
            return False
        operations, layers_of = self._program.operations(subgraph), self._program.layers_of
        drawn = (op.type for op in ops.within(operations) if ops.is_draw(op))
        keeps_numbers = all(map(self._program.numbers.allows_xla, drawn))
        if not keeps_numbers or not xla.is_possible(operations, layers_of):
            return False
        worthwhile = self._fixed and xla.pays(operations, layers_of, self._device)
        return self._jit_compile is True or worthwhile

    def kernels(
        self, steps: Sequence[Step], later: Sequence[Step], recompute: bool
    ) -> dict[Subgraph, Kernel]:
        """Make a kernel for each subgraph.

        `later` holds a backward pass that will read what these leave.
        """
        subgraphs = [step for step in (*steps, *later) if isinstance(step, Subgraph)]
        chosen = self.compiled_groups(subgraphs, recompute)
        sizes: dict[Site, int] = collections.Counter()
        for subgraph in subgraphs if self._program.has_sections else []:
            sizes[subgraph.group.site] += len(subgraph.nodes)
        return {
            subgraph: Kernel(
                self._functions,
                subgraph,
                (subgraph.group.backward_of or subgraph.group) in chosen,
                small=max(len(subgraph.nodes), sizes[subgraph.group.site]) < _MOST_INLINED,
            )
            for subgraph in steps
            if isinstance(subgraph, Subgraph)
        }

    def compiled_groups(self, steps: Sequence[Step], recompute: bool) -> set[Group]:
        """Return the forward groups that XLA compiles. Their backward groups go with them."""
        families: dict[Group, list[Subgraph]] = {}
        for subgraph in steps:
            if isinstance(subgraph, Subgraph):
                families.setdefault(subgraph.group.backward_of or subgraph.group, []).append(
                    subgraph
                )
        return {group for group, own in families.items() if self._compiles(own, recompute)}

    def _compiles(self, family: list[Subgraph], recompute: bool) -> bool:
        """Choose once for a subgraph and its backward pass."""
        graph = self._program.trace.graph
        tensors = tensors_named(
            graph, (v for subgraph in family for v in subgraph.inputs + subgraph.outputs)
        )
        # Apart, the two hand over every activation, which on a CPU leaves XLA nothing to gain.
        apart = not recompute and any(subgraph.group.backward_of for subgraph in family)
        apart &= not (self._program.has_sections and self._device.startswith("GPU"))
        return (
            (self._jit_compile is True or not apart)
            and all(t.dtype not in (tf.variant, tf.resource, tf.string) for t in tensors)
            and all(map(self.is_candidate, family))
        )
