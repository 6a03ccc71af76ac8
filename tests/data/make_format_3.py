"""Wrote `format_3/`, at commit e7b5b21 and on two GPUs. Never write it again."""

import pickle
from pathlib import Path

from tests.data.make_format_1 import compiled, fit
from tests.data.make_mid_epoch_backup import callbacks
from tests.resuming import Terminate

if __name__ == "__main__":
    (folder := Path(__file__).with_name("format_3")).mkdir()
    model = compiled(gpus=2, weights_device="auto")
    fit(model, 2)
    (folder / "parallel.pickle").write_bytes(pickle.dumps(model))
    fit(compiled(gpus=2), 3, *callbacks(folder / "backup"), Terminate("on_train_batch_end", 3))
