"""The examples' own models, against MirroredStrategy."""

import importlib
import sys
from pathlib import Path

from benchmarks.report import Bench
from benchmarks.suites.steps import measure, ratios
from benchmarks.workloads import Workload


def run(bench: Bench) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    rows = []
    for name in "digits", "char_lstm", "seq2seq":
        example = importlib.import_module(name)
        workload = Workload(example.model_fn, example.BATCH_SIZE, vocabulary=20)
        found = measure(workload, bench.devices[:4], 2 * bench.rounds, ["replicate", "Mirrored"])
        rows.append([name, 1000 * found["fit"]["replicate"], *ratios(found["fit"], ["Mirrored"])])
    bench.table(["Example", "ms a step", "÷ Mirrored"], rows)
