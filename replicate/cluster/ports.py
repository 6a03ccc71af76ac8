"""Close MPI's port, which asks for no secret, to everyone but the workers."""

import contextlib
import os
import socket
from collections.abc import Collection, Sequence
from typing import NamedTuple

import psutil


class Ends(NamedTuple):
    """The two ends of a TCP connection, as one process sees them."""

    address: str
    port: int
    far_address: str
    far_port: int

    def from_afar(self) -> "Ends":
        return Ends(self.far_address, self.far_port, self.address, self.port)


def stop_listening(port: int) -> None:
    """The descriptor stays valid, for MPI to close."""
    for own in psutil.Process().net_connections("tcp"):
        if own.status == psutil.CONN_LISTEN and own.laddr.port == port:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), own.fd, inheritable=False)


def connections() -> list[Ends]:
    return list(_descriptors())


def strangers(everyones: Sequence[tuple[int, list[Ends]]]) -> set[Ends]:
    """Given each worker's port and connections, return those to a port that no worker has made."""
    known = {Ends(*ends): port for port, own in everyones for ends in own}
    unmatched = {ends for ends in known if ends.from_afar() not in known}
    incoming = {ends for ends in unmatched if ends.port == known[ends]}
    # Through a NAT a worker's own connection is unmatched too, and would pass for a stranger's.
    is_translated = {ends.far_port for ends in unmatched - incoming} & {n for n, _ in everyones}
    return set() if is_translated else incoming


def hang_up_on(unwanted: Collection[Ends]) -> None:
    for ends, descriptor in _descriptors().items():
        if ends in unwanted:
            # It is an error if the stranger has hung up first.
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                copy.shutdown(socket.SHUT_RDWR)


def _descriptors() -> dict[Ends, int]:
    return {
        Ends(*own.laddr, *own.raddr): own.fd
        for own in psutil.Process().net_connections("tcp")
        if own.status == psutil.CONN_ESTABLISHED
    }
