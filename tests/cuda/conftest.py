import pytest

from tests import nullcuda


@pytest.fixture(autouse=True)
def instant_gpus():
    nullcuda.configure(copy_limit=65536)
