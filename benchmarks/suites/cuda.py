"""Real models on null CUDA: the simulated step, the host's CPU time, and the start-up.

Each run has a process of its own: python -m tests.nullcuda -m benchmarks.suites.cuda BERT Spread 2
"""

import contextlib
import functools
import json
import operator
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

from benchmarks import peers
from benchmarks.report import Bench
from benchmarks.workloads import FULL_SIZE
from tests import nullcuda

# These round figures are assumed: A100s on PCIe, with two GPUs on each switch.
A100 = nullcuda.DRIVER._replace(
    flops=100e12, memory=1.3e12, link=12e9, latency=3e-6, gpus_on_a_switch=2
)
WITH_BATCH_NORM = ["ResNet-50"]  # Mirrored takes each slice by itself.
POLICY = "mixed_bfloat16"  # It suits an A100, and spares Mirrored the conditionals of loss scaling.
SLOWDOWN = 20  # for each GPU, so that a small host keeps up with the simulation
_MOVED = 2**16  # A longer copy moves no data, as a GPU's own engine would do that.
_PACK = 2**25  # bytes
_THREADS = 32
_WARM_UP, _TIMED = 2, 8  # steps
_ATTEMPTS, _STOLEN = 8, 0.03


@contextlib.contextmanager
def mirrored_at_best(build: peers.Build, devices: list[str]) -> Iterator[keras.Model]:
    """Keras leaves XLA off under a strategy, and sums all the gradients in one pack."""
    with peers.mirrored(build, devices) as model:
        model.call = tf.function(model.call, jit_compile=True)
        yield model
        inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        inner._all_reduce_sum_gradients = _summed_in_packs


def _summed_in_packs(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=_PACK)
    gradients, weights = zip(*pairs, strict=True)
    sums = tf.distribute.get_replica_context().all_reduce("SUM", list(gradients), options)
    return list(zip(sums, weights, strict=True))


ENTRANTS = {
    "Plain": peers.one_device,
    "Mirrored": peers.mirrored,
    "Mirrored at its best": mirrored_at_best,
    "CPU": peers.ours,
    "Spread": functools.partial(peers.ours, weights_device="spread"),
    "Spread, by slice": functools.partial(
        peers.ours, weights_device="spread", sync_batch_norm=False
    ),
}


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)  # ptxas
    return time.process_time() + children.ru_utime + children.ru_stime


def copies(action: Callable[[], object]) -> int:
    return sum(call.kind in ("h2d", "d2h", "peer", "nccl") for call in nullcuda.watch(action))


def undisturbed(timing: Callable[[], float]) -> float:
    """Time again while a hypervisor lends the cores to others, and keep the quietest attempt."""
    attempts = []
    for _ in range(_ATTEMPTS):
        psutil.cpu_times_percent()  # The next call counts from here.
        found = timing()
        stolen = psutil.cpu_times_percent().steal / 100
        if stolen <= _STOLEN:
            return found
        attempts.append((stolen, found))
    return min(attempts)[1]


def measure(name: str, entrant: str, gpus: int, only_start: bool) -> dict[str, float]:
    # A thread waits while its GPU's queue is full, so a small host's few would serialise the GPUs.
    tf.config.threading.set_inter_op_parallelism_threads(_THREADS)
    keras.config.set_dtype_policy(POLICY)
    nullcuda.configure(nullcuda.DRIVER, _MOVED)
    workload = FULL_SIZE[name]
    model = peers.compiled(ENTRANTS[entrant], workload.build, [f"GPU:{i}" for i in range(gpus)])
    batch = keras.tree.map_structure(lambda rows: rows.repeat(gpus, 0), workload.batch(model))
    with tf.device(peers.HOST):
        data = tf.data.Dataset.from_tensors(batch).repeat()

    def steps(count: int, clock: Callable[[], float]) -> np.ndarray:
        ticks, tick = [], keras.callbacks.Callback()
        tick.on_train_batch_begin = lambda batch, logs: ticks.append(clock())
        model.fit(data, steps_per_epoch=count + 1, shuffle=False, verbose=0, callbacks=[tick])
        return np.diff(ticks)

    def step_ms(clock: Callable[[], float]) -> float:
        count = _WARM_UP + _TIMED
        return 1e3 * undisturbed(lambda: statistics.median(steps(count, clock)[_WARM_UP:]))

    found = {"start": steps(1, cpu_seconds)[0]}
    if not only_start:
        found["host"] = step_ms(time.process_time)
        few, more = (copies(functools.partial(steps, count, time.time)) for count in (1, 3))
        found["copies"] = (more - few) // 2
        slowdown = SLOWDOWN * gpus
        nullcuda.configure(A100.slowed(slowdown), _MOVED)
        found["step"] = step_ms(time.perf_counter) / slowdown
    return found


def in_own_process(cache: str, *arguments: object) -> dict[str, float]:
    printed = nullcuda.run(
        *("-m", __spec__.name, *arguments),
        NULLCUDA_COUNT=str(arguments[2]),
        NULLCUDA_MEMORY_MB="12000",
        REPLICATE_CACHE_DIR=cache,
        # Products then go to cuBLAS, whose arithmetic null CUDA can count.
        XLA_FLAGS="--xla_gpu_enable_triton_gemm=false",
    )
    return json.loads(printed.splitlines()[-1])


def run(bench: Bench) -> None:
    header = ["", "Speed-up", "Step, ms", "Copies", "Host's CPU, ms", "First step, CPU s", "Rerun"]
    figures = operator.itemgetter("step", "copies", "host", "start")
    for name in bench.chosen(FULL_SIZE):
        one = in_own_process("", name, "Plain", 1)
        rows = [["Plain Keras, 1 GPU", 1.0, *figures(one), ""]]
        for gpus in sorted({2, 8} & set(bench.counts)):
            for entrant in list(ENTRANTS)[1 : None if name in WITH_BATCH_NORM else -1]:
                with tempfile.TemporaryDirectory() as cache:
                    run_once = functools.partial(in_own_process, cache, name, entrant, gpus)
                    own, again = run_once(), "" if "Mirrored" in entrant else run_once("start")
                gain, label = gpus * one["step"] / own["step"], f"{entrant}, {gpus} GPUs"
                rows.append([label, gain, *figures(own), again and again["start"]])
        bench.say(f"{name} under `{POLICY}`. A step's time is a simulation.")
        bench.table(header, rows)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), bool(sys.argv[4:]))))
