"""Make the plans of one program, each of them once."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Protocol

import tensorflow as tf

from replicate._compat import tf_functions
from replicate.driver.target import Target
from replicate.emit.emitter import Computation, Executable
from replicate.ir.actions import Slot, names_in
from replicate.ir.graph import Site, Step, Subgraph, Update, Value
from replicate.ir.plans import Plan
from replicate.lowering import chiefs_terms
from replicate.lowering.autodiff import Derivative, differentiate
from replicate.lowering.compiler import Compiler
from replicate.lowering.kernels import FunctionCache
from replicate.lowering.program import Program
from replicate.plan import omissions
from replicate.plan.fusion import fused
from replicate.plan.order import ordered
from replicate.plan.scheduler import schedule
from replicate.plan.subgraphs import computable
from replicate.tracing import ops
from replicate.tracing.body import Mode
from replicate.util.notices import logger
from replicate.util.shortcuts import Shortcut


class UpdateSteps(Hashable, Protocol):
    def steps(self, gradients: Sequence[Value]) -> Mapping[Update, Computation]:
        """Return an update's parts in order, given the terms of the gradients."""


class Planner:
    """Its methods take any target that has the same `for_program()`."""

    def __init__(self, program: Program, target: Target, mode: Mode, cache: FunctionCache) -> None:
        self.program, self._is_undivided = program, mode.is_undivided
        site, device = Site.DEVICE if mode.is_undivided else Site.SLICES, target.layout.devices[0]
        self._compiler = Compiler(program, mode.jit_compile, device, cache, site)
        self._without_xla = Compiler(program, False, device, cache, site)
        forward = [s for s in program.steps(program.results) if isinstance(s, Subgraph)]
        with_loops = (
            p for p in forward if any(_saves_inside(program, op) for op in program.operations(p))
        )
        # XLA takes a loop's or a conditional's gradient only if it was traced for XLA.
        self._for_xla = {each.group for each in with_loops if not self._compiler.obstacle(each)}
        # Nor can it hand over what a loop saved, so that is computed again.
        self._recompute = target.recompute or (mode.jit_compile is True and bool(self._for_xla))
        self._repeated: set[str] = set()
        self._derivatives: dict[Hashable, Derivative] = {}
        self._executables: dict[Hashable, Executable] = {}

    def derivative(
        self, target: Target, outputs: Sequence[tf.Tensor], sources: Sequence[str]
    ) -> Derivative:
        key = tuple(tensor.name for tensor in outputs), tuple(sources)
        if key not in self._derivatives:
            splits = functools.partial(self._splits, target)
            found = differentiate(self.program, outputs, sources, self._for_xla, splits)
            if target.policy.clustered:
                found.terms = chiefs_terms.agreed(self.program, found.terms)
            self._derivatives[key] = found
        return self._derivatives[key]

    def _splits(self, target: Target, subgraph: Subgraph) -> bool:
        """Tell whether others wait for the subgraph's backward pass, and not for all of it."""
        layout, policy = target.layout, target.policy
        if self._recompute:  # The weights' gradients would need all that a section has let go.
            return False
        if layout.micro_batches > 1:
            return bool(subgraph.group.stage)
        hides = policy.sums_in_one_hop(layout) and layout.stages == 1 and policy.packs
        return hides and any(map(self.program.is_pooled, subgraph.inputs))

    def executable(
        self,
        target: Target,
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
        names = tuple(tensor.name for tensor in (*wanted, *terms))
        key = target, names, tuple(given), first, id(later), traced, next_batch
        if key in self._executables:
            return self._executables[key]
        program, known = self.program, names_in(given)
        compiler = self._without_xla if target.uncompiled else self._compiler
        needed = [*wanted, *terms, *(later.tensors if later else [])]
        steps = self._steps(target, needed, known, first, fuse=first and not later)
        now, postponed = computable(steps, known) if later else (steps, [])
        obstacles = compiler.obstacles([*now, *postponed], self._recompute)
        updates = traced.steps(list(map(program.value, terms))) if traced else {}
        kernels: dict[Subgraph | Update, Computation] = {}
        kernels.update([*compiler.kernels(now, postponed, obstacles).items(), *updates.items()])
        plan = schedule(
            now,
            target.layout,
            given,
            list(map(program.value, wanted)),
            target.policy,
            results_on=None if self._is_undivided else target.results_on,
            updates=list(updates),
            next_batch=next_batch,
        )
        plan = self._finished(target, plan, kernels, goes_on=bool(later))
        plan = omissions.without(plan, target.omit) if target.omit else plan
        logger.debug("A new plan:\n%s", plan)
        reasons = [reason for group, reason in obstacles.items() if group.site is not Site.HOST]
        self._executables[key] = Executable(plan, kernels, self._recompute, reasons)
        return self._executables[key]

    def _steps(
        self,
        target: Target,
        wanted: list[tf.Tensor],
        known: Collection[str],
        first: bool,
        fuse: bool,
    ) -> list[Step]:
        program, recompute = self.program, self._recompute
        cut = functools.partial(
            program.steps, wanted, known, effects=first, recompute=recompute, fuse=fuse
        )
        if target.uncompiled or recompute or not target.policy.uses(Shortcut.FUSION):
            return cut()
        if not first:  # what the forward plan did not save, this one must repeat
            return cut(repeated=self._repeated)
        steps = cut()
        goes_back = any(isinstance(step, Subgraph) and step.group.backward_of for step in steps)
        obstacles = self._compiler.obstacles(steps, recompute) if goes_back else {}
        compiled = {group for group, obstacle in obstacles.items() if not obstacle}
        repeated = program.worth_repeating(steps, compiled) if compiled else set()
        self._repeated |= repeated
        return cut(repeated=repeated) if repeated else steps

    def _finished(
        self,
        target: Target,
        plan: Plan,
        kernels: Mapping[Subgraph | Update, Computation],
        goes_on: bool,
    ) -> Plan:
        """Return the plan with its packing fused, and its order decided."""
        policy = target.policy._replace(reshard_after_forward=self._recompute)
        # With packing in it, the first micro-batch would be one program more to compile.
        alike = target.layout.micro_batches == 1 or target.recompute

        def takes_packing(work: Subgraph | Update) -> bool:
            return kernels[work].compiled and (alike or isinstance(work, Update))

        if policy.uses(Shortcut.FUSION):
            plan = fused(plan, takes_packing, goes_on and not target.recompute)
        checks = {s for s in plan.steps if isinstance(s, Subgraph) and self._is_check(s)}
        plan = dataclasses.replace(plan, checks=checks, own_sends=policy.uses(Shortcut.SENDS))
        return ordered(plan, self.program.seconds, policy) if policy.uses(Shortcut.ORDER) else plan

    def _is_check(self, subgraph: Subgraph) -> bool:
        """Tell whether the step's writes must wait for the subgraph.

        Any op may fail on a bad shape, and to wait for the devices' forward pass costs nothing.
        """
        group = subgraph.group
        is_forward = group.site is not Site.HOST and not group.backward_of
        return is_forward or any(map(ops.may_refuse, self.program.operations(subgraph)))


def _saves_inside(program: Program, op: tf.Operation) -> bool:
    """Tell whether its gradient reads values from inside it, where some compute those again."""
    repeats = tf_functions.is_compiled_call(op) or op.name in program.chunk_loops
    return op.type in ops.CONTAINERS and not repeats
