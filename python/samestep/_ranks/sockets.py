"""Works on sockets that a library has opened and does not expose, by listing /dev/fd.

A TCPStore's client has no timeout and no close(): if the server freezes, only shutting down the
socket ends a call. Mooncake's client listens on every address, and has no setting for that.
"""

import errno
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

LOOPBACK = "127.0.0.1"

Address = tuple[str, int]
Link = tuple[Address, Address]  # A connection's local address, and its peer's.


def address_towards(host: str, port: int) -> str:
    family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # Chooses a route, and sends nothing.
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str:
    import psutil

    own = LOOPBACK if address.startswith("127.") else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name.partition(":")[0]  # An alias such as eth0:1 is no device.
    raise OSError(errno.EADDRNOTAVAIL, f"no interface has the address {address}")


def find_listeners() -> set[Address]:
    return {each.getsockname()[:2] for each in _copies() if _is_listening(each)}


def find_links() -> set[Link]:
    return {link for each in _copies() if (link := _link(each))}


def shut_down(is_wanted: Callable[[Address, Address], bool]) -> None:
    for each in _copies():
        if (link := _link(each)) and is_wanted(*link):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def confine_listeners(interface: str) -> None:
    """Makes every listener of this process accept only from one interface. Linux only."""
    for each in _copies():
        if _is_listening(each):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())


def _is_listening(each: socket.socket) -> bool:
    """Having no peer is not enough: another thread may be connecting."""
    try:
        return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not tell.
        return _link(each) is None


def _link(each: socket.socket) -> Link | None:
    try:
        return each.getsockname()[:2], each.getpeername()[:2]
    except OSError:
        return None


def _copies() -> Iterator[socket.socket]:
    # Given a default timeout, Python would make the copy non-blocking, and the original with it.
    # It leaves alone a socket that is declared to be so.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        try:
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            copy = socket.socket(type=kind, fileno=os.dup(number))
        except OSError:  # Closed meanwhile.
            continue
        with copy:
            if copy.family in (socket.AF_INET, socket.AF_INET6):
                yield copy
