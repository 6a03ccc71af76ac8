"""What a cluster costs in time, traffic and memory. Run as a module, this is one of the workers."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import psutil
import tensorflow as tf

import replicate
from benchmarks import fresh, networks, private_memory, timing
from benchmarks.machines import NVLINK
from benchmarks.report import Bench
from benchmarks.stand_ins import SIZES, dense
from tests import fakegpu

PLACES = {"CPU": "CPU:0", "Spread": "spread"}
WIDTH, LAYERS, ROWS, GPUS = 256, 24, 2, 2
STRETCHED = 1.5  # seconds of arithmetic in a step
SIZE = 4 * LAYERS * WIDTH**2
# Each of four workers sends 1.5 times the model: at this rate, in half the time of the arithmetic.
RATE = 1.5 * SIZE / (STRETCHED / 2)
SUMMED = 4_000_000  # bytes


def build() -> keras.Model:
    return keras.Sequential([keras.Input((WIDTH,)), *(dense(WIDTH) for _ in range(LAYERS))])


def speeds(steps: int) -> dict[str, float]:
    tf.config.threading.set_inter_op_parallelism_threads(16)  # a device that waits holds a thread
    worker, found = replicate.join_cluster(), {}
    y = np.random.default_rng(0).random((ROWS * GPUS * worker.count, WIDTH), "float32")
    matmul = STRETCHED / (3 * LAYERS - 1)
    stretch = STRETCHED / SIZES["ResNet-50"].seconds
    delays = {"launch": NVLINK.launch * stretch, "latency": NVLINK.latency * stretch}
    fakegpu.set_speeds(matmul, 100 * matmul, enqueue=NVLINK.enqueue, **delays)
    for name, place in PLACES.items():
        model = replicate.to_multi_gpu(build, weights_device=place)
        model.compile("adam", "mse")
        found[name] = statistics.median(timing.run(model, (y, y), steps))
    model.train_on_batch(y, y)
    before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
    model.train_on_batch(y, y)
    found["sent"] = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before
    return found


def costs(steps: int) -> dict[str, float]:
    """The CPU time of a sum inside a graph, and the memory of a call that must send all state."""
    worker = replicate.join_cluster()
    layers = keras.Input((4096,)), dense(4096), dense(4096)
    model = replicate.to_multi_gpu(lambda: keras.Sequential(layers))
    with tf.device("CPU:0"):
        vector = tf.ones(SUMMED // 4)
        summed = tf.function(lambda own: model._engine.process_group.total([own])[0])
        assert summed(vector)[-1] == worker.count
        start = time.process_time()
        for _ in range(50 * steps):
            summed(vector)
        seconds = (time.process_time() - start) / (50 * steps)
    model.compile("adam", "mse")
    x = np.ones((2 * worker.count, 4096), "float32")
    model.fit(x, x, verbose=0)
    state = model.weights + model.optimizer.variables
    for variable in state:
        if variable.ndim:
            variable.assign(variable + worker.index)
    with private_memory.watched() as seen:
        model.fit(x, x, epochs=0, verbose=0)
    spare = (seen.peak - seen.first) / sum(variable.numpy().nbytes for variable in state)
    with tf.device("CPU:0"):
        everyones = model._engine.process_group.gather([tf.constant([seconds, spare])])
    seconds, spare = np.array(everyones)[:, 0].T
    return {"seconds": float(seconds.mean()), "spare": float(spare.max())}


def libraries(commit: str | None) -> Iterator[tuple[str, Path]]:
    """Yield folders that have the library. A worker takes it from the folder that it runs in."""
    root = Path(__file__).parents[2]
    yield "This checkout", root
    if commit:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(
                ["git", "archive", commit, "--", "replicate"], cwd=root
            )
            subprocess.run(["tar", "-xC", folder], input=archive, check=True)
            for name in "benchmarks", "tests":
                Path(folder, name).symlink_to(root / name)
            yield commit, Path(folder)


def run(bench: Bench) -> None:
    def measure(folder: Path, job: str, workers: int, rate: float) -> dict[str, float]:
        worker = sys.executable, "-m", __name__, job, 3 * bench.rounds
        command = networks.linked(workers, rate, *worker)
        return json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))

    gains, prices = [], []
    with fresh.emulating(GPUS):
        for library, folder in libraries(bench.beside):
            alone = measure(folder, "speeds", 1, RATE)
            for workers in 2, 4:
                own = measure(folder, "speeds", workers, RATE)
                limit = workers / (1 + 2 * (workers - 1) / workers * SIZE / RATE / STRETCHED)
                ratios = (workers * alone[name] / own[name] for name in PLACES)
                gains.append([library, workers, limit, *ratios, own["sent"] / SIZE])
            own = measure(folder, "costs", 2, 0)
            prices.append([library, 1e3 * own["seconds"], own["spare"]])
    bench.say(f"Speed-up over one worker, on links of {RATE / 1e6:.1f} MB/s. Each has {GPUS} GPUs.")
    bench.table(["", "Workers", "Limit with no overlap", *PLACES, "Sent ÷ the model's size"], gains)
    bench.say("What each of two workers spends, on links with no limit.")
    bench.table(["", "CPU ms for a sum of 4 MB", "A call's spare memory ÷ the state"], prices)


if __name__ == "__main__":
    found = {"speeds": speeds, "costs": costs}[sys.argv[1]](int(sys.argv[2]))
    if not replicate.join_cluster().index:
        print(json.dumps(found))
