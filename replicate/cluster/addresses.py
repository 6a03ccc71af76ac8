"""Choose the one address on which a worker listens, and find the chief's."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil

from replicate.util.notices import logger

LOOPBACK = "127.0.0.1"
INTERFACE = "FI_TCP_IFACE"  # libfabric's own variable


def interfaces() -> dict[str, str]:
    """Return the interface that has each of this machine's addresses."""
    return {
        own.address: name
        for name, listed in psutil.net_if_addrs().items()
        for own in listed
        if own.family in (socket.AF_INET, socket.AF_INET6) and "%" not in own.address
    }


def choose(hosts: Sequence[str], index: int) -> str | None:
    """Return the address of the worker on `hosts[index]`, or None while names have no address."""
    if len(set(hosts)) == 1:
        return LOOPBACK
    local, is_known = interfaces(), True
    for host in dict.fromkeys(hosts):
        found = _resolve(host) if host != hosts[index] else [LOOPBACK]
        is_known &= bool(found)
        if found and not _is_here(found[0]):
            # Debian gives a machine's own name a loopback address, and a cloud gives it a NAT's.
            named = (own for own in _resolve(hosts[index]) if own in local and not _is_inner(own))
            return next(named, None) or _route_to(found[0])
    return LOOPBACK if is_known else None


def of_chief(host: str, own: str) -> str:
    """Return where a worker whose address is `own` reaches the chief."""
    found = _resolve(host)
    if own == LOOPBACK or (found and _is_inner(found[0])):
        return own
    return found[0] if found else host


def of_this_machine(host: str) -> str:
    """Return an address at which other machines may reach this one, whose name is `host`."""
    local, chosen, states = interfaces(), os.environ.get(INTERFACE), psutil.net_if_stats()
    usable = [
        address
        for address in [*_resolve(host), *local]
        if address in local and states[local[address]].isup
        if (local[address] == chosen if chosen else not _is_inner(address))
    ]
    return usable[0] if usable else LOOPBACK


def listener(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=socket.SOMAXCONN)


def free_ports(count: int, address: str = LOOPBACK) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.socket(_family(address))) for _ in range(count)]
        for unused in held:
            unused.bind((address, 0))
        return [unused.getsockname()[1] for unused in held]


def _resolve(host: str) -> list[str]:
    """Return the host's addresses, with those of IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:  # Kubernetes names a pod only some time after its start.
        logger.debug("The name %s has no address yet: %s", host, error)
        return []
    return sorted((str(entry[4][0]) for entry in found), key=_family)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_inner(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified


def _is_here(address: str) -> bool:
    return _is_inner(address) or address in interfaces()


def _route_to(address: str) -> str:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This sends nothing.
        return probe.getsockname()[0]
