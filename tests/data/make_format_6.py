"""Wrote `format_6/`, on two GPUs. Never write it again."""

import pickle
from pathlib import Path

import replicate
from tests.data.make_format_1 import model_fn

if __name__ == "__main__":
    (folder := Path(__file__).with_name("format_6")).mkdir()
    parallel = replicate.to_multi_gpu(model_fn, gpus=2, micro_batches="auto", shares=[3, 1])
    (folder / "parallel.pickle").write_bytes(pickle.dumps(parallel))
