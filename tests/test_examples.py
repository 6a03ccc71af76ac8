"""Each example runs, briefly, and leaves a checkpoint that plain Keras opens."""

import os
import subprocess
import sys

import keras
import pytest

from tests.rig import ROOT, slow


@pytest.mark.parametrize("name", ["digits", slow("char_lstm"), slow("pipeline")])
def test_example(name, tmp_path):
    options = ["--gpus", "2", "--epochs", "1", "--output", tmp_path]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / f"{name}.py", *options],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert "2 simulated" in printed
    (checkpoint,) = tmp_path.glob("*.keras")
    assert keras.saving.load_model(checkpoint).optimizer.iterations > 0
