"""Starts a gang: one generation of workers, joined by `jax.distributed`."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from xla_orch._errors import Error, ProgramError, WorkerLost
from xla_orch.actors._coordinator import Coordinator
from xla_orch.actors._worker import Worker
from xla_orch.driver._blame import COORDINATOR, Member
from xla_orch.frontends._pickling import Parcel
from xla_orch.placement._reserve import Reservation
from xla_orch.placement._session import Session
from xla_orch.protocol import _handshake
from xla_orch.protocol._instructions import Health

_Worker: Any = ray.remote(Worker)
_Coordinator: Any = ray.remote(Coordinator)


class Gang:
    def __init__(
        self,
        number: int,
        session: Session,
        reservation: Reservation,
        runtime_env: Mapping[str, Any] | None,
        setup: Parcel | None,
    ) -> None:
        self.number = number
        self.secret = secrets.token_bytes(32)
        self.members: list[Member] = []
        self.addresses: list[tuple[str, int]] = []  # of each rank's listener
        self.connections: list[socket.socket] = []
        self._session = session
        self._slots = reservation.slots
        self._workers: list[Any] = []
        self._coordinator: Any = None
        try:
            self._start(reservation.platform, runtime_env, setup)
        except BaseException:
            self.stop()
            for connection in self.connections:
                connection.close()
            raise

    def _start(
        self, platform: str, runtime_env: Mapping[str, Any] | None, setup: Parcel | None
    ) -> None:
        slots, count = self._slots, len(self._slots)
        common = {"max_concurrency": 8, "runtime_env": dict(runtime_env or {})}
        for slot in slots:
            self._workers.append(_Worker.options(**slot.options, **common).remote())
        address = None
        if count > 1:
            beside_first = NodeAffinitySchedulingStrategy(slots[0].node_id, soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": beside_first, **common}
            self._coordinator = _Coordinator.options(**options).remote()
            address = self._coordinator.start.remote(count)
        self._each("setup", lambda r, worker: worker.prepare.remote(platform, slots[r].env, setup))
        joined = self._each("opening the device", lambda r, w: w.join.remote(address, r, count))
        device_ids = [device_id for _, device_id, _, _ in joined]
        self.members = [
            Member(rank, pid, slots[rank].node, device, target)
            for rank, (pid, _, device, target) in enumerate(joined)
        ]
        self.addresses = self._each(
            "listening", lambda r, w: w.listen.remote(self.number, r, device_ids, self.secret)
        )
        for rank, address in enumerate(self.addresses):
            try:
                self.connections.append(_handshake.connect(address, self.secret, _handshake.DRIVER))
            except OSError as error:
                raise WorkerLost(
                    f"The driver cannot reach rank {rank} at {address[0]}:{address[1]} ({error}). "
                    "It must be able to open connections to any port of the workers' nodes.",
                    [rank],
                ) from error

    def _each(self, what: str, call: Callable[[int, Any], Any]) -> list[Any]:
        """Raises at the first failure, since the other ranks may be waiting for that one."""
        calls = [call(rank, worker) for rank, worker in enumerate(self._workers)]
        pending = calls
        while pending:
            done, pending = ray.wait(pending)
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                raise self._start_error(what, calls.index(done[0]), error) from None
        return ray.get(calls)

    def _start_error(self, what: str, rank: int, error: Exception) -> Error:
        where = f"rank {rank} (node {self._slots[rank].node})"
        if isinstance(error, ray.exceptions.RayTaskError):
            return ProgramError(f"{what} failed on {where}: {error.cause!r}\n{error}", [rank])
        return WorkerLost(f"{where} was lost during {what}: {error}", [rank])

    def watch(self, on_death: Callable[[int, str], None]) -> None:
        """Reports what a socket cannot: a dead node, or a child that holds a dead worker's end."""
        actors = {**dict(enumerate(self._workers)), COORDINATOR: self._coordinator}
        for rank, actor in actors.items():
            if actor is not None:
                actor.live.remote().future().add_done_callback(
                    lambda done, rank=rank: on_death(rank, _cause(done.exception()))
                )

    def health(self, ranks: Sequence[int], timeout: float) -> dict[int, Health | None]:
        """What each rank is doing, or None for one that does not say in time."""
        calls = {rank: self._workers[rank].health.remote() for rank in ranks}
        done, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
        answers: dict[int, Health | None] = dict.fromkeys(ranks)
        for rank, call in calls.items():
            if call in done:
                with contextlib.suppress(ray.exceptions.RayError):
                    answers[rank] = ray.get(call)
        return answers

    def stop(self) -> None:
        if self._session.connected:
            for actor in filter(None, [*self._workers, self._coordinator]):
                ray.kill(actor)


def _cause(error: BaseException | None) -> str:
    text = " ".join(str(error).split())
    _, found, detail = text.partition("The actor is dead because ")
    return f"Ray reports that {detail[:400] if found else text[:400]}".rstrip(".")
