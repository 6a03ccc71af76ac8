"""The examples in the manual and in the docstrings run. `make docs` checks the links."""

import os
import subprocess
import sys

import pytest

from benchmarks.networks import can_isolate, isolated
from tests import manual
from tests.rig import ROOT

PAGES = [
    str(path.relative_to(ROOT))
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if manual.examples_of(path)
]
# These have tests of their own. The first runs before every other page.
APART = "docs/getting_started.md", "docs/dask.md", "docs/keras_hub.md"


def assert_run(folder, *pages, wrap=lambda *command: command):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = wrap(sys.executable, "-m", "tests.manual", *pages)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert all(f"Ran {page}." in done.stdout for page in (APART[0], *pages))
    return done


def test_the_first_script_and_the_readme(tmp_path):
    printed = assert_run(tmp_path, "README.md").stdout
    assert "Epoch 2/2" in printed and "The replicas match one device." in printed


@pytest.mark.slow
def test_the_other_pages_and_the_docstrings(tmp_path):
    pages = [page for page in PAGES if page not in APART]
    assert len(pages) > 8
    assert_run(tmp_path, *pages, "docstrings")


@pytest.mark.slow
@pytest.mark.skipif(not can_isolate(), reason="needs `unshare -rn`")
def test_the_page_on_dask(tmp_path):
    assert_run(tmp_path, "docs/dask.md", wrap=isolated)


def test_the_page_on_keras_hub(tmp_path):
    pytest.importorskip("keras_hub", reason="run by `make test-hub`")
    done = assert_run(tmp_path, "docs/keras_hub.md")
    assert (tmp_path / "tuned/config.json").exists()
    assert "ReplicateWarning: Layer" not in done.stderr
