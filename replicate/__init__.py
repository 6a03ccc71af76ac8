"""Train a Keras 3 model on several GPUs, with the result of one."""

from replicate.api import to_multi_gpu
from replicate.devices import simulate_gpus

__all__ = ["simulate_gpus", "to_multi_gpu"]
