"""NVIDIA GPUs that do no arithmetic, and log all that the stock TensorFlow asks of them.

`docs/testing.md` describes them. This module must not import TensorFlow as it loads.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests import fakegpu

HERE = Path(__file__).parent
_LIBRARIES = """
    cuda.so.1 cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 cusolver.so.11
    cusparse.so.12 nccl.so.2 nvidia-ml.so.1
""".split()
PAGEABLE = "pageable"  # A copy has this name if the host's memory is not pinned.


class Call(NamedTuple):
    time: float
    thread: int
    kind: str  # such as kernel, h2d, d2h, peer, sync, module, graph_edit or mark
    device: int
    stream: int
    peer: int  # a copy's target, or a negative number for the host
    event: int
    bytes: int
    flops: float
    start: float  # on the GPU
    end: float
    name: str
    op: str  # TensorFlow's


class Speeds(NamedTuple):
    """Rates are for a second, and a rate of zero takes no time."""

    flops: float = 0
    memory: float = 0  # bytes within a GPU
    link: float = 0  # bytes over PCIe, each way
    nvlink: float = 0  # bytes out of each GPU, and in. With none, copies between GPUs take PCIe.
    latency: float = 0  # seconds that each kernel and copy takes more
    copy_call: float = 0  # seconds of the host's, in the driver, for each copy
    launch_call: float = 0  # and for each kernel
    gpus_on_a_switch: int = 1  # They share one link to the host.

    def slowed(self, factor):
        rates, delays = self[:4], self[4:7]
        return Speeds(*(r / factor for r in rates), *(d * factor for d in delays), self[7])


DRIVER = Speeds(copy_call=10e-6, launch_call=4e-6)


def _home(package):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


def _build():
    sources = sorted(HERE.glob("*.cc"))
    text = b"".join(path.read_bytes() for path in [*sources, HERE / "null.h"])
    key = hashlib.sha1(text + importlib.metadata.version("tensorflow").encode()).hexdigest()
    folder = HERE.parents[1] / "build" / f"nullcuda-{key[:12]}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        external = _home("tensorflow") / "include/external"
        headers = [f"-I{external}/cuda_{name}/include" for name in ("cudart", "nvcc", "cudnn")]
        flags = "-std=c++17 -O1 -w -fPIC -shared -pthread -fvisibility=hidden".split()
        links = "-Wl,-Bsymbolic,-z,nodelete", "-o", draft / "libnull.so"
        subprocess.run(["g++", *flags, *headers, *sources, *links], check=True)
        for name in _LIBRARIES:
            (draft / f"lib{name}").symlink_to("libnull.so")
        try:
            draft.rename(folder)
        except OSError:  # Another process was quicker.
            shutil.rmtree(draft)
    return folder


def environment(**settings):
    """The environment of a process that is to see these GPUs."""
    found = {"NULLCUDA_MEMORY_MB": "2000", "TF_CPP_MIN_LOG_LEVEL": "2"} | dict(os.environ)
    for name in "CUDA_VISIBLE_DEVICES", fakegpu.PLUGIN:
        found.pop(name, None)
    found |= settings
    toolkit = _home("nvidia.cuda_nvcc")  # ptxas and libdevice
    # Tuning would go by timings that mean nothing.
    flags = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    paths = filter(None, [str(_build()), found.get("LD_LIBRARY_PATH")])
    return found | {
        "LD_LIBRARY_PATH": os.pathsep.join(paths),
        "XLA_FLAGS": f"{flags} {found.get('XLA_FLAGS', '')}",
        "TF_CUDNN_USE_AUTOTUNE": "0",
        fakegpu.CHOICE: "null",
    }


def run(*arguments, **settings):
    """Run Python on these GPUs, and give what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**settings),
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.nullcuda_knobs.restype = ctypes.POINTER(ctypes.c_double)
    return library


def configure(speeds=None, copy_limit=float("inf"), flag=1):
    """Set how the GPUs behave from now on.

    Copies above `copy_limit` bytes move no data. Every single byte that is read from a GPU, such as
    a predicate, has the value `flag`.
    """
    for index, value in enumerate((*(speeds or Speeds()), copy_limit, flag)):
        _library().nullcuda_knobs()[index] = value


def mark(name):
    """Put a line of kind "mark" in the log."""
    _library().nullcuda_mark(str(name).encode())


def _annotations(method):
    library = ctypes.CDLL(_home("tensorflow") / "libtensorflow_framework.so.2")
    return library[f"_ZN3tsl8profiler15AnnotationStack{method}"]


def watch(action, ops=True):
    """Run it, and give the calls that it made. To name their `ops` slows the host."""
    importlib.import_module("tensorflow")
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        _annotations("6EnableEb")(ops)
        current_op = _annotations("3GetB5cxx11Ev") if ops else None
        _library().nullcuda_log(os.fsencode(log.name), current_op)
        try:
            action()
        finally:
            _library().nullcuda_log(None, None)
            _annotations("6EnableEb")(False)
        types = list(Call.__annotations__.values())
        rows = (line.rstrip("\n").split("\t", len(types) - 1) for line in log)
        whole = (row for row in rows if len(row) == len(types))
        return [Call(*(kind(text) for kind, text in zip(types, row, strict=True))) for row in whole]
