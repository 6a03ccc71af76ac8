"""Name the shortcuts that make a step quicker or smaller, and read which ones are turned off."""

import enum
import os

VARIABLE = "REPLICATE_DISABLE"


class Shortcut(enum.Enum):
    """Each value is a name that `REPLICATE_DISABLE` takes."""

    SENDS = "sends"
    ORDER = "order"
    PACKING = "packing"
    PEER_SUMS = "peer_sums"
    POOLED_MOMENTS = "pooled_moments"
    PREFETCH = "prefetch"
    WEIGHT_CACHE = "weight_cache"
    EARLY_UPDATE = "early_update"
    TABLE_UPDATE = "table_update"
    LOOP_OPTIMIZER = "loop_optimizer"
    FUSION = "fusion"
    PRECOMPILE = "precompile"
    COMPILE_CACHE = "compile_cache"
    DIRECT_LAUNCH = "direct_launch"
    SHORT_BATCH = "short_batch"
    PLAN_CACHE = "plan_cache"
    RETRACE = "retrace"
    BLOCKS = "blocks"
    CHUNKS = "chunks"
    LAZY_INIT = "lazy_init"

    @property
    def why_off(self) -> str:
        return f"{VARIABLE} has `{self.value}`"


def disabled() -> frozenset[Shortcut]:
    """Return the shortcuts that the environment turns off."""
    given = os.environ.get(VARIABLE, "")
    names = {name.strip().lower() for name in given.split(",")} - {""}
    known = [shortcut.value for shortcut in Shortcut]
    if names - {"all", *known}:
        raise ValueError(
            f"{VARIABLE} takes `all`, or any of these names with commas between: "
            f"{', '.join(known)}. Received: {VARIABLE}={given!r}"
        )
    return frozenset(Shortcut if "all" in names else map(Shortcut, names))
