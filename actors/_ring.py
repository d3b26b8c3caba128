"""A few bundles' worth of memory that two workers of one host share for one transfer.

It stays in the processor's cache, and spares each byte the kernel's two copies. The connection
carries one byte for each bundle: forward when it is filled, and back when it may be filled again.
"""

import mmap
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xla_orch.protocol import _shared

_SLOTS = 4
Move = Callable[[Any, mmap.mmap, int], None]  # a bundle, into or out of memory from an offset on


class Offer(NamedTuple):
    identity: tuple[str, int, int]
    path: str
    token: bytes


class Ring:
    def __init__(self, descriptor: int, slot_size: int) -> None:
        self._slot_size = slot_size
        self._memory = mmap.mmap(descriptor, _SLOTS * slot_size)

    def send(self, connection: socket.socket, bundles: Sequence[Any], fill: Move) -> None:
        for number, bundle in enumerate(bundles):
            if number >= _SLOTS:
                _signal(connection)
            fill(bundle, self._memory, number % _SLOTS * self._slot_size)
            connection.sendall(b"1")

    def receive(self, connection: socket.socket, bundles: Sequence[Any], empty: Move) -> None:
        for number, bundle in enumerate(bundles):
            _signal(connection)
            empty(bundle, self._memory, number % _SLOTS * self._slot_size)
            if number + _SLOTS < len(bundles):
                connection.sendall(b"1")


def offer(connection: socket.socket, slot_size: int, tell: Callable[[Any], None]) -> Ring | None:
    """Calls `tell` with an Offer, or with None, and returns the ring if the other end takes it."""
    identity = _shared.identity()
    near = connection.getpeername()[0] == connection.getsockname()[0]
    if not (identity and near) or (descriptor := _shared.anonymous_file()) is None:
        tell(None)
        return None
    try:
        os.ftruncate(descriptor, _SLOTS * slot_size)
        os.pwrite(descriptor, token := secrets.token_bytes(16), 0)
        tell(Offer(identity, f"/proc/{os.getpid()}/fd/{descriptor}", token))
        return Ring(descriptor, slot_size) if _signal(connection) == b"1" else None
    finally:
        os.close(descriptor)


def accept(connection: socket.socket, slot_size: int, offered: Offer) -> Ring | None:
    ring = None
    if _shared.can_reach(*offered):
        with open(offered.path, "r+b", buffering=0) as file:
            ring = Ring(file.fileno(), slot_size)
    connection.sendall(b"1" if ring else b"0")
    return ring


def _signal(connection: socket.socket) -> bytes:
    if not (byte := connection.recv(1)):
        raise ConnectionError("it was closed")
    return byte
