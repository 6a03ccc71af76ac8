"""Hold what all the calls of one parallel model share: its target, its variables and its caches."""

import dataclasses
import threading

import keras

from replicate._compat import keras_calls, keras_graphs, tf_devices
from replicate.driver import capacity, explain, preview
from replicate.driver.batch_run import BatchRun
from replicate.driver.calls import Call, MustRunAsWritten, Request
from replicate.driver.lowered import Lowered
from replicate.driver.memo import Memo
from replicate.driver.options import Options, check_share_count
from replicate.driver.target import Retarget, Target, WeightPlaces, unchanged
from replicate.emit import links
from replicate.emit.process_group import ProcessGroup
from replicate.feeding.weight_cache import WeightCache
from replicate.lowering import stage_cuts
from replicate.parameters import optimizer_state, owners, placement, xla_support
from replicate.tracing import trace
from replicate.tracing.body import Body
from replicate.util import devices, shortcuts
from replicate.util.notices import Notices


class Engine:
    """Only its own methods change its target. Any other code works on a copy of that value."""

    def __init__(
        self,
        template: keras.Model,
        options: Options,
        group: ProcessGroup,
        leader: "Engine | None" = None,
    ) -> None:
        """A `leader` has the same template, and decides where its variables live."""
        self.template, self.process_group, self._leader = template, group, leader
        self.notices = Notices(options.strict)
        if broken := links.broken([options.layout.host, *options.layout.devices]):
            self.notices.warn(links.notice(broken))
            options = options.with_weights_on("CPU:0")  # Code of all kinds reads them from afar.
        self.asked, self.host = options, options.layout.host
        disabled = shortcuts.disabled()
        shared = {name: getattr(options, name) for name in ("sync_batch_norm", "stages")}
        shared["shares"] = "auto" if options.auto_shares else options.shares
        shared |= {'weights_device="auto"': True} if options.auto else {}
        shared["micro_batches"] = (
            "auto" if options.auto_micro_batches else options.layout.micro_batches
        )
        shared[shortcuts.VARIABLE] = sorted(shortcut.value for shortcut in disabled)
        counts = group.replica_counts(len(options.layout.replicas), shared)
        check_share_count(options.shares, sum(counts))
        cuts = shortcuts.Shortcut.BLOCKS not in disabled
        self._target = Target(
            **vars(options),
            process_group=group,
            replica_counts=tuple(counts),
            capacity=capacity.of(options.layout, group)._replace(cuts=cuts),
            broken_links=broken,
            disabled=disabled,
        )
        self.lock = threading.RLock()
        self.memo = Memo()
        self.weight_cache = WeightCache(options.layout, self._target.policy)
        self.sections: dict[int, int] = {}  # by the weights' ids, in the latest training call
        self._built_for: set[str] = set()  # the modes in which every layer has been built

    @property
    def target(self) -> Target:
        return self._target

    def use(self, target: Target) -> None:
        """Take up a target that has the same devices, and move the variables to match."""
        self._target = self.with_places_kept(target)
        self.place_variables()
        optimizer_state.place_training_state(self.template, self.host)

    def with_places_kept(self, target: Target) -> Target:
        """Leave each weight its stage and its owner, unless the target divides the work anew."""
        own = self._target
        is_same = (target.stages, target.shares) == (own.stages, own.shares)
        is_same &= target.stage_shares == own.stage_shares
        return dataclasses.replace(target, weights=own.weights if is_same else WeightPlaces())

    def finish_building(self, body: Body, request: Request) -> None:
        """Build the layers that create their variables only when they first see real tensors."""
        mode = repr((id(body.model), body.scores, keras_calls.call_arguments()))
        if mode in self._built_for:
            return
        if not all(layer.built for layer in keras_graphs.layers_in(body.model)):
            on_paper = request.retarget(self._target).on_paper
            is_asked_for = request.mode.is_undivided or (on_paper and request.may_add_effects)
            if body.code.effect and not is_asked_for:
                self._built_for.update([] if on_paper else [mode])
                raise MustRunAsWritten("")  # That run builds them.
            trace.finish_building(body.model, body.function, *body.arguments, device=self.host)
        self._built_for.add(mode)

    def place_variables(self, retarget: Retarget = unchanged) -> Target:
        """Move the template's variables to their owners, and return the target for a call."""
        self._move_variables()
        target = retarget(self._target)
        target.process_group.adopt(self.template)
        return target

    def _move_variables(self) -> None:
        if self._leader:
            self._leader._move_variables()
            self._target = dataclasses.replace(self._target, weights=self._leader.target.weights)
            return
        self._target = target = with_weights_placed(self.template, self._target)
        xla_support.bar_xla(self.template, target.spread or self.host != devices.default())
        variables = placement.own_variables(self.template)
        owners.move_variables((variable, target.home_of(variable)) for variable in variables)

    def start(self, call: Call, lowered: Lowered) -> BatchRun:
        """Keep what the lowering has found out, and read the variables."""
        target, traced, program = lowered.target, lowered.trace, lowered.planner.program
        if lowered.why_recompute and not (target.auto or target.auto_micro_batches):
            self.notices.warn(explain.of_recompute(lowered.why_recompute))
        if lowered.why_recompute and not call.spec.mode.is_undivided:
            self._target = dataclasses.replace(self._target, recompute=True)
        if call.spec.mode.differentiated:
            inputs, found = traced.variables.inputs.items(), program.sections
            self.sections.update((key, found[t.name]) for key, (_, t) in inputs if t.name in found)
        capacity.check_each_weight_fits(program, target.capacity, call.may_go_back)
        if traced.recorder.normalized and target.sync_batch_norm is None:
            self.notices.give(explain.of_micro_batches(traced.recorder.normalized[0]), "batch norm")
        return BatchRun(lowered, self.notices, self.weight_cache, call.request.record)


def with_weights_placed(template: keras.Model, target: Target) -> Target:
    """Give a stage and an owner to each weight that lacks them. Nothing moves.

    A Sequential may gain or change its graph late. Quantizing replaces weights, and LoRA adds some.
    """
    places, stages = target.weights, dict(target.weights.stages)
    if not isinstance(target.stages, int) and template.built:
        stage_cuts.check_names(target.stages, template)
    seen = target.stages != 1 and (keras_graphs.functional_of(template), *map(id, template.weights))
    if seen and seen != places.staged_for and preview.is_possible(template):
        stages = preview.stages_of_weights(template, target)
        places = dataclasses.replace(places, stages=frozenset(stages.items()), staged_for=seen)
    if target.spread:
        # In a cluster the looked-up rows' gradients meet on the host.
        spreader = placement.Spreader(
            target.layout,
            target.capacity,
            moves_tables=not target.policy.clustered,
            shares=target.own_shares,
            memory=tf_devices.memory_limits(),
        )
        places = dataclasses.replace(
            places, owners=spreader.owners(template, stages, places.owners)
        )
    return target if places is target.weights else dataclasses.replace(target, weights=places)
