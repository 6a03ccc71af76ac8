"""A user's script, which notes what it has trained and what it has open: short_run.py FOLDER"""

import os
import pickle
import sys
from pathlib import Path

import keras
import psutil
import tensorflow as tf

import replicate
from tests.parts import X, Y, mlp


def job(model):
    model.compile("sgd", "mse")
    return model.fit(X, Y, batch_size=12, shuffle=False, verbose=0).history, model.get_weights()


if __name__ == "__main__":
    inherited = psutil.Process().net_connections()  # `mpiexec` passes on its own port.
    worker = replicate.join_cluster(timeout=120)
    keras.utils.set_random_seed(worker.index)
    model = replicate.to_multi_gpu(mlp)
    found = {"count": worker.count, "result": job(model)}
    found["gpus"] = [gpu.name[-1] for gpu in tf.config.get_visible_devices("GPU")]
    opened = set(psutil.Process().net_connections()).difference(inherited)
    found["sockets"] = [(own.status, own.laddr.ip) for own in opened]
    found["status"] = Path("/proc/self/status").read_text()
    found["secret"] = os.environ.get("REPLICATE_SECRET")
    Path(sys.argv[1], f"result-{worker.index}").write_bytes(pickle.dumps(found))
