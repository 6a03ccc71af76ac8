"""Check a parallel model against one device, on the user's own data and hardware."""

from typing import Any

from replicate.diagnostics import comparison
from replicate.diagnostics.arguments import check_parallel, one_batch
from replicate.diagnostics.report import Report
from replicate.model import ParallelModel


def verify(parallel: ParallelModel, x: Any, y: Any = None, sample_weight: Any = None) -> Report:
    """Compare a few steps on the replicas with the same steps on one device. Nothing is changed.

    It compares each layer's outputs and gradients. It then predicts, trains for four batches as
    `fit` does, and predicts again. A difference passes if one device's own rounding explains it.
    NaN never passes.

    Args:
        parallel: The result of `to_multi_gpu`. If it is not compiled, gradients are taken of
            the outputs' mean square.
        x: One batch of inputs, as for `train_on_batch`. It must fit on one device.
        y: Its targets.
        sample_weight: Its sample weights.

    Returns:
        A report with `.ok`. Printing it shows the first layer that differs, the largest
        differences, and where the ops ran.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        >>> parallel = replicate.to_multi_gpu(model, gpus=2)
        >>> parallel.compile("adam", "mse")
        >>> replicate.verify(parallel, np.ones((16, 8)), np.ones((16, 1))).ok
        True
    """
    check_parallel(parallel)
    return comparison.run(parallel, one_batch("verify", x, y, sample_weight))
