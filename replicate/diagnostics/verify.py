"""Check a parallel model against one device, on the user's own data and hardware."""

from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_graphs
from replicate.diagnostics.arguments import check_parallel, one_batch
from replicate.diagnostics.observe import Observer
from replicate.diagnostics.report import Report, compare
from replicate.model import ParallelModel


def verify(parallel: ParallelModel, x: Any, y: Any = None, sample_weight: Any = None) -> Report:
    """Compare one step on the replicas with the same step on one device. Nothing is changed.

    The two intended differences are taken out: random draws are held fixed on both sides,
    and the one device normalises the same slices that the replicas do.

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
    data = one_batch("verify", x, y, sample_weight)
    observer = Observer(parallel._engine, parallel._jit_request, data)
    want, got = observer.on_one_device(), observer.on_replicas()
    return compare(want, got, _tolerance(parallel.template, parallel._engine.layout.devices))


def _tolerance(template: keras.Model, devices: list[str]) -> float:
    if any("16" in str(layer.compute_dtype) for layer in keras_graphs.layers_in(template)):
        return 5e-2
    on_gpu = any(device.startswith("GPU") for device in devices)
    return 1e-2 if on_gpu and tf.config.experimental.tensor_float_32_execution_enabled() else 1e-3
