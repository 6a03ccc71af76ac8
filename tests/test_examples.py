"""Each example runs, briefly, and leaves a checkpoint that plain Keras opens."""

import os
import subprocess
import sys

import keras
import pytest
from matplotlib.image import imread

from benchmarks.networks import can_isolate, isolated
from benchmarks.suites import race
from benchmarks.workloads import Workload, classifier
from tests.rig import DEVICES, ROOT, needs_emulation, run_python, slow


def printed_by(*command, **environment):
    environment = {**os.environ, "FAKEGPU_COUNT": "4", **environment}
    options = {"cwd": ROOT, "env": environment, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.check_output(command, **options)


@pytest.mark.parametrize(
    "name", [slow("char_lstm"), slow("pipeline"), slow("recommender"), slow("seq2seq")]
)
def test_example(name, tmp_path):
    printed_by(sys.executable, f"examples/{name}.py", "--epochs", "1", "--output", tmp_path)
    (checkpoint,) = tmp_path.glob("*.keras")
    assert keras.saving.load_model(checkpoint).optimizer.iterations > 0


@pytest.mark.slow
def test_transfer_learning_chooses_its_settings_and_profiles_itself(tmp_path):
    options = "--gpus", "2", "--epochs", "1", "--weights", "random", "--output", tmp_path
    printed = printed_by(sys.executable, "examples/transfer_learning.py", *options)
    assert printed.count('"auto" chose') == 2 and "Most likely to help" in printed
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations == 24


@pytest.mark.slow
def test_the_gan_writes_its_samples(tmp_path):
    printed_by(sys.executable, "examples/gan.py", "--epochs", "1", "--output", tmp_path)
    assert imread(tmp_path / "samples.png")[..., 0].std() > 0.01


@pytest.mark.slow
@pytest.mark.skipif(not can_isolate(), reason="needs `unshare -rn`")
def test_dask_example():
    command = isolated(sys.executable, "examples/dask_digits.py", "--epochs", "1")
    assert "Held-out accuracy" in printed_by(*command)


def test_without_gpus_the_first_screen_is_ours(tmp_path):
    options = "--gpus", "2", "--epochs", "1", "--output", tmp_path
    printed = printed_by(sys.executable, "examples/digits.py", *options, CUDA_VISIBLE_DEVICES="")
    assert printed.startswith("Found 0 GPUs, so running on 2 simulated ones.\nModel:")
    assert "Reloaded in plain Keras" in printed


@needs_emulation
@pytest.mark.parametrize(("epochs", "least"), [(2, 50), slow(15, 97)])
def test_the_demo_convolves_on_every_gpu_and_never_on_the_host(epochs, least, tmp_path):
    code = """
        import sys
        sys.path.insert(0, "examples")
        import digits
        from tests import fakegpu
        _, kernels = fakegpu.watch(digits.main)
        # A convolution is a kernel of its own, or else is inside XLA.
        print(sorted({device for device, op in kernels if "Conv" in op or op == "XLA"}))
    """
    arguments = "--epochs", epochs, "--output", tmp_path
    lines = run_python(code, *arguments, CUDA_VISIBLE_DEVICES="0,1,2,3").stdout.splitlines()
    assert lines[-1] == str([f"GPU:{i}" for i in range(4)])
    (reloaded,) = (line for line in lines if line.startswith("Reloaded"))
    assert float(reloaded.split()[-1].strip("%")) >= least


@pytest.mark.slow
def test_the_race_for_real_gpus_runs():
    small = Workload(lambda: classifier((8,), keras.layers.Dense(8)), 4)
    gains = race.on_hardware(DEVICES[:2], {"small": small}, rounds=1)
    assert all(gains[method]["small"].keys() == race.ENTRANTS.keys() for method in race.METHODS)
