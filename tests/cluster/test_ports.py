"""MPI's port, which asks for no secret."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from replicate.cluster import addresses, config, ports, processes
from replicate.cluster.ports import Ends
from tests.rig import ROOT

OUT, STRANGER = Ends("10.0.0.2", 40000, "10.0.0.1", 2222), Ends("10.0.0.1", 2222, "10.0.0.9", 2222)


def test_a_stranger_is_whoever_came_to_a_port_and_is_no_worker():
    database = Ends("10.0.0.1", 50000, "10.0.0.5", 5432)
    everyones = [(2222, [OUT.from_afar(), STRANGER, database]), (2222, [OUT])]
    assert ports.strangers(everyones) == {STRANGER}


def test_a_worker_behind_a_nat_is_no_stranger():
    translated = Ends("172.17.0.2", 2222, "10.0.0.2", 40000)
    assert not ports.strangers([(2222, [translated]), (2222, [OUT])])


@pytest.mark.slow
def test_strangers_who_came_while_it_was_open_hold_up_no_one_and_are_cut_off():
    environments = processes.local_environments(3)
    with contextlib.ExitStack() as stack:
        workers, strangers = [], []
        for own in environments:
            command = sys.executable, "-m", "tests.cluster.held_open"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = subprocess.Popen(command, cwd=ROOT, env=os.environ | own, **pipes)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)

        def next_lines():
            for worker in workers:
                print(file=worker.stdin, flush=True)
            return {worker.stdout.readline() for worker in workers}

        assert {worker.stdout.readline() for worker in workers} == {"open\n"}
        places = [(addresses.LOOPBACK, n) for n in config.parse(own["TF_CONFIG"]).ports]
        for place in places:
            for junk in b"", b"G", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 999:
                strangers.append(stack.enter_context(socket.create_connection(place, 20)))
                strangers[-1].sendall(junk)
        assert next_lines() == {"closed\n"}
        for stranger in strangers:
            with contextlib.suppress(ConnectionResetError):
                assert stranger.recv(99) == b""
        for place in places:
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(place)
        assert next_lines() == {"[0, 1, 2]\n"}
