"""Read SLURM's lists of hosts, as TensorFlow's resolver does."""

from tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver import (
    expand_hostlist as expand_hostlist,
)
