import concurrent.futures

import pytest

from replicate.cluster import processes, secret


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv(secret.VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "keras-replicate/secret"


def test_workers_that_share_a_home_make_one_secret_that_only_the_user_can_read(path):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (found,) = set(pool.map(lambda _: secret.find(), range(8)))
    assert path.read_text().strip() == found.text and len(found.text) == 64
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]
    assert found.text not in repr(found)


def test_the_variable_wins(path, monkeypatch):
    monkeypatch.setenv(secret.VARIABLE, "given\n")
    assert secret.find().text == "given" and not path.exists()


def test_a_file_that_others_can_read_or_that_is_empty_is_refused(path):
    secret.find()
    path.write_text("\n")
    with pytest.raises(ValueError, match="is empty"):
        secret.find()
    path.chmod(0o640)
    with pytest.raises(PermissionError, match="mode 640"):
        secret.find()


def test_a_home_that_cannot_be_written_points_to_the_variable(path):
    path.parent.touch()
    with pytest.raises(OSError, match="Set REPLICATE_SECRET"):
        secret.find()


def test_each_launch_draws_its_own(path):
    drawn = [{own[secret.VARIABLE] for own in processes.local_environments(2)} for _ in range(2)]
    assert [len(own) for own in drawn] == [1, 1] and drawn[0] != drawn[1] and not path.exists()
