"""Stand in for `mpiexec`, by answering what MPI asks of it as it starts.

That is version 1 of the Process Management Interface, which MPICH and its relatives speak. Each
process puts its address under a key, waits at a barrier, and gets the others' addresses.
"""

import socket
from collections.abc import Callable

Gather = Callable[[dict[str, str]], list[dict[str, str]]]


def environment(channel: socket.socket, index: int, count: int) -> dict[str, str]:
    return {"PMI_FD": str(channel.fileno()), "PMI_RANK": str(index), "PMI_SIZE": str(count)}


def serve(channel: socket.socket, job: str, count: int, gather: Gather) -> None:
    """Answer until MPI closes the channel. `gather` returns what each worker has put."""
    # Each counts as a node, as containers with one address may still share no memory.
    known, own = {"PMI_process_mapping": f"(vector,(0,{count},1))"}, dict[str, str]()
    answers = {
        "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
        "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
        "get_appnum": "appnum rc=0 appnum=0",
        "get_universe_size": f"universe_size rc=0 size={count}",
        "get_my_kvsname": f"my_kvsname rc=0 kvsname={job}",
        "put": "put_result rc=0",
        "barrier_in": "barrier_out rc=0",
        "finalize": "finalize_ack rc=0",
    }
    for line in channel.makefile():
        words, _, value = line.rstrip("\n").partition(" value=")
        fields = dict(word.partition("=")[::2] for word in words.split())
        command, key = fields["cmd"], fields.get("key", "")
        if command == "put":
            own[key] = value
        elif command == "barrier_in":
            for offer in gather(own):
                known |= offer
            own = {}
        elif command == "abort":
            return
        found = f"rc=0 value={known[key]}" if key in known else "rc=1 msg=unknown_key"
        answer = f"get_result {found}" if command == "get" else answers[command]
        channel.sendall(f"cmd={answer}\n".encode())
