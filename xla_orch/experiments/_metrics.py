"""Fetches logged values without waiting for them, and writes them in order."""

import collections
import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import jax

import xla_orch as xo
from xla_orch.experiments._json import flat, to_json
from xla_orch.experiments._rates import Sample, Samples
from xla_orch.experiments._records import parse_rows
from xla_orch.experiments._results import write_atomically

Row = dict[str, Any]
Sink = Callable[[Sequence[Row]], None]


class _Pending:
    __slots__ = ("future", "step", "timestamp", "values")

    def __init__(self, step: int, values: Row, future: Future[Any] | None) -> None:
        self.step, self.values, self.future = step, values, future
        self.timestamp = time.time() if future is None else None
        if future is not None:
            future.add_done_callback(self._arrived)

    def _arrived(self, _: object) -> None:
        self.timestamp = time.time()


class MetricsLog:
    """`add` is called by the entry, and `flush` by one other thread at a time."""

    def __init__(self, path: Path, sinks: Sequence[Sink] = ()) -> None:
        self.samples = Samples()
        self.latest: Sample | None = None
        self.values: Row = {}
        """The last value of each metric."""
        self._path, self._sinks = path, sinks
        self._pending: collections.deque[_Pending] = collections.deque()
        self._started = False
        self._timestamp = 0.0  # of the last row
        self._failure: BaseException | None = None
        path.touch()

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._failure:
            raise self._failure
        if "timestamp" in metrics:
            raise xo.ConfigError("run.log sets `timestamp` itself. Give this metric another name.")
        on_workers = {key: value for key, value in metrics.items() if _holds_array(value)}
        values = {k: None if k in on_workers else to_json(v) for k, v in metrics.items()}
        future = xo.get_async(on_workers) if on_workers else None
        self._pending.append(_Pending(step, values, future))

    def wait(self) -> None:
        """Returns when every logged value has arrived, or raises why one never will."""
        for pending in self._pending.copy():
            if pending.future is not None:
                pending.future.result()
        if self._failure:
            raise self._failure

    def linger(self, seconds: float) -> None:
        """Gives the values that are on their way some time to arrive."""
        wait([pending.future for pending in self._pending.copy() if pending.future], seconds)

    def flush(self) -> None:
        """Writes the rows whose values have arrived."""
        rows = []
        while self._pending and self._is_settled(self._pending[0]):
            pending = self._pending[0]
            # The cluster reports a failure once, so it is noted before `wait` loses sight of it.
            failure = pending.future.exception() if pending.future else None
            self._failure = self._failure or failure
            self._pending.popleft()
            if failure:
                continue
            if pending.future is not None:
                pending.values.update(to_json(pending.future.result()))
            # A row of host values is ready at once, but is not done before the rows above it.
            timestamp = self._timestamp = max(pending.timestamp or time.time(), self._timestamp)
            values = flat(pending.values, "")
            rows.append({"step": pending.step, "timestamp": round(timestamp, 6), **values})
            self.values.update(values)
            if self.latest is None or pending.step != self.latest[0]:
                self.latest = pending.step, timestamp
                self.samples.add(self.latest)
        if rows:
            self._write(rows)
            for sink in self._sinks:
                sink(rows)

    @staticmethod
    def _is_settled(pending: _Pending) -> bool:
        return pending.future is None or pending.future.done()

    def _write(self, rows: list[Row]) -> None:
        if not self._started:
            # An attempt that resumes keeps the rows that lead up to its first step.
            earlier = parse_rows(self._path.read_bytes())
            rows = [row for row in earlier if row["step"] < rows[0]["step"]] + rows
            write_atomically(self._path, _lines(rows))
            self._started = True
            return
        # One write of whole lines, so that a kill does not split one.
        with self._path.open("ab") as file:
            file.write(_lines(rows).encode())


def _lines(rows: Sequence[Row]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def _holds_array(value: Any) -> bool:
    return isinstance(value, xo.Array) or any(
        isinstance(leaf, xo.Array) for leaf in jax.tree.leaves(value)
    )
