"""Read the seed that `tf.random.set_seed` was given."""

from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

# An op has this as its first seed if it was given one of its own, and the program none.
OF_THE_OP_ALONE: int = random_seed.DEFAULT_GRAPH_SEED


def latest_seeding() -> tuple[object, int | None]:
    """Return an object that each call of `set_seed` replaces, and the seed."""
    ongoing = context.context()
    return getattr(ongoing, "_rng", ongoing), ongoing._seed
