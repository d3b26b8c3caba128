"""Writes strided arrays to a socket with no copy of our own, and on Linux none by the kernel."""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

_IOV_MAX = 1024
_PIPE_BYTES = 1 << 20

_libc = ctypes.CDLL(None, use_errno=True)


def _function(name: str, *argtypes: Any) -> Any:
    if function := getattr(_libc, name, None):
        function.argtypes = [ctypes.c_int, ctypes.c_void_p, *argtypes]
        function.restype = ctypes.c_ssize_t
    return function


_writev = _function("writev", ctypes.c_int)
_vmsplice = _function("vmsplice", ctypes.c_size_t, ctypes.c_uint)


def run_of(array: np.ndarray) -> tuple[int, int]:
    """The bytes that lie together in row-major order, and the dimensions outside them."""
    size, dim, shape, strides = array.itemsize, array.ndim, array.shape, array.strides
    while dim and (strides[dim - 1] == size or shape[dim - 1] == 1):
        dim -= 1
        size *= shape[dim]
    return size, dim


class Writer:
    """With `lend`, the socket refers to the arrays' own pages, which more than doubles the rate.

    The caller must then keep them alive and unchanged until the other end has read them.
    """

    def __init__(self, connection: socket.socket, lend: bool) -> None:
        self._socket = connection.fileno()
        self._pipe: tuple[int, ...] = ()
        if lend and _vmsplice:
            with contextlib.suppress(OSError):  # it works at any size, and without a pipe
                self._pipe = os.pipe()
                fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def close(self) -> None:
        ends, self._pipe = self._pipe, ()
        for end in ends:
            os.close(end)

    def write(self, arrays: Sequence[np.ndarray]) -> None:
        runs = np.concatenate([_runs(array) for array in arrays])
        while len(runs):
            count = self._write_some(runs.ctypes.data, min(len(runs), _IOV_MAX))
            ends = runs[:_IOV_MAX, 1].cumsum()
            done = int(ends.searchsorted(count, "right"))
            runs = runs[done:]
            if count := count - (int(ends[done - 1]) if done else 0):
                runs[0] += (count, -count)

    def _write_some(self, runs: int, length: int) -> int:
        if self._pipe:
            if (count := _vmsplice(self._pipe[1], runs, length, 0)) > 0:
                left = count
                while left:
                    left -= os.splice(self._pipe[0], self._socket, left)
                return count
            self.close()  # a sandbox without the call, or memory that a device's driver owns
        if (count := _writev(self._socket, runs, length)) >= 0:
            return count
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
        return 0


def _runs(array: np.ndarray) -> np.ndarray:
    """Rows of an address and a length, which is the layout of C's `struct iovec`."""
    size, dims = run_of(array)
    runs = np.empty((*array.shape[:dims], 2), np.intp)
    runs[...] = array.ctypes.data, size
    for dim in range(dims):
        steps = np.arange(array.shape[dim]) * array.strides[dim]
        runs[..., 0] += steps.reshape(-1, *[1] * (dims - dim - 1))
    return runs.reshape(-1, 2)
