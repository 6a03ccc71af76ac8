"""Run the examples of the manual's pages: python -m tests.manual README.md docs/options.md

It writes files into the working folder. Each page starts from the names that "Getting started"
defines, and from those that `context` adds.
"""

import doctest
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import keras

import replicate

ROOT = Path(__file__).parent.parent


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def run(page, names):
    for number, code in enumerate(examples_of(page), 1):
        exec(compile(code, f"example {number} of {page}", "exec"), names)
    print(f"Ran {page}.")
    return names


def context(page, names):
    """What the page takes its reader to have already."""
    if page == "docs/own_code.md":
        sys.path.append(str(ROOT / "examples"))
        from gan import GAN

        return {"GAN": GAN, "images": names["np"].random.rand(256, 64)}
    if page == "docs/checkpoints.md":
        from tests.saving.test_checkpoints import old_template

        shutil.copy(ROOT / "tests/data/old_parallel.h5", ".")
        return {"old_model_fn": old_template}
    if page == "docs/dask.md":
        return on_dask(names)
    if page == "docs/keras_hub.md":
        import keras_hub

        from tests import hub_models

        tiny = hub_models.causal_with_a_tokenizer
        mock.patch.object(keras_hub.models.CausalLM, "from_preset", lambda name: tiny()).start()
        return {"texts": hub_models.TEXTS}
    return {}


def on_dask(names):
    import dask.array as da
    import distributed

    import replicate.dask  # noqa: F401

    def model_fn():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    client = distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None)
    data = {name: da.from_array(names[name], 512) for name in "xy"}
    return data | {"client": client, "model": model_fn(), "model_fn": model_fn}


def run_docstrings(names):
    import dask.array as da

    import replicate.dask

    runner, first = doctest.DocTestRunner(), {"simulate_gpus", "join_cluster"}
    for package in replicate, replicate.dask:
        for name in set(package.__all__) - first:  # Those two must come before any tensor.
            function = getattr(package, name)
            for test in doctest.DocTestFinder().find(function, globs=names | {"da": da}):
                runner.run(test)
    assert runner.tries > 10 and not runner.failures
    print("Ran docstrings.")


if __name__ == "__main__":
    start = run("docs/getting_started.md", {"replicate": replicate})
    for page in sys.argv[1:]:
        run_docstrings(start) if page == "docstrings" else run(page, start | context(page, start))
