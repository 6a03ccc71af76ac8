"""TensorFlow's servers listen on every interface. These commands give them loopback alone."""

import subprocess

_SCRIPT = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'


def isolated(*command: object) -> list[str]:
    return ["unshare", "-rn", "sh", "-c", _SCRIPT, "sh", *map(str, command)]


def can_isolate() -> bool:
    return not subprocess.run(["env", *isolated("true")], capture_output=True).returncode
