"""Turn a model, or a function that makes one, into a parallel model."""

import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from replicate._compat import keras_training
from replicate.driver.options import Options, check_share_count
from replicate.estimates import out_of_memory
from replicate.ir.layout import Layout
from replicate.model import ParallelModel, process_group, wrap
from replicate.parameters import deferred
from replicate.util import devices as device_lookup
from replicate.util import limits
from replicate.util.devices import check_no_strategy


def to_multi_gpu(
    model: keras.Model | Callable[..., keras.Model],
    gpus: int | Sequence[int] | None = None,
    *,
    devices: Sequence[str] | None = None,
    weights_device: str = "CPU:0",
    batch_size: int | None = None,
    sync_batch_norm: bool | None = None,
    stages: int | Sequence[str] | None = None,
    micro_batches: int | str | None = None,
    shares: Iterable[float] | str | None = None,
    recompute: bool = False,
    strict: bool = False,
) -> ParallelModel:
    """Spread a model over several GPUs, to train as it would on one.

    Args:
        model: A function that returns a model, called once on the host, or a model. A model
            keeps its weights and compiled state, and is the one that gets trained.
        gpus: A count, a list of ids, or None for all.
        devices: TensorFlow device names, in place of `gpus`.
        weights_device: Where the one copy of the weights and optimizer lives: a device, or
            "spread" to share them out over the GPUs. With "auto", the first training step times
            the settings that fit, and keeps the quickest. It then also chooses `recompute`, and
            `micro_batches` and `shares` unless you give them.
        batch_size: The whole batch; passed to the function if it has such a parameter.
        sync_batch_norm: Whether batch norm takes its statistics from the whole batch, as on one
            device. By default it does, unless `micro_batches` is a count above 1. With False each
            replica normalises its own slice, which is quicker, and gives another result.
        stages: Spread each replica over several devices: their count, or the names of the
            layers to cut after.
        micro_batches: Run each replica's slice in this many parts, one at a time. "auto" takes the
            fewest that fit, with `recompute` if need be, and never changes the result.
        shares: Each replica's share of the batch, such as [3, 1], for GPUs that differ. "auto"
            measures them. By default the shares are equal.
        recompute: Have a GPU hold only the weights and activations in use, and fetch and
            compute them again for the backward pass. Long sequences are then taken in chunks.
        strict: Raise an error in place of any notice of work that is not spread, or not exact.

    Returns:
        A `keras.Model`. Its `.template` is the ordinary model, on the same variables.

    Examples:
        >>> def model_fn():
        ...     return keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        >>> parallel = replicate.to_multi_gpu(model_fn, gpus=2)
        >>> parallel.compile("adam", "mse")
        >>> history = parallel.fit(np.ones((64, 8)), np.ones((64, 1)), verbose=0)
    """
    device_lookup.check_backend()
    check_no_strategy()
    if batch_size is not None:
        limits.check_count("batch_size", batch_size)
    parts, proportions = _micro_batches_from(micro_batches), _shares_from(shares)
    limits.check_options(sync_batch_norm=sync_batch_norm, recompute=recompute, strict=strict)
    cuts = _stages_from(stages)
    replicas = device_lookup.into_replicas(
        device_lookup.choose(gpus, devices), cuts if isinstance(cuts, int) else len(cuts) + 1
    )
    mode = weights_device if isinstance(weights_device, str) else ""
    spread, auto = mode == "spread", mode == "auto"
    host = device_lookup.find("CPU:0" if spread or auto else weights_device, '"spread" or "auto"')
    layout = Layout(host, replicas, parts or 1)
    if process_group().count == 1:  # A cluster's workers have yet to count their replicas.
        check_share_count(proportions, len(replicas))
    with out_of_memory.while_building(layout.host), tf.device(layout.host):
        template = _template_from(model, batch_size)
    options = Options(
        layout,
        sync_batch_norm=sync_batch_norm,
        stages=cuts,
        recompute=recompute,
        batch_size=batch_size and int(batch_size),
        strict=strict,
        spread=spread,
        auto=auto,
        shares=proportions,
        auto_micro_batches=parts is None and (auto or micro_batches is not None),
        auto_shares=proportions is None and (auto or shares is not None),
    )
    return wrap(template, options)


def load_model(
    path: Any,
    gpus: int | Sequence[int] | None = None,
    *,
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
    **options: Any,
) -> ParallelModel:
    """Open any Keras checkpoint as a parallel model, with its optimizer's state.

    Args:
        path: A `.keras` or legacy `.h5` file, saved on any number of devices.
        gpus: As for `to_multi_gpu`.
        custom_objects: As for `keras.saving.load_model`; so are `compile` and `safe_mode`.
        **options: The other arguments of `to_multi_gpu`.

    Examples:
        >>> keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)]).save("model.keras")
        >>> parallel = replicate.load_model("model.keras", gpus=2)
    """

    limits.check_flags(compile=compile, safe_mode=safe_mode)

    def load() -> keras.Model:
        return keras.saving.load_model(path, custom_objects, compile, safe_mode)

    return to_multi_gpu(load, gpus, **options)


def _is_left_open(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _micro_batches_from(given: Any) -> int | None:
    if _is_left_open(given):
        return None
    if not limits.is_integer(given) or given < 1:
        raise ValueError(
            '`micro_batches` must be a positive integer, or "auto". '
            f"Received: micro_batches={given!r}"
        )
    limits.check_most("micro_batches", given)
    return int(given)


def _shares_from(given: Any) -> tuple[float, ...] | None:
    if _is_left_open(given):
        return None
    is_listed = isinstance(given, Sequence | Iterator) or len(getattr(given, "shape", ())) == 1
    shares = limits.listed("shares", given) if is_listed and not isinstance(given, bytes) else []
    are_numbers = all(isinstance(n, numbers.Real) and not isinstance(n, bool) for n in shares)
    if not shares or not are_numbers or not all(0 < n <= sys.float_info.max for n in shares):
        raise ValueError(
            '`shares` must be "auto", or a list with a positive number for each replica, such as '
            f"[3, 1]. Received: shares={given!r}. To leave a GPU idle, leave it out of `gpus`."
        )
    return tuple(map(float, shares))


def _stages_from(stages: Any) -> int | tuple[str, ...]:
    limits.check_options(stages=stages)
    if stages is None or (limits.is_integer(stages) and stages > 0):
        return int(stages or 1)
    if isinstance(stages, list | tuple) and all(isinstance(name, str) for name in stages):
        return tuple(stages) or 1
    raise ValueError(
        '`stages` must be a positive count, or a list of layer names such as ["block3"]. '
        f"Received: stages={stages!r}"
    )


def _template_from(model: Any, batch_size: int | None) -> keras.Model:
    expected = "Expected a `keras.Model`, or a function that returns one."
    if not isinstance(model, keras.Model):
        if isinstance(model, keras.Layer) or not callable(model):
            raise TypeError(f"{expected} Received: model={model!r}")
        parameter = inspect.signature(model).parameters.get("batch_size")
        if parameter and batch_size is None and parameter.default is parameter.empty:
            raise ValueError(
                "The model function takes a `batch_size`, and none was given. Pass the size of "
                "the whole batch, as in `to_multi_gpu(model_fn, batch_size=256)`."
            )
        with deferred.initial_values():
            model = model(batch_size=batch_size) if parameter and batch_size else model()
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"{expected} Received: a function that returned {model!r}. End it with "
                "`return model`."
            )
    if strategy := keras_training.strategy_of(model):
        raise ValueError(
            f"Expected a model with ordinary variables. Received: '{model.name}', which was made "
            f"in the scope of a `tf.distribute` {type(strategy).__name__}. Build it outside that "
            "scope, or save it and open the file with `replicate.load_model`."
        )
    return model.template if isinstance(model, ParallelModel) else model


def multi_gpu_model(
    model: keras.Model,
    gpus: int | Sequence[int] | None = None,
    cpu_merge: bool = True,
    cpu_relocation: bool = False,
) -> ParallelModel:
    """Spread a model over several GPUs, with the arguments of `keras.utils.multi_gpu_model`.

    Args:
        model: The model to spread. It is the one that gets trained.
        gpus: A count or a list of ids, of two GPUs or more; or None for all.
        cpu_merge: Keep the weights, and merge the replicas' results, on the CPU. If False,
            the first GPU does so, which suits GPUs joined by NVLink.
        cpu_relocation: Keep the weights on the CPU, whatever `cpu_merge` says.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        >>> parallel = replicate.multi_gpu_model(model, gpus=2)
    """
    limits.check_flags(cpu_merge=cpu_merge, cpu_relocation=cpu_relocation)
    chosen = device_lookup.choose(gpus, None)
    if len(chosen) < 2:  # old scripts catch this, and carry on with the plain model
        raise ValueError(
            f"`multi_gpu_model` needs two GPUs or more. Received: gpus={gpus!r}, which is "
            f"{chosen}. `replicate.to_multi_gpu` also accepts one."
        )
    host = "CPU:0" if cpu_merge or cpu_relocation else chosen[0]
    return to_multi_gpu(model, devices=chosen, weights_device=host)
