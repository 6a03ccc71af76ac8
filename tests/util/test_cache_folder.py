import concurrent.futures
import os

import numpy as np
import pytest

from replicate.util import cache_folder


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(cache_folder.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def noise(size):
    return np.random.default_rng(size).bytes(size)


def test_entries_come_back_and_only_the_user_can_reach_them(root):
    cache_folder.write("shelf", {"a": b"1\n2", "b": b"3"})
    assert dict(cache_folder.read("shelf")) == {"a": b"1\n2", "b": b"3"}
    assert not dict(cache_folder.read("another"))
    assert not any(path.stat().st_mode & 0o077 for path in [root, *root.rglob("*")])


def test_no_damage_yields_other_bytes(root):
    cache_folder.write("shelf", {"a": noise(60)})
    (path,) = root.glob("*/*")
    sound = path.read_bytes()
    for i in range(len(sound)):
        for damaged in sound[:i], sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :]:
            path.write_bytes(damaged)
            assert dict(cache_folder.read("shelf")) in ({}, {"a": noise(60)})
    path.write_bytes(sound)
    path.rename(path.with_name(f"b{path.name}"))
    assert not dict(cache_folder.read("shelf"))


def test_a_shelf_that_others_can_write_is_not_read(root):
    cache_folder.write("shelf", {"a": b"1"})
    (root / "shelf").chmod(0o777)
    assert not dict(cache_folder.read("shelf"))


def test_the_shelves_that_were_used_longest_ago_go_first(root, monkeypatch):
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 2500)
    for time, shelf in enumerate(["read", "forgotten"]):
        cache_folder.write(shelf, {"a": noise(1000)})
        os.utime(root / shelf, (time, time))
    assert dict(cache_folder.read("read"))
    cache_folder.write("new", {"a": noise(1000)})
    assert {path.parent.name for path in root.glob("*/*")} == {"read", "new"}


def test_writers_at_once_leave_whole_entries():
    def write_and_read(size):
        cache_folder.write("shelf", {"a": noise(size)})
        return [data == noise(len(data)) for _, data in cache_folder.read("shelf")]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(10_000, 10_040))) == [[True]] * 40
