"""Start TensorFlow's collectives between processes, and reach the other processes."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver import (
    expand_hostlist as expand_hostlist,
)
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from replicate._compat.tf_variables import mark_as_scratch


def start_collectives(addresses: Sequence[str], index: int) -> None:
    """Start collectives as MultiWorkerMirroredStrategy does.

    Its service that aborts a process when a peer dies is left out.
    """
    eager = context.context()
    eager.configure_collective_ops(task(0), (), device_filters=(task(index),))
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
        default_session_config=eager.config,
        job_name="worker",
        task_index=index,
        protocol="grpc",
    )
    eager.enable_collective_ops(server)
    eager.ensure_initialized()


def named_variable(name: str, value: tf.Tensor) -> tf.Variable:
    """Make a variable that another process can read by its name."""
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    variable = BaseResourceVariable(
        trainable=False, shape=value.shape, dtype=value.dtype, handle=handle, unique_id=name
    )
    variable.assign(value)
    return mark_as_scratch(variable)


def peer_answers(index: int, seconds: float) -> bool:
    try:
        context.context().check_collective_ops_peer_health(task(index), int(1000 * seconds))
    except tf.errors.OpError:
        return False
    return True


def task(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"
