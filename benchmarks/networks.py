"""Give workers networks of their own, which nothing else sees.

python -m benchmarks.networks WORKERS BYTES_A_SECOND COMMAND... runs the command as a cluster,
each worker behind a link of that speed, or of any if it is 0. `linked` makes that command line.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys

_TOOLS = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_SCRIPT = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
# It says when its network exists, and goes on when that has a link.
_WORKER = 'echo >&$1; read _; shift; exec "$@"'


def isolated(*command: object) -> list[str]:
    """With loopback alone."""
    return ["unshare", "-rn", "sh", "-c", _SCRIPT, "sh", *map(str, command)]


def can_isolate() -> bool:
    return not subprocess.run(["env", *isolated("true")], capture_output=True).returncode


def linked(workers: int, rate: float, *command: object) -> list[str]:
    return isolated(sys.executable, "-m", __name__, workers, int(rate), *command)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, env={"PATH": _TOOLS})


def _connect(pid: int, host: str, rate: int) -> None:
    inside, port = f"nsenter -n -t {pid}", f"port{pid}"
    _run(f"ip link add {port} mtu 9000 type veth peer name eth0 mtu 9000 netns {pid}")
    _run(f"ip link set {port} master switch up")
    for step in "link set lo up", f"address add {host}/16 dev eth0", "link set eth0 up":
        _run(f"{inside} ip {step}")
    if not rate:
        return
    # Both ways. A small bucket, or a link could save up while it is idle.
    limit = f"root tbf rate {rate}bps burst 32kb limit 16mb"
    _run(f"tc qdisc add dev {port} {limit}")
    _run(f"{inside} tc qdisc add dev eth0 {limit}")


def main() -> int:
    count, rate, *command = sys.argv[1:]
    hosts, workers = [f"10.0.0.{i + 1}" for i in range(int(count))], []
    cluster = {"worker": [f"{host}:2222" for host in hosts]}
    os.environ.setdefault("REPLICATE_SECRET", secrets.token_hex())
    _run("ip link add switch up type bridge")
    heard, said = os.pipe()
    with contextlib.ExitStack() as stack:
        for index, host in enumerate(hosts):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            worker = subprocess.Popen(
                ["unshare", "-n", "bash", "-c", _WORKER, "bash", str(said), *command],
                env={**os.environ, "TF_CONFIG": config},
                stdin=subprocess.PIPE,
                pass_fds=[said],
            )
            stack.callback(worker.kill)
            os.read(heard, 1)
            _connect(worker.pid, host, int(rate))
            worker.stdin.close()
            workers.append(worker)
        return int(any(worker.wait() for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
