"""What a suite is given: its settings, and a place for its results."""

import dataclasses
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil


@dataclasses.dataclass
class Bench:
    kind: str  # of device: a key of `fakegpu.KINDS`
    devices: list[str]
    counts: list[int]
    models: list[str]
    rounds: int
    stem: Path
    beside: str | None = None  # a commit of the library, to measure in the same run

    def __post_init__(self) -> None:
        self.stem.with_suffix(".md").write_text("")

    def chosen(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: named[name] for name in named if name in (self.models or named)}

    def say(self, text: str) -> None:
        print(text, end="\n\n", flush=True)
        with self.stem.with_suffix(".md").open("a") as file:
            print(text, end="\n\n", file=file)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        lines = [header, ["---"] * len(header), *rows]
        self.say("\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines))


def _cell(value: Any) -> str:
    return "fails" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6
