"""Train a Keras 3 model on several GPUs, with the result of one."""

from replicate.api import load_model, multi_gpu_model, to_multi_gpu
from replicate.cluster.membership import join_cluster
from replicate.diagnostics.memory import estimate_memory
from replicate.diagnostics.profile import profile
from replicate.diagnostics.verify import verify
from replicate.util.devices import simulate_gpus
from replicate.util.notices import ReplicateWarning

__version__ = "0.2.0"

__all__ = [
    "ReplicateWarning",
    "estimate_memory",
    "join_cluster",
    "load_model",
    "multi_gpu_model",
    "profile",
    "simulate_gpus",
    "to_multi_gpu",
    "verify",
]
