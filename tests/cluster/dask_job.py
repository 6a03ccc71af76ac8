"""Train over a LocalCluster, once well and once badly, and write down what happened."""

import json
import os
import sys
from pathlib import Path

import dask.array as da
import distributed
import keras
import numpy as np
import psutil

import replicate.dask


class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def model_fn():
    model = keras.Sequential([keras.Input((8,)), Doubled(), keras.layers.Dense(3)])
    model.compile("adam", own_loss)
    return model


def own_loss(y, predicted):
    return keras.ops.mean(abs(y - predicted), -1)


def broken_on_one_worker():
    if json.loads(os.environ["TF_CONFIG"])["task"]["index"]:
        raise KeyError("no such column")
    return model_fn()


def main():
    random = np.random.default_rng(0)
    x, y = (da.from_array(random.normal(size=(50, n)), chunks=12) for n in (8, 3))
    stream, found = {"batch_size": 10, "seed": 3}, {}
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.Client(n_workers=2, set_as_default=False, **options) as client:
        template, history = replicate.dask.fit(
            client, model_fn, client.persist(x), y, epochs=2, validation_data=(x, y), **stream
        )
        try:
            replicate.dask.fit(client, broken_on_one_worker, x, y)
        except RuntimeError as error:
            found["error"] = str(error)
        found["left"] = list(client.run(lambda: len(psutil.Process().children())).values())
    keras.utils.set_random_seed(3)
    plain, validation = model_fn(), replicate.dask.dataset(x, y, batch_size=10, shuffle=False)
    want = plain.fit(replicate.dask.dataset(x, y, **stream), epochs=2, validation_data=validation)
    for name, model, record in ("want", plain, want), ("got", template, history):
        state = [v.numpy().tolist() for v in model.weights + model.optimizer.variables]
        found[name] = record.history, state
    Path(sys.argv[1]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
