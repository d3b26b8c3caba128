"""Work that goes on beside a case's entry function."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from xla_orch.experiments._timeline import Timeline

if TYPE_CHECKING:
    from xla_orch.driver._cluster import Cluster


class Periodic:
    """Calls `job(last)` on a thread every so often, and a last time when told to finish."""

    def __init__(self, seconds: float, job: Callable[[bool], None]) -> None:
        self.error: Exception | None = None
        self._finishing = threading.Event()
        self._thread = threading.Thread(
            target=self._work, args=(seconds, job), name="xla_orch-monitor", daemon=True
        )
        self._thread.start()

    def finish(self, timeout: float | None = None) -> None:
        self._finishing.set()
        self._thread.join(timeout)

    def _work(self, seconds: float, job: Callable[[bool], None]) -> None:
        last = False
        while not last:
            last = self._finishing.wait(seconds)
            try:
                job(last)
            except Exception as error:
                self.error = self.error or error


class Counters:
    """The workers' counters and spans since a case began.

    A worker answers in turn with its other work, so `poll` waits as long as that takes. What
    the last poll saw stays readable, which is all there is of a case that hangs.
    """

    def __init__(self, cluster: "Cluster", timeline: Timeline) -> None:
        self._cluster, self._timeline = cluster, timeline
        self._lock = threading.Lock()
        self._frozen = False
        cluster.timeline()  # Spans from before the case are not its own.
        self.before = self.latest = cluster.stats()

    def poll(self, last: bool = False) -> None:
        spans, stats = self._cluster.timeline(), self._cluster.stats()
        with self._lock:
            if not self._frozen:
                self._timeline.add(spans)
                self.latest = stats

    def freeze(self) -> None:
        """Makes a poll that is still waiting change nothing."""
        with self._lock:
            self._frozen = True
