"""Find the cluster that the processes of one `mpiexec` make."""

import os
import socket
import time
from collections.abc import Callable

import tensorflow as tf

from replicate.cluster import addresses, mpi, processes
from replicate.cluster.config import Config
from replicate.util import devices

# MPICH's launcher and Open MPI's each have their own names.
_COUNTS = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
_LOCAL_COUNTS = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
_HOST = "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"  # as it was given to `mpiexec`


def ranks() -> int:
    """Count the processes. `srun` may set `PMI_SIZE` too, but its tasks join only if asked to."""
    is_srun = "SLURM_STEP_NUM_TASKS" in os.environ and not _first_of(_LOCAL_COUNTS)
    return 1 if is_srun else _first_of(_COUNTS) or 1


def cluster(timeout: float) -> Config:
    """Start MPI, learn the others' addresses, and take this process's share of the GPUs."""
    host = os.environ.get(_HOST) or socket.gethostname()
    is_local = _first_of(_LOCAL_COUNTS) == ranks()
    address = addresses.LOOPBACK if is_local else addresses.of_this_machine(host)
    (port,), deadline = addresses.free_ports(1, address), time.monotonic() + timeout

    def wait(is_over: Callable[[], bool]) -> None:
        while not is_over():
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"After {timeout:g} s, not all the {ranks()} processes of this `mpiexec` have "
                    "joined. Each must call `join_cluster`. On several machines, choose an "
                    f"interface that joins them with {addresses.INTERFACE}."
                )
            time.sleep(0.01)

    world, gpus = mpi.start(address, port, wait), processes.gpus_by_name()
    if world.size != ranks():
        raise RuntimeError(
            f"Expected MPI to find the {ranks()} processes of this `mpiexec`. Received: "
            f"{world.size}. Use the `mpiexec` of the MPI that mpi4py loads: the one beside your "
            "`python`, or your site's with MPI4PY_LIBMPI set to its library."
        )

    everyones = mpi.in_a_thread(lambda: mpi.gather(world, [address, port, list(gpus)]), wait)
    hosts, ports, seen = zip(*everyones, strict=True)
    places = tuple(map("{}:{}".format, hosts, ports))
    config = Config(places, tuple(f"rank {i} ({at})" for i, at in enumerate(places)), world.rank)
    shares = processes.shares([seen[i] for i in config.neighbours])
    own = shares[config.neighbours.index(config.index)]
    if tf.config.get_visible_devices("GPU") == list(gpus.values()):  # Or the program has chosen.
        devices.keep_only([gpus[name] for name in own])
    return config


def _first_of(names: tuple[str, ...]) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)
