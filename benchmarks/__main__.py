"""Run the benchmark's suites, on real GPUs if there are two or more, else on logical devices."""

import argparse
import importlib
import os
from pathlib import Path

import tensorflow as tf

from benchmarks import fresh
from benchmarks.report import Bench
from replicate.util.devices import choose
from tests import fakegpu

SUITES = (
    "cuda race overlap memory steps examples traffic growth stages cluster scaling language_model "
    "streaming compatibility unequal estimates"
).split()
ALWAYS_EMULATED = "cluster language_model memory overlap scaling unequal".split()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {SUITES}; default: all")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--models", nargs="+", default=[], help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each peer takes")
    parser.add_argument("--beside", metavar="COMMIT", help="`cluster` also measures this commit")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    given = parser.parse_args()
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"Expected suites among {SUITES}. Received: {sorted(unknown)}")
    gpus = tf.config.list_physical_devices("GPU")
    kind = os.environ.get(fakegpu.CHOICE, "real") if len(gpus) > 1 else "logical"
    fresh.prepare(simulated=max(8, *given.devices) if len(gpus) < 2 else 0)
    devices = choose(None, None)
    counts = [count for count in given.devices if count <= len(devices)]
    given.output.mkdir(parents=True, exist_ok=True)
    for name in given.suites or SUITES:
        stem = given.output / name
        bench = Bench(kind, devices, counts, given.models, given.rounds, stem, given.beside)
        is_emulated = name in ALWAYS_EMULATED or (name == "race" and kind != "real")
        used = "null" if name in ("cuda", "estimates") else "emulated" if is_emulated else kind
        bench.say(f"## {name}, on {fakegpu.KINDS[used]}")
        importlib.import_module(f"benchmarks.suites.{name}").run(bench)


if __name__ == "__main__":
    main()
