import gc
import os
import secrets
import tempfile
import time
import zlib

import pytest

from tests import fakegpu

START, TIME_IS_UP = time.monotonic(), "the time is up"
os.environ.setdefault("FAKEGPU_COUNT", "8")
# Tests compile many small programs for the CPU, and run each a few times.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
KIND = fakegpu.choose()
# The tests in `cuda` need null CUDA, which computes nothing, and so suits no others.
collect_ignore = [] if KIND == "null" else ["cuda"]
if "REPLICATE_CACHE_DIR" not in os.environ:
    CACHE = tempfile.TemporaryDirectory()
    os.environ["REPLICATE_CACHE_DIR"] = CACHE.name
os.environ.setdefault("REPLICATE_SECRET", secrets.token_hex())  # Or one is made in the home folder.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras  # noqa: E402  (TensorFlow finds its devices as it loads)

from replicate._compat import tf_devices  # noqa: E402
from replicate.lowering import chunks  # noqa: E402
from tests import rig  # noqa: E402

rig.make_devices()
# Tracing makes many objects, and each full collection would walk all of TensorFlow's too.
gc.freeze()
gc.set_threshold(50_000)


def pytest_addoption(parser):
    text = "run what `make test` leaves out, and start no test after SECONDS"
    parser.addoption("--rest-for", type=float, metavar="SECONDS", help=text)
    text = "begin those at a test that this text chooses, so that each commit leaves out others"
    parser.addoption("--rotate-by", default="", metavar="COMMIT", help=text)


def pytest_collection_modifyitems(config, items):
    if config.getoption("rest_for") is not None:
        quick = set((rig.ROOT / "tests/quick.txt").read_text().splitlines())

        def is_quick(item):
            name = item.nodeid.partition("@")[0]  # xdist adds the name of a test's group.
            is_listed = quick & {name, name.partition("[")[0], name.partition("::")[0]}
            return is_listed and f"--deselect={name}" not in quick

        rest = [item for item in items if not is_quick(item)]
        first = zlib.crc32(config.getoption("rotate_by").encode()) % (len(rest) or 1)
        items[:] = rest[first:] + rest[:first]


def pytest_runtest_setup(item):
    seconds = item.config.getoption("rest_for")
    if seconds is not None and time.monotonic() - START > seconds:
        pytest.skip(TIME_IS_UP)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Ran on {fakegpu.KINDS[KIND]}, with {rig.VERSIONS}.")
    skipped = terminalreporter.stats.get("skipped", [])
    if left_out := sum(TIME_IS_UP in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"{left_out} tests were left out, because {TIME_IS_UP}.")


@pytest.fixture(autouse=True)
def default_policy():
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def no_role(monkeypatch):
    """A test may make this process an evaluator, or a task of `srun`."""
    monkeypatch.setattr("replicate.saving.file_claims._role", [])


@pytest.fixture
def chunked(monkeypatch):
    """GPUs that are said to have 512 KB. It lists the ops' types for each loop over chunks."""
    limits = dict.fromkeys(tf_devices.memory_limits(), 2**19)
    found, usual = [], chunks.ChunkedRegion.replace

    def replace(self, *arguments):
        op, loop = usual(self, *arguments)
        found.append({each.type for each in loop.stands_for})
        return op, loop

    monkeypatch.setattr(tf_devices, "memory_limits", lambda: limits)
    monkeypatch.setattr(chunks.ChunkedRegion, "replace", replace)
    return found
