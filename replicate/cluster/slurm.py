"""Find the cluster that the tasks of one `srun` make."""

import os
import re
import subprocess

import tensorflow as tf

from replicate._compat import tf_slurm
from replicate.cluster.config import Config
from replicate.util import limits
from replicate.util.notices import logger

# Jobs that share a node must not meet, so each step takes a block of ports by its number. These
# lie below the ports that Linux hands out.
_FIRST_PORT, _BLOCKS, _BLOCK = 10_240, 347, 64


def tasks() -> int:
    """Count the tasks of this step. A batch script is no step, whatever its job has asked for."""
    count = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    return int(count) if count.isdecimal() else 1


def is_outside_its_step() -> bool:
    return "SLURM_STEP_NUM_TASKS" not in os.environ and os.environ.get("SLURM_NTASKS", "1") != "1"


def cluster() -> Config:
    try:
        return _cluster()
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        names = "PROCID", "LOCALID", "NODEID", "STEP_NODELIST", "STEP_TASKS_PER_NODE"
        found = ", ".join(f"SLURM_{name}={os.environ.get(f'SLURM_{name}')}" for name in names)
        raise ValueError(
            f"Could not tell the {tasks()} tasks' addresses from SLURM's variables ({error}). "
            f"Received: {found}. Start the script with `srun`, or set TF_CONFIG and leave out "
            "`slurm=True`."
        ) from error


def _cluster() -> Config:
    count = tasks()
    if count > limits.WORKERS:
        raise ValueError(f"a cluster may have at most {limits.WORKERS:,} workers")
    # It lists a node's tasks only as far as it has GPUs for them, so it is told of plenty.
    resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
        port_base=0, gpus_per_node=count, gpus_per_task=1, auto_set_gpu=False
    )
    pairs = (address.rpartition(":") for address in resolver.cluster_spec().job_tasks("worker"))
    # It sorts the hosts as text, which puts node10 before node9.
    hosts = tf_slurm.expand_hostlist(os.environ["SLURM_STEP_NODELIST"])
    order = {host: i for i, host in enumerate(hosts)}
    places = sorted((order[host], int(local)) for host, _, local in pairs)
    first = _first_port(max(local for _, local in places) + 1)
    reachable = _addresses_of(hosts)
    addresses = tuple(f"{reachable[node]}:{first + local}" for node, local in places)
    names = tuple(f"task {i} ({address})" for i, address in enumerate(addresses))
    index = range(count)[int(os.environ["SLURM_PROCID"])]
    # `--distribution=cyclic` numbers the tasks otherwise.
    if {"SLURM_NODEID", "SLURM_LOCALID"} <= os.environ.keys():
        node = order.get(os.environ.get("SLURMD_NODENAME", ""), int(os.environ["SLURM_NODEID"]))
        index = places.index((node, int(os.environ["SLURM_LOCALID"])))
    return Config(addresses, names, index)


def _addresses_of(nodes: list[str]) -> list[str]:
    """A node's name may be any text, so SLURM is asked for the `NodeAddr` beside it."""
    command = ["scontrol", "--oneliner", "show", "node", ",".join(nodes)]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):  # a container often lacks the program
        logger.info("`scontrol` failed, so the nodes' names serve as addresses.", exc_info=True)
        return nodes
    found = dict(re.findall(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", shown.stdout, re.MULTILINE))
    return [found.get(node, node) for node in nodes]


def _first_port(needed: int) -> int:
    reserved = re.match(r"(\d+)(?:-(\d+))?", os.environ.get("SLURM_STEP_RESV_PORTS", ""))
    if reserved and int(reserved[2] or reserved[1]) - int(reserved[1]) + 1 >= needed:
        return int(reserved[1])
    job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
    return _FIRST_PORT + (job + 101 * step) % _BLOCKS * _BLOCK
