"""Keep a process that works alone, beside others that run its script, from saving over their files.

That is an evaluator, or a task under `srun` that has joined no cluster. It leaves its name in a
hidden file beside each of its own.
"""

import os

import tensorflow as tf

gfile = tf.io.gfile

CHIEF = "task 0"  # It may save anywhere.
_role: list[str] = []


def act_as(role: str) -> None:
    _role[:] = [role]


def place_for(path: str) -> str:
    """Claim the path, or else one in a folder beside it if the file there is another's."""
    if _role not in ([], [CHIEF]) and gfile.exists(path) and [_writer(path)] != _role:
        parent, name = os.path.split(path.rstrip("/"))
        path = os.path.join(parent, _role[0].replace(" ", "-"), name)
        gfile.makedirs(os.path.dirname(path))
    _claim(path)
    return path


def check_saved_as_asked(asked: str, place: str) -> None:
    if place != asked:
        raise FileExistsError(
            f"This process is {_role[0]}, and works alone. It did not write {asked}, which may be "
            f"the chief's, so it has saved to {place} instead. Give each process a path of its "
            "own. To have the tasks of an `srun` train one model, call `join_cluster(slurm=True)`."
        )


def claim_backup(path: str) -> str:
    """Claim the backup, or return why this process may not use it."""
    if not _role or not gfile.exists(path):
        return ""
    # Every task leaves its name, so a backup that has none is from an earlier run.
    writer = _writer(path) or (_role[0] if _role[0].startswith("task") else "the cluster")
    if _role[0] not in (writer, CHIEF):
        return (
            f"This process is {_role[0]}, and works alone, but the backup {path} belongs to "
            f"{writer}. Give each process a `backup_dir` of its own."
        )
    _claim(path)
    return ""


def _claim(path: str) -> None:
    if _role:
        with gfile.GFile(_label(path), "w") as file:
            file.write(_role[0])
    elif gfile.exists(_label(path)):
        gfile.remove(_label(path))


def _writer(path: str) -> str:
    if not gfile.exists(_label(path)):
        return ""
    with gfile.GFile(_label(path)) as file:
        return file.read()


def _label(path: str) -> str:
    parent, name = os.path.split(path.rstrip("/"))
    return os.path.join(parent, f".{name[:200]}.writer")
