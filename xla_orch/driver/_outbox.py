"""Sends frames in one order for all workers, and never blocks on a busy one."""

import queue
import select
import threading
import time
from collections.abc import Iterable, Sequence

from xla_orch.driver._link import Group, Link
from xla_orch.protocol._wire import Buffer

# A send costs more than a small step. Once calls come this fast for this long, the workers have
# a queue to get through, so frames may wait for company: until there is a batch, or for a tick.
_GAP = 100e-6
_BURST = 16
_BATCH = 32
_TICK = 0.001


class Outbox:
    def __init__(self, links: Sequence[Link]) -> None:
        self.order = threading.RLock()  # held from taking a sequence number to `post`
        self.messages = 0
        self._links = links
        self._last = 0.0
        self._burst = 0
        self._armed = False  # the thread is looking after frames left in boxes
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="xla_orch-outbox", daemon=True)
        self._thread.start()

    def post(self, group: Group, frames: Iterable[list[Buffer]], urgent: bool) -> None:
        """Gives each of the group's links its frame. The caller holds `order`."""
        # One call, so that an interrupt cannot leave an instruction with only some of the ranks.
        any(map(list.extend, group.boxes, frames))
        self.messages += len(group.boxes)
        now = time.monotonic()
        self._burst = self._burst + 1 if now - self._last < _GAP and not urgent else 0
        self._last = now
        if self._burst < _BURST or len(group.boxes[0]) >= _BATCH:
            for link in group.links:
                if not link.stalled:
                    link.flush()
            if not any(group.boxes):
                return
        if not self._armed:
            self._wake.put(True)
            self._armed = True

    def flush(self) -> None:
        with self.order:
            for link in self._links:
                if link.box:
                    link.flush()
            if not self._armed and any(link.box for link in self._links):
                self._wake.put(True)
                self._armed = True

    def close(self) -> None:
        self._wake.put(False)
        with self.order:
            for link in self._links:
                link.box.clear()

    def _run(self) -> None:
        while self._wake.get():
            while True:
                poll = select.poll()
                stalled = [link.socket for link in self._links if link.stalled and link.box]
                for connection in stalled:
                    if (descriptor := connection.fileno()) >= 0:
                        poll.register(descriptor, select.POLLOUT)
                poll.poll(5 if stalled else _TICK * 1000)
                with self.order:
                    self._armed = True
                    self.flush()
                    if not any(link.box for link in self._links):
                        self._armed = False
                        break
