"""Sends frames in one order for all workers, and never blocks on a busy one."""

import queue
import select
import threading
from collections.abc import Iterable, Sequence
from time import monotonic

from xla_orch.driver._link import Frame, Group, Route

# A send costs more than a small step. Once calls have followed each other this closely for this
# long, frames wait for company: for a full batch, for a wait of the driver's, or for two ticks.
_GAP = 100e-6
_GAP_PER_RANK = 0.5e-6
_BURST = 16
_BATCH = 48
_TICK_MS = 2


class Outbox:
    def __init__(self, routes: Sequence[Route]) -> None:
        self.order = threading.RLock()  # held from taking a sequence number to `post`
        self.messages = 0
        self.routes = routes
        self.active_at = 0.0  # when the driver last sent or stopped waiting
        self._gap = _GAP + _GAP_PER_RANK * sum(len(route.links) for route in routes)
        self._burst = 0
        self._armed = False  # the thread is looking after frames left in boxes
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="xla_orch-outbox", daemon=True)
        self._thread.start()

    def post(self, group: Group, frames: Iterable[Frame], urgent: bool) -> None:
        """Gives each of the group's routes its frame. The caller holds `order`."""
        boxes = group.boxes
        # One call, so that an interrupt cannot leave an instruction with only some of the ranks.
        any(map(list.extend, boxes, frames))
        self.messages += len(boxes)
        now = monotonic()
        if now - self.active_at > self._gap:
            # One pause, as when the system ran something else, does not end a burst.
            self._burst, urgent = min(self._burst, 4 * _BURST) * 3 // 4, True
        self._burst += 1
        self.active_at = now
        if urgent or self._burst < _BURST or len(boxes[0]) >= _BATCH:
            for route in group.routes:
                if not route.stalled:
                    route.flush()
            self.active_at = monotonic()
            if not any(boxes):
                return
        if not self._armed:
            self._arm()

    def flush(self) -> None:
        with self.order:
            for route in self.routes:
                if route.box:
                    route.flush()
            if not self._armed and any(route.box for route in self.routes):
                self._arm()

    def close(self) -> None:
        self._wake.put(False)
        with self.order:
            for route in self.routes:
                route.box.clear()

    def _arm(self) -> None:
        self._wake.put(True)
        self._armed = True

    def _run(self) -> None:
        while self._wake.get():
            seen = None
            while self._tick(seen):
                seen = self.messages, {id(head) for r in self.routes for head in r.box[:1]}

    def _tick(self, seen: tuple[int, set[int]] | None) -> bool:
        """False once there is nothing to look after."""
        poll, stalled = select.poll(), False
        for route in self.routes:
            if route.stalled and route.box and (descriptor := route.socket.fileno()) >= 0:
                poll.register(descriptor, select.POLLOUT)
                stalled = True
        poll.poll(_TICK_MS)
        # A driver that is busy sending flushes for itself, and the lock would only slow it.
        if not stalled and (seen is None or seen[0] != self.messages):
            heads = {id(head) for route in self.routes for head in route.box[:1]}
            if seen is None or heads.isdisjoint(seen[1]):
                return True
        with self.order:
            self._armed = True
            self.flush()
            self._armed = any(route.box for route in self.routes)
            return self._armed
