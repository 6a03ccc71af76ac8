"""The memory of `replicate.dask`. Run as a script, this streams that many chunks."""

import subprocess
import sys

import dask.array as da
import distributed
import keras

import replicate.dask
from benchmarks.report import Bench, resident_megabytes
from benchmarks.workloads import classifier, mlp

CHUNK = 4000, 1000  # 16 MB


def stream(chunks: int) -> float:
    """The most that the process grows in an epoch."""
    model = classifier(CHUNK[1:])
    model.compile("sgd", "sparse_categorical_crossentropy")
    x = da.random.default_rng(0).random((chunks * CHUNK[0], CHUNK[1]), "float32", chunks=CHUNK)
    model.train_on_batch(x[:500].compute(), keras.ops.zeros(500))
    sizes = [resident_megabytes()]

    def note(batch: int, logs: dict) -> None:
        if batch % 7 == 0:
            sizes.append(resident_megabytes())

    data = replicate.dask.dataset(x, da.zeros(len(x)), batch_size=500)
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    model.fit(data, callbacks=[watcher], shuffle=False, verbose=0)
    return max(sizes) - sizes[0]


def worker_growth() -> float:
    model, x, sizes = mlp(), da.ones((2000, 784), chunks=(250, -1)), []
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        for _ in range(23):
            model.set_weights([weight * 0.99 for weight in model.get_weights()])
            replicate.dask.predict(model, x).compute()
            sizes += client.run(resident_megabytes).values()
    return sizes[-1] - sizes[2]


def run(bench: Bench) -> None:
    rows = []
    for chunks in 20, 200:
        command = [sys.executable, "-m", __name__, str(chunks)]
        rows.append(
            [16 * chunks, float(subprocess.check_output(command, stderr=subprocess.DEVNULL))]
        )
    bench.table(["Streamed in chunks of 16 MB, MB", "Peak growth, MB"], rows)
    bench.say(
        f"A worker, over 20 rounds of new weights of 23 MB, grew by {worker_growth():.0f} MB."
    )


if __name__ == "__main__":
    print(stream(int(sys.argv[1])))
