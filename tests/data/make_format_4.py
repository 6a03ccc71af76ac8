"""Wrote `format_4/`, at commit a17c0f2 and on two GPUs. Never write it again."""

import pickle
from pathlib import Path

import replicate
from tests.data.make_format_1 import compiled, fit, model_fn
from tests.data.make_mid_epoch_backup import callbacks
from tests.resuming import Terminate

if __name__ == "__main__":
    (folder := Path(__file__).with_name("format_4")).mkdir()
    (folder / "parallel.pickle").write_bytes(pickle.dumps(replicate.to_multi_gpu(model_fn, gpus=2)))
    fit(compiled(gpus=2), 3, *callbacks(folder / "backup"), Terminate("on_train_batch_end", 3))
