"""Which of the tests' models each tool trains as one device does."""

from typing import Any

import keras

from benchmarks import peers
from benchmarks.report import Bench
from tests.models import CASES, Case
from tests.rig import assert_close, seeded

TOOLS = "replicate", "Mirrored", "CentralStorage"


def trained(case: Case, peer: Any, devices: list[str]) -> Any:
    """On two batches of ten rows, which two devices share evenly."""
    x, y, sample_weight = case.batch(0, 20)
    with peer(seeded(case.build), devices) as model:
        case.compile(model)
    history = model.fit(x, y, 10, sample_weight=sample_weight, shuffle=False, verbose=0).history
    return model.get_weights(), history


def verdict(case: Case, want: Any, tool: str, devices: list[str]) -> str:
    try:
        got = trained(case, peers.PEERS[tool], devices)
    except Exception as error:
        return f"fails ({type(error).__name__})"
    for name, a, b in zip(("weights", "logs"), want, got, strict=True):
        try:
            assert_close(a, b, max(case.tolerance, 1e-4))
        except (AssertionError, ValueError):
            return f"other {name}"
    return "same"


def run(bench: Bench) -> None:
    rows = []
    for name, case in bench.chosen(CASES).items():
        want = trained(case, peers.one_device, [])
        rows.append([name, *(verdict(case, want, tool, bench.devices[:2]) for tool in TOOLS)])
        keras.utils.clear_session()
    bench.table(["Model", *TOOLS], rows)
