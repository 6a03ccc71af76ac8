"""Emulated devices of type "GPU", as a plug-in for TensorFlow. `docs/testing.md` describes them.

This module must not import TensorFlow, which looks for plug-ins as it loads.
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
from pathlib import Path

SOURCE = Path(__file__).with_name("fakegpu.cc")
CHOICE = "REPLICATE_TEST_DEVICES"
PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
KINDS = {
    "real": "real GPUs",
    "emulated": "emulated GPUs (no hardware: the CPU does the arithmetic)",
    "null": "null CUDA (no hardware, and no arithmetic)",
    "logical": "logical CPU devices",
}


def choose():
    """Set up this process and its children for the best kind of device to be had, and name it."""
    kind = os.environ.get(CHOICE)
    if kind not in (None, *KINDS):
        raise ValueError(f"Expected {CHOICE} to be one of {list(KINDS)}. Received: {kind!r}")
    if kind is None and shutil.which("nvidia-smi") and _gpus_seen():
        kind = "real"
    if kind in (None, "emulated"):
        try:
            os.environ[PLUGIN], kind = _build(), "emulated"
        except (OSError, subprocess.CalledProcessError) as error:
            if kind:
                raise
            reason = (getattr(error, "stderr", None) or str(error)).strip()[-300:]
            print(f"Emulated GPUs cannot be built here: {reason}", file=sys.stderr)
            kind = "logical"
    if kind == "emulated":  # TensorFlow logs an error whenever it asks CUDA about one of them
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ[CHOICE] = kind
    return kind


def _gpus_seen(**environment):
    code = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
    return int(_run(sys.executable, "-c", code, **environment))


def _run(*command, **environment):
    options = {"env": {**os.environ, **environment}, "capture_output": True, "text": True}
    return subprocess.run(command, check=True, **options).stdout


def _build():
    home = importlib.util.find_spec("tensorflow").submodule_search_locations[0]
    flags = "-std=c++17 -O1 -w -fPIC -shared -DNDEBUG -DEIGEN_MAX_ALIGN_BYTES=64".split()
    flags.append("-DSTRIP_LOG")  # TensorFlow 2.20 lacks a function that its headers log with.
    settings = " ".join([importlib.metadata.version("tensorflow"), *flags])
    key = hashlib.sha1(SOURCE.read_bytes() + settings.encode())
    library = SOURCE.parents[2] / "build" / f"fakegpu-{key.hexdigest()[:12]}.so"
    if not library.exists():
        print("Building the emulated GPUs. This takes a minute, once.", file=sys.stderr)
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        links = f"-L{home}", "-l:libtensorflow_framework.so.2", "-l:libtensorflow_cc.so.2"
        _run("g++", *flags, f"-I{home}/include", SOURCE, *links, "-o", draft)
        _gpus_seen(**{PLUGIN: str(draft)})  # fails if TensorFlow cannot load it
        draft.rename(library)
    return str(library)


@functools.cache
def _library():
    importlib.import_module("tensorflow")
    library = ctypes.CDLL(os.environ[PLUGIN])
    library.fakegpu_take_counts.restype = library.fakegpu_log_bookings.restype = ctypes.c_char_p
    return library


def set_speeds(
    matmul=0,
    host_matmul=0,
    memory=0,
    host_memory=0,
    link=0,
    peer=0,
    launch=0,
    enqueue=0,
    latency=0,
    row=0,
):
    """Seconds for one MatMul of any size, and for one byte. With no arguments nothing waits.

    A thread takes `launch` seconds to queue a kernel or a copy, and `enqueue` times a kernel's
    own duration. It hears of a copy's end `latency` seconds late. A GPU's MatMul takes `row`
    seconds more for each of its rows.
    """
    speeds = matmul, host_matmul, memory, host_memory, link, peer, launch, enqueue, latency, row
    _library().fakegpu_set_speeds((ctypes.c_double * len(speeds))(*speeds))


def timeline(action):
    """When each device, and each direction of a link, was busy: [("GPU:0", start, stop)]."""
    _library().fakegpu_log_bookings(True)
    action()
    lines = (
        line.split("\t") for line in _library().fakegpu_log_bookings(False).decode().splitlines()
    )
    return [(port, float(start), float(stop)) for port, start, stop in lines]


def watch(action):
    """The bytes that it copies, {"host>GPU:0": n}, and its kernels, {("GPU:0", "MatMul"): n}.

    The kernel "matmuls" stands for all kinds of them, those inside XLA too.
    """
    set_speeds(1e-9)  # only timed MatMuls are counted
    _library().fakegpu_take_counts()
    try:
        action()
    finally:
        set_speeds()
    copies, kernels = {}, {}
    for line in _library().fakegpu_take_counts().decode().splitlines():
        key, calls, size = line.split("\t")
        kind, *name = key.split(" ")
        if kind == "copy":
            copies[name[0]] = int(size)
        else:
            kernels[tuple(name)] = int(size) or int(calls)
    return copies, kernels
