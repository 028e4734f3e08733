"""Chooses the address at which ranks on other hosts reach this one, by Gloo's rules."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from pathlib import Path

from .._base.errors import BackendUnavailableError
from . import descriptors

SETTING = "GLOO_SOCKET_IFNAME"
ADVICE = f"{SETTING} should name an interface that all hosts reach"
_SIOCGIFADDR = 0x8915


def name() -> str:
    """Returns the first interface that the setting names, or nothing for the host name's."""
    names = os.environ.get(SETTING, "").replace(",", " ").split()
    if not names:
        return ""
    _address_of(names[0])  # Gloo's own error would not say which interfaces there are.
    return names[0]


def listen() -> socket.socket:
    """Listens at that address, for the race check."""
    if os.environ.get("GLOO_DEVICE_TRANSPORT", "").strip().upper() == "TCP_TLS":
        raise BackendUnavailableError(
            "GLOO_DEVICE_TRANSPORT asks for TLS, but the race check does not encrypt what it sends"
        )
    if shortage := descriptors.shortage():  # Later, a shortage would look like a missing address.
        raise shortage
    if chosen := name():
        return _server_at(_address_of(chosen))
    with contextlib.suppress(OSError, UnicodeError):
        for *_, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError):
                return _server_at(str(address[0]))
    return _server_at("127.0.0.1")


def _server_at(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


def _address_of(name: str) -> str:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        request = os.fsencode(name).ljust(40, b"\0")  # A struct ifreq.
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    with contextlib.suppress(OSError):
        for line in Path("/proc/thread-self/net/if_inet6").read_text().splitlines():
            digits, *_, owner = line.split()
            address = ipaddress.IPv6Address(int(digits, 16))
            if owner == name and not address.is_link_local:
                return str(address)
    known = ", ".join(each for _, each in socket.if_nameindex())
    raise BackendUnavailableError(
        f"{SETTING} names {name!r}, which is not an interface with an address; there are {known}"
    )
