"""Run Python on null CUDA: python -m tests.nullcuda -m pytest tests/cuda"""

import os
import sys

from tests import nullcuda

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], nullcuda.environment())
