"""Waits for bytes on some sockets."""

import os
import select
from time import perf_counter

_BRISK = 400e-6  # seconds


class Arrivals:
    def __init__(self, descriptors: list[int]) -> None:
        poll = select.poll()
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLIN)
        self.poll, self.unregister = poll.poll, poll.unregister
        self._brisk = False

    def answer(self, milliseconds: float | None) -> list[tuple[int, int]]:
        """As `poll`. While answers come briskly it stays awake, since a core is slow to wake."""
        start, events = perf_counter(), []
        while self._brisk and not (events := self.poll(0)) and perf_counter() - start < _BRISK:
            os.sched_yield()
        events = events or self.poll(milliseconds)
        self._brisk = perf_counter() - start < _BRISK
        return events
