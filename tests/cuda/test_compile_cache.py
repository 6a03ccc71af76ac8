"""Each program is compiled once for all the GPUs, and kept for the next process."""

import re

import pytest

from tests import nullcuda

# XLA dumps each program that it compiles, and none that it loads.
PROGRAM = """
import pathlib, shutil, sys, keras, numpy as np, replicate, tensorflow as tf
tf.identity(1.0)  # TensorFlow has read its flags by now.
parallel = replicate.to_multi_gpu(keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)]), 3)
parallel.compile("sgd", "mse")
parallel.train_on_batch(np.ones((6, 8)), np.ones((6, 8)))
print(len(list(pathlib.Path(sys.argv[1]).glob("*subgraph*before_optimizations.txt"))))
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def compilations(tmp_path, cache):
    def run(program=PROGRAM, **settings):
        dumps = tmp_path / "dumps"
        usual = {"XLA_FLAGS": f"--xla_dump_to={dumps}", "REPLICATE_CACHE_DIR": str(cache)}
        return int(nullcuda.run("-c", program, dumps, **usual | settings))

    return run


@pytest.mark.slow
def test_one_compilation_serves_three_gpus_and_the_next_process(compilations):
    assert compilations() == 1
    assert compilations() == 0


@pytest.mark.slow
def test_the_gpus_share_their_programs_where_the_next_batch_is_sent_ahead(compilations):
    fit = (
        "parallel.fit(np.ones((6 * 2**16, 8), 'f'), np.ones((6 * 2**16, 8)), 3 * 2**16, verbose=0)"
    )
    program = re.sub("parallel.train_on_batch.*", fit, PROGRAM)
    assert 3 * compilations(program) == compilations(program, REPLICATE_DISABLE="compile_cache")


@pytest.mark.slow
def test_a_script_that_is_edited_finds_its_programs_and_another_card_does_not(compilations):
    assert compilations() == 1
    assert compilations(f"\n\n{PROGRAM}") == 0
    assert compilations(NULLCUDA_CARD="T4") == 1


@pytest.mark.slow
def test_a_damaged_entry_or_a_folder_that_cannot_be_made_costs_only_time(compilations, cache):
    compilations()
    for entry in cache.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert compilations() == 1
    assert compilations(REPLICATE_CACHE_DIR=str(entry / "within_a_file")) == 1


@pytest.mark.slow
def test_the_users_own_cache_wins_and_the_switch_turns_ours_off(compilations, cache, tmp_path):
    own = tmp_path / "own"
    assert compilations(TF_XLA_FLAGS=f"--tf_xla_persistent_cache_directory={own}") == 1
    assert compilations(REPLICATE_DISABLE="compile_cache") == 3
    assert list(own.iterdir()) and not cache.exists()
