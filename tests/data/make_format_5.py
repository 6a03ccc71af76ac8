"""Wrote `format_5/`, at commit 93e0f06 and on two GPUs. Never write it again."""

import pickle
from pathlib import Path

import replicate
from tests.data.make_format_1 import model_fn

if __name__ == "__main__":
    (folder := Path(__file__).with_name("format_5")).mkdir()
    parallel = replicate.to_multi_gpu(model_fn, gpus=2, weights_device="auto", micro_batches=2)
    (folder / "parallel.pickle").write_bytes(pickle.dumps(parallel))
