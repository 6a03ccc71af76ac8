"""How workers meet. Here each is a thread of this process, on loopback."""

import concurrent.futures
import contextlib
import logging
import pickle
import socket
import struct
import time

import pytest

from replicate.cluster import addresses, handshake, secret
from replicate.cluster.config import Config
from replicate.cluster.rendezvous import Rendezvous
from replicate.cluster.secret import Secret


class Cluster:
    def __init__(self, pool):
        self.pool, self.ports = pool, addresses.free_ports(3)

    def config(self, index, count=2):
        places = tuple(f"localhost:{port}" for port in self.ports[:count])
        return Config(places, tuple(f"worker {i}" for i in range(count)), index)

    def start(self, index, count=2, timeout=30):
        return self.pool.submit(Rendezvous, self.config(index, count), timeout)

    def connect(self):
        """Return a plain connection to the chief, once it listens."""
        for _ in range(1000):
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection((addresses.LOOPBACK, self.ports[0]), 20)
            time.sleep(0.01)
        raise TimeoutError

    def assert_joins(self, chief):
        worker = self.start(1)
        assert worker.result().news.absent == chief.result().news.absent == []


@pytest.fixture
def cluster():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        yield Cluster(pool)


def test_the_chief_may_start_last_and_closes_its_port_when_all_have_come(cluster):
    workers = [cluster.start(index, 3) for index in (2, 1, 0)]
    assert [worker.result().news.absent for worker in workers] == [[]] * 3
    for port in cluster.ports:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((addresses.LOOPBACK, port))


def test_a_wrong_secret_is_that_workers_error_alone(cluster, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "replicate")
    right, chief = secret.find().text, cluster.start(0)
    cluster.connect().close()
    with monkeypatch.context() as patch:
        patch.setenv(secret.VARIABLE, "guessed")
        with pytest.raises(ValueError, match="refused this worker's secret") as error:
            cluster.start(1).result()
    cluster.assert_joins(chief)
    for text in right, "guessed":
        assert text not in caplog.text + str(error.getrepr(showlocals=False, style="native"))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_junk_and_silence_hold_up_no_worker_and_learn_nothing(cluster, tmp_path):
    chief, pickled = cluster.start(0), pickle.dumps(Touch(tmp_path / "unpickled"))
    junk = b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 99, struct.pack("!i", len(pickled)) + pickled
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(cluster.connect()) for _ in range(150)]
        for stranger, data in zip(strangers[-3:], junk, strict=True):
            stranger.sendall(data)
        cluster.assert_joins(chief)
        heard = b"".join(iter(lambda: strangers[-4].recv(4096), b""))
    assert heard[4:].startswith(b"#CHALLENGE#") and len(heard) < 80
    assert not list(tmp_path.iterdir())


def test_a_worker_tells_nothing_to_a_chief_that_lacks_the_secret(cluster):
    served = []
    with addresses.listener(addresses.LOOPBACK, cluster.ports[0]) as listener:
        door, worker = handshake.Door(listener, Secret("another"), served.append), cluster.start(1)
        while not worker.done():
            door.answer()
    assert "secret" in str(worker.exception()) and not served


@pytest.mark.parametrize(("present", "named"), [(0, "worker 1, worker 2"), (1, "worker 0")])
def test_those_that_never_start_are_named(present, named, cluster):
    with pytest.raises(TimeoutError, match=f"no answer from {named}"):
        cluster.start(present, 3, timeout=0.3).result()


def test_a_worker_of_another_cluster_is_refused(cluster):
    chief = cluster.start(0)
    with pytest.raises(ValueError, match="has 2 workers, and this one's has 3"):
        cluster.start(1, 3).result()
    cluster.assert_joins(chief)


def test_a_worker_may_start_again_until_all_have_come(cluster):
    chief = cluster.start(0, 3)
    cluster.connect().close()
    first = handshake.call(addresses.LOOPBACK, cluster.ports[0], secret.find())
    first.send([1, 3])
    assert first.receive() == ""
    with pytest.raises(ValueError, match="another process has joined under this one's index"):
        cluster.start(1, 3).result()
    first.close()
    time.sleep(0.5)
    workers = chief, cluster.start(1, 3), cluster.start(2, 3)
    assert [worker.result().gone(1) for worker in workers] == [[]] * 3


def test_a_port_that_is_taken_is_named(cluster):
    with addresses.listener(addresses.LOOPBACK, cluster.ports[0]):
        with pytest.raises(ConnectionError, match=r"worker 0 on 127.0.0.1. Check that its port"):
            cluster.start(0).result()


@pytest.mark.parametrize("hosts", [["a", "a"], ["localhost", "127.0.0.2"], ["0.0.0.0", "::1"]])
def test_workers_on_one_machine_keep_to_loopback(hosts):
    assert {addresses.choose(hosts, index) for index in (0, 1)} == {addresses.LOOPBACK}
