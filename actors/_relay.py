"""Fans a large cluster's stream out on one host, so that the driver sends once for each host.

From the driver comes [(mask of workers, a frame's pieces)], and the frames go on unread. To the
driver goes [(worker, its message)], with None for a worker whose connection has ended. Nothing
here blocks, so a busy worker does not hold up its neighbours. Credit bounds what is queued.
"""

import contextlib
import os
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

from xla_orch.protocol import _handshake, _wire
from xla_orch.protocol._connection import Connection

_LINGER = 0.0005  # how long one worker's message waits for those of the others


class Relay:
    """The Ray actor."""

    def start(
        self, gang: int, secret: bytes, workers: Sequence[tuple[str, int]]
    ) -> tuple[str, int]:
        """Returns the address at which the driver connects."""
        connected = [_handshake.connect(worker, secret, _handshake.DRIVER) for worker in workers]
        self._listener = listener = _handshake.Listener(workers[0][0], secret)

        def serve(driver: socket.socket) -> None:
            listener.close()
            try:
                relay(gang, driver, connected)
            finally:
                os._exit(1)  # the driver and the workers must all see their connections end

        listener.handlers[_handshake.DRIVER] = serve
        return listener.address


def relay(gang: int, driver_socket: socket.socket, sockets: Sequence[socket.socket]) -> None:
    """Returns when the driver hangs up."""
    driver = Connection(driver_socket, gang)
    workers = [Connection(connected, gang) for connected in sockets]
    slots = {worker.socket.fileno(): slot for slot, worker in enumerate(workers)}
    held: list[tuple[int, Any]] = []
    deadline = 0.0
    while True:
        poll = select.poll()
        for end in (driver, *(workers[slot] for slot in slots.values())):
            poll.register(end.socket, select.POLLIN | (select.POLLOUT if end.box else 0))
        for descriptor, _ in poll.poll(max(deadline - time.monotonic(), 0) * 1e3 if held else None):
            if (slot := slots.get(descriptor)) is None:
                try:
                    _fan_out(driver, workers)
                except OSError:
                    return
                continue
            deadline = deadline if held else time.monotonic() + _LINGER
            try:
                held += [(slot, message) for message in _read(workers[slot])]
            except OSError:
                held.append((slot, None))
                del slots[descriptor]
        everyone = len({slot for slot, _ in held}) == len(workers)
        if held and (everyone or time.monotonic() >= deadline):
            driver.box += _wire.encode_received(gang, held)
            held = []
        for end in (driver, *workers):
            if end.box:
                end.flush()


def _read(end: Connection) -> list[Any]:
    with contextlib.suppress(BlockingIOError):
        end.receiver.receive()
    return [message for message, _ in end.receiver.messages()]


def _fan_out(driver: Connection, workers: Sequence[Connection]) -> None:
    for message in _read(driver):
        for mask, pieces in message:
            for slot, worker in enumerate(workers):
                if mask >> slot & 1:
                    worker.box += pieces
