"""The Ray actor that owns a device: a shell that starts an interpreter and answers for it."""

import os
import socket
import threading
import traceback
from collections.abc import Mapping, Sequence

import ray.util

from xla_orch.actors import _backend
from xla_orch.actors._interpreter import Interpreter
from xla_orch.frontends import _pickling
from xla_orch.protocol import _handshake
from xla_orch.protocol._instructions import Health
from xla_orch.protocol._programs import Target


class Worker:
    def __init__(self) -> None:
        self._rank: int | None = None
        self._interpreter: Interpreter | None = None
        self._address = ray.util.get_node_ip_address()

    def __repr__(self) -> str:
        """Ray puts this before what native code prints."""
        return "xla_orch worker" if self._rank is None else f"rank {self._rank}"

    def prepare(
        self, platform: str, env: Mapping[str, str], setup: _pickling.Parcel | None
    ) -> None:
        os.environ.update(env)
        _backend.choose(platform)
        if setup is not None:
            _pickling.extend_path(setup)
            _pickling.unpack(setup)()

    def join(
        self, coordinator: str | None, process: int, processes: int
    ) -> tuple[int, int, str, Target]:
        """Opens the device. Returns the pid, and the device's id, name and target."""
        device = _backend.open_device(self._address, coordinator, process, processes)
        self._target = _backend.describe(device)
        return os.getpid(), device.id, str(device), self._target

    def listen(
        self, gang: int, rank: int, device_ids: Sequence[int], secret: bytes
    ) -> tuple[str, int]:
        """Returns the address at which the driver connects."""
        self._rank = rank
        self._listener = listener = _handshake.Listener(self._address, secret)
        # The variable lets a machine without accelerators test the path that they take.
        asynchronous = self._target.platform != "cpu" or "_XLA_ORCH_WATCH" in os.environ

        # On the listener's thread, since Ray's tracing slows whatever runs inside its methods.
        def serve(connection: socket.socket) -> None:
            del listener.handlers[_handshake.DRIVER]
            try:
                platform = self._target.lowering_platform
                self._interpreter = Interpreter(
                    connection, gang, rank, device_ids, platform, asynchronous
                )
                self._interpreter.state.channel.forward_prints()
                self._interpreter.serve()
            except BaseException:
                os.write(2, traceback.format_exc().encode())
                os._exit(1)

        listener.handlers[_handshake.DRIVER] = serve
        return listener.address

    def health(self) -> Health | None:
        return self._interpreter and self._interpreter.health()

    def live(self) -> None:
        """Never returns, so the call fails as soon as Ray knows that this actor died."""
        threading.Event().wait()
