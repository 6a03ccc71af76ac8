"""Say what "auto" has chosen, and which arguments give the same with no trials."""

from collections.abc import Iterator

from replicate.driver.engine import Engine
from replicate.driver.target import Target
from replicate.estimates.estimate import Estimate
from replicate.lowering import stage_cuts
from replicate.parameters import layer_traits


def of_trial(target: Target) -> str:
    count = target.layout.micro_batches
    words = [("spread" if target.spread else "on the CPU") * target.auto]
    if target.auto_micro_batches and (count > 1 or not target.auto):
        words.append(f"in {count} micro-batch{'es' * (count > 1)}")
    return " ".join(filter(None, [*words, "with recompute" * target.recompute]))


def of_setting(target: Target) -> str:
    words = []
    if trial := of_trial(target):
        words.append(f"weights {trial}" if target.auto else f"a step {trial}")
    if target.auto_shares and (target.shares or target.stage_shares):
        words.append("more work for some GPUs than for others")
    return ", and ".join(words) or "equal shares"


def of_shortage(engine: Engine, is_coupled: bool) -> str:
    has_norm = layer_traits.trains_batch_norm(engine.template)
    if not is_coupled and not (has_norm and engine.asked.auto_micro_batches):
        return "none seems to fit"
    cause = "batch norm" if has_norm else "a layer or the loss"
    return (
        f"no exact one seems to fit: {cause} couples the samples, so micro-batches cannot save "
        "enough without changing the result"
    )


def arguments(engine: Engine, target: Target, found: Estimate | None) -> str:
    return ", ".join(_arguments(engine, target, found))


def _arguments(engine: Engine, target: Target, found: Estimate | None) -> Iterator[str]:
    count = target.layout.micro_batches
    if target.auto:
        yield f'weights_device="{target.weights_device}"'
    if target.auto_micro_batches and (count > 1 or not target.auto):
        yield f"micro_batches={count}"
        has_norm = layer_traits.trains_batch_norm(engine.template)
        if count > 1 and has_norm and target.sync_batch_norm is None:
            yield "sync_batch_norm=True"
    if target.recompute:
        yield "recompute=True"
    if target.auto_shares and (target.shares or not target.auto):
        shares = target.shares or [1] * sum(target.replica_counts)
        yield f"shares=[{', '.join(f'{share:g}' for share in shares)}]"
    if target.stage_shares and found:
        if names := stage_cuts.layers_before(found.program.stage_ends, found.program.trace):
            yield f"stages={list(names)}"
