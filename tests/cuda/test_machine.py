"""Null CUDA's own clock, and what `python -m replicate check` makes of it."""

import re

import pytest
import tensorflow as tf

from replicate.diagnostics import hardware
from tests import nullcuda
from tests.cuda.steps import of_kind

MEGABYTE = 2**20


@pytest.mark.parametrize(("gpus_on_a_switch", "overlap"), [(1, True), (2, False)])
def test_gpus_on_one_switch_take_turns(gpus_on_a_switch, overlap):
    @tf.function
    def send(tensor):
        found = []
        for gpu in "GPU:0", "GPU:1":
            with tf.device(gpu):
                found.append(tf.reduce_sum(tf.square(tensor)))
        return found

    with tf.device("CPU:0"):
        send(tensor := tf.zeros(MEGABYTE // 4))
        nullcuda.configure(nullcuda.Speeds(link=5 * MEGABYTE, gpus_on_a_switch=gpus_on_a_switch))
        calls = nullcuda.watch(lambda: send(tensor + 1))
    first, second = sorted((c.start, c.end) for c in of_kind(calls, "h2d") if c.bytes == MEGABYTE)
    assert (second[0] < first[1] - 1e-3) == overlap


@pytest.mark.slow
def test_the_check_sees_that_streams_overlap(capsys):
    nullcuda.configure(nullcuda.Speeds(flops=1e12, link=4e8), copy_limit=65536)
    assert hardware.time_overlap(["GPU:0", "GPU:1"])
    hidden = list(map(int, re.findall(r"(\d+)% \|", capsys.readouterr().out)))
    assert len(hidden) == 2 and min(hidden) > 60, hidden


@pytest.mark.slow
def test_the_check_describes_one_gpu_in_parts():
    program = """
import tensorflow as tf
from replicate.diagnostics import check
parts = [tf.config.LogicalDeviceConfiguration(memory_limit=256)] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], parts)
assert not check.run_part("Versions and GPUs")
"""
    printed = nullcuda.run("-c", program, NULLCUDA_COUNT="1")
    assert printed.count("NVIDIA A100") == 2 and re.search(r"CUDA \d+.*cuDNN \d", printed)
