"""Estimate the memory of a training step, without running it."""

from typing import Any

from replicate.diagnostics.arguments import check_parallel, one_batch
from replicate.model import ParallelModel
from replicate.steps import step_state
from replicate.tuning import search


def estimate_memory(parallel: ParallelModel, x: Any, y: Any = None) -> dict[str, int]:
    """Estimate the bytes that each device holds at the peak of a training step. No step is run.

    It counts weights, gradients, activations and the optimizer's state, but not the workspace of
    cuDNN or CUDA's own memory. A model that is not compiled is taken to use Adam. If the batch
    would not fit and a setting is left to "auto", the estimate is for what that would turn to.

    Args:
        parallel: The result of `to_multi_gpu`.
        x: One batch of inputs, as for `train_on_batch`. Only its shapes and types are read.
        y: Its targets. Without them the loss is left out.

    Returns:
        The bytes on each device, as in `{"CPU:0": 1200, "GPU:0": 800, "GPU:1": 800}`.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        >>> parallel = replicate.to_multi_gpu(model, gpus=2)
        >>> parallel.compile("adam", "mse")
        >>> sizes = replicate.estimate_memory(parallel, np.ones((16, 8)), np.ones((16, 1)))
        >>> max(sizes.values()) < 10_000
        True
    """
    check_parallel(parallel)
    parallel._follow_template()
    work = parallel._steps.workload("train_step", one_batch("estimate_memory", x, y))
    with step_state.keeping_attributes(parallel.template):
        return search.estimate(parallel._engine, work, may_add_effects=True).peaks
