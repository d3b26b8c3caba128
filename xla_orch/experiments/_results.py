"""Writes a results folder, so that a kill at any moment leaves it readable."""

import contextlib
import json
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from fsspec.implementations.local import LocalFileSystem

from xla_orch._errors import ConfigError, Error
from xla_orch.experiments import _records
from xla_orch.experiments._config import Case
from xla_orch.experiments._records import CONFIG, FORMAT, METRICS, RESULT, Record
from xla_orch.experiments._summary import summary_csv, summary_row

_log = logging.getLogger(__name__)


def lasting_location(results_dir: str) -> str:
    """Where `results_dir` is. A Ray job's working directory is deleted, so not in there."""
    if "://" in results_dir:
        return results_dir
    root = Path.cwd()
    if chosen := os.environ.get("XLA_ORCH_RESULTS_ROOT"):
        if "://" in chosen and not Path(results_dir).expanduser().is_absolute():
            return f"{chosen.rstrip('/')}/{results_dir}"
        root = Path(chosen).expanduser()
    elif "working_dir_files" in root.parts:
        root = Path.home() / "xla_orch_results"
    return os.path.abspath(root / Path(results_dir).expanduser())


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    partial.replace(path)


class Results:
    """An experiment's results folder. A remote one is written locally, and copied as it goes."""

    def __init__(self, results_dir: str) -> None:
        self.url = lasting_location(results_dir)
        self._fs, self._root = _records.open_url(self.url)
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self._local = Path(self._root)
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._rows: dict[str, dict[str, Any]] = {}

    def __str__(self) -> str:
        in_job = self._is_local and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
        return f"{self.url} on {socket.gethostname()}" if in_job else self.url

    def find(self, case: Case) -> tuple[str, Record | None]:
        """The name of the folder for `case`, and what an earlier run of it left there."""
        vacant = []
        for name in (case.name, f"{case.name}-{case.fingerprint[:8]}"):
            path = f"{self._root}/{name}"
            record = _records.read_case(self._fs, path)
            if record and record.fingerprint == case.fingerprint:
                return name, record
            if not self._fs.exists(path) or (self._fs.isdir(path) and not self._fs.ls(path)):
                vacant.append(name)
        if not vacant:
            raise ConfigError(f"{self.url}/{name} holds something else. Move it away.")
        return vacant[0], None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Proves that the folder can be written, and keeps other runs out of a local one."""
        with contextlib.ExitStack() as stack:
            try:
                self._fs.makedirs(self._root, exist_ok=True)
                if self._is_local:
                    stack.enter_context(filelock.FileLock(self._local / ".lock", timeout=0))
                else:
                    self._fs.pipe_file(f"{self._root}/.lock", b"")
                    self._local = Path(tempfile.mkdtemp(prefix="xla-orch-results-"))
                for record in _records.read_cases(self._fs, self._root):
                    self._rows[record.name] = summary_row(record)
            except filelock.Timeout:
                raise ConfigError(
                    f"Another run is writing to {self.url}. Wait for it, or set results_dir."
                ) from None
            except OSError as error:
                raise ConfigError(f"results_dir: cannot write to {self.url}: {error}") from None
            yield
            # Not on an error: the local copy may then be the only one.
            if not self._is_local:
                shutil.rmtree(self._local)

    def begin(self, name: str, case: Case, fresh: bool) -> Path:
        """Claims a folder. Unless `fresh`, it keeps the files of an unfinished attempt."""
        folder, remote = self._local / name, f"{self._root}/{name}"
        if self._fs.exists(f"{remote}/{RESULT}"):
            self._fs.rm(f"{remote}/{RESULT}")
        if fresh and self._fs.exists(remote):
            self._fs.rm(remote, recursive=True)
        folder.mkdir(exist_ok=True)
        if not self._is_local and self._fs.exists(f"{remote}/{METRICS}"):
            self._fs.get_file(f"{remote}/{METRICS}", str(folder / METRICS))
        header = {"format": FORMAT, "fingerprint": case.fingerprint, "config": case.config}
        write_atomically(folder / CONFIG, _pretty(header))
        self.sync(name)
        return folder

    def sync(self, name: str) -> None:
        """Copies a running case's files out. A failure is left for `finish` to try again."""
        try:
            self._upload(self._local / name)
        except Exception as error:
            _log.warning("Could not copy results to %s, and will try again: %s", self.url, error)

    def finish(self, name: str, case: Case, result: dict[str, Any]) -> Record:
        folder = self._local / name
        record = Record(self._fs, f"{self._root}/{name}", case.fingerprint, case.config, result)
        self._rows[name] = summary_row(record)
        try:
            write_atomically(folder / RESULT, _pretty(result))
            write_atomically(self._local / "summary.csv", summary_csv(list(self._rows.values())))
            self._upload(folder)
            self._upload(self._local / "summary.csv")
        except Exception as error:
            raise Error(
                f"Could not write results to {self.url}: {error}. What there is lies in {folder}."
            ) from error
        if not self._is_local:
            shutil.rmtree(folder)
        return record

    def _upload(self, source: Path) -> None:
        if self._is_local:
            return
        files = [path for path in (source, *source.rglob("*")) if path.is_file()]
        # The result goes last, since it says that the rest is there.
        for file in sorted(files, key=lambda path: path.name == RESULT):
            stat = file.stat()
            if self._uploaded.get(file) != (stat.st_mtime_ns, stat.st_size):
                target = f"{self._root}/{file.relative_to(self._local).as_posix()}"
                self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._fs.put_file(str(file), target)
                self._uploaded[file] = stat.st_mtime_ns, stat.st_size


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
