"""The docstrings' examples and the manual's first script run, and its links lead somewhere."""

import re

import pytest

from tests.rig import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_first_script_and_then_the_docstrings(tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)[1]
    docstrings = """
import doctest, dask.array as da, replicate.dask
runner = doctest.DocTestRunner()
for package in replicate, replicate.dask:
    for name in set(package.__all__) - {"simulate_gpus", "join_cluster"}:  # these must come first
        for test in doctest.DocTestFinder().find(getattr(package, name), globs=dict(globals())):
            runner.run(test)
assert runner.tries > 10 and not runner.failures
"""
    assert "Epoch 2/2" in run_python(script + docstrings, cwd=tmp_path).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
