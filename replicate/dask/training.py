"""Train one model over a Dask cluster's workers."""

import collections
import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import dask
import distributed
import keras

from replicate.api import to_multi_gpu
from replicate.cluster import addresses, processes, secret
from replicate.dask.streaming import ChunkStream, chunks_of
from replicate.dask.trainer import PeerLostError, TrainingJob, supervise
from replicate.util import limits
from replicate.util.notices import warn

_BUILD_OPTIONS = set(inspect.signature(to_multi_gpu).parameters) - {"model"}
_SECONDS_TO_STOP = 60
_SECONDS_TO_HEAR_THE_CAUSE = 30


def fit(
    client: distributed.Client,
    model_fn: Callable[..., keras.Model],
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int = 32,
    shuffle: bool = True,
    seed: int | None = None,
    chunks_at_once: int = 2,
    drop_remainder: bool = False,
    timeout: float = 300,
    **options: Any,
) -> tuple[keras.Model, keras.callbacks.History]:
    """Train on every worker of a Dask cluster, as one device would on `dataset(x, y, ...)`.

    Each worker starts a process that calls `join_cluster`, with a secret that is drawn for this
    call. Their gradients travel unencrypted, even if Dask's own messages use TLS.

    Args:
        client: The cluster.
        model_fn: Returns a compiled model. Every worker calls it.
        x: As for `dataset`, and so are the arguments down to `drop_remainder`. `batch_size` is
            the whole batch, and `seed` also fixes the initial weights.
        timeout: As for `join_cluster`.
        **options: Those of `to_multi_gpu`, for each worker, and of Keras's `fit`.
            `validation_data` may hold Dask collections.

    Returns:
        The trained template, and its history.

    Examples:
        >>> template, history = replicate.dask.fit(client, model_fn, x, y)  # doctest: +SKIP
    """
    if not isinstance(client, distributed.Client):
        raise TypeError(f"Expected a `distributed.Client` first. Received: client={client!r}")
    if isinstance(model_fn, keras.Layer) or not callable(model_fn):
        raise TypeError(
            f"Expected a function that returns a compiled model. Received: {model_fn!r}"
        )
    build = {name: options.pop(name) for name in _BUILD_OPTIONS & set(options)}
    limits.check_options(**build)
    limits.check_seconds("timeout", timeout)
    inspect.signature(keras.Model.fit).bind(None, **options)
    data = {"x": chunks_of(x, y, sample_weight)}
    if any(map(dask.is_dask_collection, keras.tree.flatten(options.get("validation_data")))):
        data["validation_data"] = chunks_of(*options.pop("validation_data"))
    stream = ChunkStream(batch_size, shuffle, seed, chunks_at_once, drop_remainder)
    outlines = {name: chunks.without_data() for name, chunks in data.items()}
    job = TrainingJob(
        model_fn, {**build, "batch_size": batch_size}, options, outlines, stream, timeout
    )

    places = _places(client)
    if not all(gpus for _, gpus in places.values()) and not {"gpus", "devices"} & set(build):
        warn("Some Dask workers have no GPU, and will train on their CPU.")
    # As bytes, or Dask would compute the collections and pass the results.
    payload = client.scatter([cloudpickle.dumps(job), cloudpickle.dumps(data)], hash=False)
    with client.as_current(), _running(client, places, payload) as tasks:
        _wait(client, tasks)
        snapshot, record = next(iter(tasks.values())).result()
    history = keras.callbacks.History()
    history.history, history.epoch, history.params = record
    history.set_model(snapshot.load())
    return history.model, history


def _places(client: distributed.Client) -> dict[str, tuple[str, list[str]]]:
    """Return, for each Dask worker, the address and the GPUs of the process that it will start."""
    visible = client.run(processes.visible_gpus)
    if not visible:
        raise ValueError("The cluster has no workers. Call `client.wait_for_workers(n)` first.")
    by_host = collections.defaultdict(list)
    for worker in sorted(visible):
        by_host[distributed.comm.get_address_host(worker)].append(worker)
    places = {}
    for host, workers in by_host.items():
        (ports,) = client.run(addresses.free_ports, len(workers), workers=workers[:1]).values()
        shares = processes.shares([visible[worker] for worker in workers])
        for worker, port, share in zip(workers, ports, shares, strict=True):
            places[worker] = distributed.comm.unparse_host_port(host, port), share
    return places


@contextlib.contextmanager
def _running(client: distributed.Client, places: Any, payload: Any) -> Iterator[dict[str, Any]]:
    stop = distributed.Event(f"replicate-{uuid.uuid4()}", client)
    cluster, shared = [address for address, _ in places.values()], secret.draw()
    tasks = {
        worker: client.submit(
            supervise, *payload, shared, stop.name, cluster, i, gpus, workers=[worker], pure=False
        )
        for i, (worker, (_, gpus)) in enumerate(places.items())
    }
    try:
        yield tasks
    finally:
        stop.set()
        alive = [tasks[worker] for worker in client.nthreads() if worker in tasks]
        with contextlib.suppress(distributed.TimeoutError):
            distributed.wait(alive, _SECONDS_TO_STOP)
        client.cancel(list(tasks.values()))


def _wait(client: distributed.Client, tasks: dict[str, Any]) -> None:
    while waiting := {worker: task for worker, task in tasks.items() if task.status != "finished"}:
        for task in waiting.values():
            if task.done():
                try:
                    task.result()
                except PeerLostError as error:
                    raise _cause_among(list(waiting.values())) or error from None
        # Dask would wait for ever for a lost worker to come back.
        if lost := sorted(set(waiting) - set(client.nthreads())):
            raise ConnectionError(f"Lost the Dask workers {lost} while training. See their logs.")
        with contextlib.suppress(distributed.TimeoutError):
            distributed.wait(list(waiting.values()), 1, "FIRST_COMPLETED")


def _cause_among(tasks: list[Any]) -> BaseException | None:
    """Return the failed worker's error, which can arrive after those of the peers that lost it."""
    with contextlib.suppress(distributed.TimeoutError):
        for task in distributed.as_completed(tasks, timeout=_SECONDS_TO_HEAR_THE_CAUSE):
            if task.status == "error" and not isinstance(task.exception(), PeerLostError):
                return task.exception()
    return None
