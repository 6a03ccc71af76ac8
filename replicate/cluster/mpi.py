"""Start MPI on one interface, connect every two workers, and then close its port."""

import atexit
import concurrent.futures
import contextlib
import ctypes
import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import psutil

from replicate.cluster import addresses, pmi, ports
from replicate.cluster.liveness import Liveness

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")
Wait = Callable[[Callable[[], bool]], None]

_SITE_LIBRARY = "MPI4PY_LIBMPI"
_TRANSPORTS = _SITE_LIBRARY, "MPIR_CVAR_CH4_NETMOD", "FI_PROVIDER"  # A user's choice of these wins.


def load() -> ModuleType:
    """Import `mpi4py.MPI`, which would otherwise start MPI by itself."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        with _signals_kept():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "A cluster needs MPI, and it could not be loaded. Run `pip install mpi4py mpich`, or "
            f"name your site's library in {_SITE_LIBRARY}."
        ) from error
    return MPI


def start(
    address: str, port: int, wait: Wait, launcher: Mapping[str, str] | None = None
) -> "Intracomm":
    """Start MPI, unless the program has. `launcher` has the variables that `mpiexec` would set."""
    library = load()
    if library.Is_initialized():
        return library.COMM_WORLD
    with _environment({**_settings(address, port), **(launcher or {})}), _signals_kept():
        # mpi4py would hold Python's lock meanwhile, which the heartbeat and `pmi` need.
        init, level = ctypes.CDLL(library.__file__).MPI_Init_thread, ctypes.c_int()
        in_a_thread(lambda: init(None, None, library.THREAD_SERIALIZED, ctypes.byref(level)), wait)
    world = library.COMM_WORLD
    world.Set_errhandler(library.ERRORS_RETURN)
    in_a_thread(lambda: _connect_all(world), wait)
    ports.stop_listening(port)
    everyones = in_a_thread(lambda: gather(world, [port, ports.connections()]), wait)
    ports.hang_up_on(ports.strangers(everyones))
    return world


def gather(world: "Intracomm", own: object) -> list[Any]:
    """Return every worker's value. They travel as JSON, where mpi4py's own way would pickle."""
    text, lengths = json.dumps(own).encode(), np.zeros(world.size, np.int64)
    world.Allgather(np.array([len(text)], np.int64), lengths)
    room = int(lengths.max())
    world.Allgather(text.ljust(room), found := bytearray(room * world.size))
    return [json.loads(found[i : i + room]) for i in range(0, len(found), room)]


def start_among(liveness: Liveness, job: str) -> None:
    """Start MPI among the workers that have met at the chief."""
    rendezvous, (near, far) = liveness.rendezvous, socket.socketpair()
    index, count = rendezvous.config.index, len(rendezvous.config.names)
    serving = _submit(lambda: pmi.serve(near, job, count, liveness.gather))

    def wait(is_over: Callable[[], bool]) -> None:
        liveness.wait(lambda: is_over() or serving.done())
        if serving.done():
            serving.result()

    variables = pmi.environment(far, index, count)
    far.detach()  # It is MPI's now.
    before = _shared_files()
    start(rendezvous.address, rendezvous.config.ports[index], wait, variables)
    # MPICH removes its file only in `MPI_Finalize`, which would hang if a peer had died.
    for path in _shared_files() - before:
        path.unlink(missing_ok=True)


def finalize_at_exit(liveness: Liveness) -> None:
    """End as `mpiexec` expects. If one process ends in any other way, it kills the rest."""
    pid = os.getpid()

    def finalize() -> None:
        liveness.leave()
        if os.getpid() == pid and not liveness.rendezvous.report.has_failed:
            if not load().Is_finalized():
                load().Finalize()

    atexit.register(finalize)


def in_a_thread(call: Callable[[], T], wait: Wait) -> T:
    """Make a call that may block for ever, in a way that `wait` can give up on."""
    future = _submit(call)
    wait(future.done)
    return future.result()


def _submit(call: Callable[[], T]) -> concurrent.futures.Future[T]:
    """An executor's thread would keep the process from ending, so this one is a daemon."""
    future = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _settings(address: str, port: int) -> dict[str, str]:
    settings = {
        addresses.INTERFACE: addresses.interfaces()[address],
        "MPIR_CVAR_ENABLE_GPU": "0",  # Only the host's memory is exchanged.
    }
    if not any(name in os.environ for name in _TRANSPORTS):
        settings |= {
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "MPIR_CVAR_CH4_OFI_MAX_NICS": "1",
            "FI_PROVIDER": "tcp",
            # A firewall that lets the workers' own ports through is then enough.
            "FI_TCP_PORT_LOW_RANGE": str(port),
            "FI_TCP_PORT_HIGH_RANGE": str(port),
        }
    chosen = {name: os.environ.get(name, value) for name, value in settings.items()}
    if address == addresses.LOOPBACK:
        chosen[addresses.INTERFACE] = settings[addresses.INTERFACE]
    return chosen


def _connect_all(world: "Intracomm") -> None:
    """MPI connects two processes at their first message, so have each send one to all."""
    sends = [world.Isend(b"", peer) for peer in range(world.size)]
    receives = [world.Irecv(bytearray(), peer) for peer in range(world.size)]
    load().Request.Waitall(sends + receives)
    world.Barrier()


def _shared_files() -> set[Path]:
    mapped = (Path(own.path) for own in psutil.Process().memory_maps())
    return {path for path in mapped if path.match("/dev/shm/mpich_*")}


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set them only for now, as a child process must not take itself for this one."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Undo the handlers that MPICH and UCX set. Schedulers stop a job with these signals."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if is_main and handler is not None:
                signal.signal(number, handler)
