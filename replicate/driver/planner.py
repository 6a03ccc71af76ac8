"""Make the plans of one program on one layout, each of them once."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Protocol

import tensorflow as tf

from replicate._compat import tf_functions
from replicate.emit.emitter import Computation, Executable
from replicate.ir.actions import Slot, names_in
from replicate.ir.graph import Site, Step, Subgraph, Update, Value
from replicate.ir.layout import Layout, Policy
from replicate.ir.plans import Plan
from replicate.lowering import chiefs_terms
from replicate.lowering.autodiff import Derivative, differentiate
from replicate.lowering.compiler import Compiler
from replicate.lowering.kernels import FunctionCache
from replicate.lowering.program import Program
from replicate.plan import omissions
from replicate.plan.fusion import fused
from replicate.plan.omissions import Omit
from replicate.plan.order import ordered
from replicate.plan.scheduler import schedule
from replicate.plan.subgraphs import computable
from replicate.tracing import ops
from replicate.util.notices import logger
from replicate.util.shortcuts import Shortcut


class UpdateSteps(Hashable, Protocol):
    def steps(self, gradients: Sequence[Value]) -> Mapping[Update, Computation]:
        """Return an update's parts in order, given the terms of the gradients."""


class Planner:
    def __init__(
        self,
        program: Program,
        layout: Layout,
        results_on: str,
        policy: Policy,
        jit_compile: bool | str,
        cache: FunctionCache,
        is_undivided: bool = False,
    ) -> None:
        self.program, self.layout, self.results_on = program, layout, results_on
        self.policy, self._cache, self._omit = policy, cache, Omit.NOTHING
        self._is_undivided, site = is_undivided, Site.DEVICE if is_undivided else Site.SLICES
        self._compiler = Compiler(program, jit_compile, layout.devices[0], cache, site)
        forward = [s for s in program.steps(program.results) if isinstance(s, Subgraph)]
        with_loops = (p for p in forward if any(map(_saves_inside, program.operations(p))))
        # XLA takes a loop's or a conditional's gradient only if it was traced for XLA.
        self._for_xla = {
            subgraph.group for subgraph in with_loops if self._compiler.is_candidate(subgraph)
        }
        # Nor can it hand over what a loop saved, so that is computed again.
        self._recompute = policy.reshard_after_forward or (
            jit_compile is True and bool(self._for_xla)
        )
        self._repeated: set[str] = set()
        self._derivatives: dict[Hashable, Derivative] = {}
        self._executables: dict[Hashable, Executable] = {}

    def variant(self, uncompiled: bool, omit: Omit) -> "Planner":
        """Return a planner of the same program that uses no XLA, or that leaves work out."""
        if not uncompiled and not omit:
            return self
        other = copy.copy(self)
        other._omit, other._executables = omit, {}
        if uncompiled:
            other._compiler = Compiler(self.program, False, self.layout.devices[0], self._cache)
            other._repeated = set()
        return other

    def on(self, layout: Layout) -> "Planner":
        """Return a planner of the same program, for other devices of the same kind."""
        if layout == self.layout:
            return self
        other = copy.copy(self)
        other.layout, other._executables = layout, {}
        return other

    def derivative(self, outputs: Sequence[tf.Tensor], sources: Sequence[str]) -> Derivative:
        key = tuple(tensor.name for tensor in outputs), tuple(sources)
        if key not in self._derivatives:
            found = differentiate(self.program, outputs, sources, self._for_xla, self._splits)
            if self.policy.clustered:
                found.terms = chiefs_terms.agreed(self.program, found.terms)
            self._derivatives[key] = found
        return self._derivatives[key]

    def _splits(self, subgraph: Subgraph) -> bool:
        """Tell whether others wait for the subgraph's backward pass, and not for all of it."""
        layout, policy = self.layout, self.policy
        if self._recompute:  # The weights' gradients would need all that a section has let go.
            return False
        if layout.micro_batches > 1:
            return bool(subgraph.group.stage)
        hides = policy.sums_in_one_hop(layout) and layout.stages == 1 and policy.packs
        return hides and any(map(self.program.is_pooled, subgraph.inputs))

    def executable(
        self,
        wanted: Sequence[tf.Tensor],
        given: Collection[Slot],
        *,
        first: bool,
        later: Derivative | None = None,
        update: tuple[UpdateSteps, list[tf.Tensor]] | None = None,
        next_batch: tuple[Slot, ...] = (),
    ) -> Executable:
        """Plan the `wanted` tensors.

        The `first` plan of a call runs its effects, and leaves what `later` will need. An `update`
        comes with the gradients' terms, which it reads.
        """
        traced, terms = update or (None, [])
        key = _names([*wanted, *terms]), tuple(given), first, id(later), traced, next_batch
        if key not in self._executables:
            program, known = self.program, names_in(given)
            needed = [*wanted, *terms, *(later.tensors if later else [])]
            steps = self._steps(needed, known, first, fuse=first and not later)
            now, postponed = computable(steps, known) if later else (steps, [])
            kernels: dict[Subgraph | Update, Computation] = {}
            kernels.update(self._compiler.kernels(now, postponed, self._recompute).items())
            updates = traced.steps(list(map(program.value, terms))) if traced else {}
            kernels.update(updates.items())
            values = list(map(program.value, wanted))
            plan = schedule(
                now,
                self.layout,
                given,
                values,
                self.policy,
                None if self._is_undivided else self.results_on,
                [*updates],
                next_batch,
            )
            plan = self._finished(plan, kernels, goes_on=bool(later))
            plan = omissions.without(plan, self._omit) if self._omit else plan
            logger.debug("A new plan:\n%s", plan)
            self._executables[key] = Executable(plan, kernels, self._recompute)
        return self._executables[key]

    def _steps(
        self, wanted: list[tf.Tensor], known: Collection[str], first: bool, fuse: bool
    ) -> list[Step]:
        program, recompute = self.program, self._recompute
        cut = functools.partial(
            program.steps, wanted, known, effects=first, recompute=recompute, fuse=fuse
        )
        if not first:  # what the forward plan did not save, this one must repeat
            return cut(repeated=self._repeated)
        steps = cut()
        goes_back = any(isinstance(step, Subgraph) and step.group.backward_of for step in steps)
        compiled = self._compiler.compiled_groups(steps, recompute) if goes_back else set()
        repeats = compiled and not recompute and self.policy.uses(Shortcut.FUSION)
        repeated = program.worth_repeating(steps, compiled) if repeats else set()
        self._repeated |= repeated
        return cut(repeated=repeated) if repeated else steps

    def _finished(
        self, plan: Plan, kernels: Mapping[Subgraph | Update, Computation], goes_on: bool
    ) -> Plan:
        """Return the plan with its packing fused, and its order decided."""
        # With packing in it, the first micro-batch would be one program more to compile.
        alike = self.layout.micro_batches == 1 or self.policy.reshard_after_forward

        def takes_packing(work: Subgraph | Update) -> bool:
            return kernels[work].compiled and (alike or isinstance(work, Update))

        if self.policy.uses(Shortcut.FUSION):
            plan = fused(plan, takes_packing, goes_on and not self.policy.reshard_after_forward)
        checks = {
            step for step in plan.steps if isinstance(step, Subgraph) and self._is_check(step)
        }
        plan = dataclasses.replace(plan, checks=checks, own_sends=self.policy.uses(Shortcut.SENDS))
        policy = self.policy._replace(reshard_after_forward=self._recompute)
        return ordered(plan, self.program.seconds, policy) if policy.uses(Shortcut.ORDER) else plan

    def _is_check(self, subgraph: Subgraph) -> bool:
        """Tell whether the step's writes must wait for the subgraph.

        Any op may fail on a bad shape, and to wait for the devices' forward pass costs nothing.
        """
        group = subgraph.group
        is_forward = group.site is not Site.HOST and not group.backward_of
        return is_forward or any(map(ops.may_refuse, self.program.operations(subgraph)))


def _saves_inside(op: tf.Operation) -> bool:
    """Tell whether its gradient reads values from inside it. A compiled call's repeats them."""
    return op.type in ops.CONTAINERS and not tf_functions.is_compiled_call(op)


def _names(tensors: Sequence[tf.Tensor]) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in tensors)
