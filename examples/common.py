"""What the examples share: their command line, and their choice of devices."""

import argparse
from pathlib import Path
from typing import Any

import tensorflow as tf

import replicate


def start(
    description: str | None, name: str, epochs: int, **more: tuple[Any, str]
) -> argparse.Namespace:
    """Parse the arguments, and simulate GPUs if there are too few real ones.

    `more` has the default and the help text of each option that is the example's own.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gpus", type=int, help="default: all, or 4 simulated ones")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--output", type=Path, default=Path("runs", name))
    for option, (default, text) in more.items():
        parser.add_argument(f"--{option}", type=type(default), default=default, help=text)
    arguments = parser.parse_args()

    present = len(tf.config.list_physical_devices("GPU"))
    arguments.gpus = arguments.gpus or present or 4
    if arguments.gpus > present:
        replicate.simulate_gpus(arguments.gpus)
        print(f"Found {present} GPUs, so running on {arguments.gpus} simulated ones.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments
