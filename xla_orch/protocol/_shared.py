"""Large arrays between processes of one host, in memory that the driver lends.

A segment is an anonymous file of the driver's, which a worker opens through /proc. Its first page
has a byte for each worker that reads it, and the data follows. See driver/_lending.py.
"""

import ctypes
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

HEADER = mmap.ALLOCATIONGRANULARITY
FREE, SENT, HELD = 0, 1, 2


class Place(NamedTuple):
    path: str
    size: int


def identity() -> tuple[str, int, int] | None:
    """Equal for processes that can open each other's files by process id."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read(), os.stat("/proc/self/ns/pid").st_ino, os.geteuid()
    except OSError:
        return None


def anonymous_file() -> int | None:
    """A descriptor, or None where the system gives none."""
    # Through the C library, since conda's Python has no os.memfd_create. The flag is CLOEXEC.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = create(b"xla_orch", 1) if create else -1
    return None if descriptor < 0 else descriptor


def can_reach(lender: tuple[str, int, int], path: str, token: bytes) -> bool:
    try:
        if identity() != lender:
            return False
        with open(path, "r+b") as file:
            return file.read(len(token)) == token
    except OSError:
        return False


def borrow(place: Place, readers: tuple[int, ...]) -> memoryview:
    """On a worker: the data, which the driver may reuse once nothing here refers to it."""
    with open(place.path, "r+b", buffering=0) as file:
        header = mmap.mmap(file.fileno(), HEADER)
        data = mmap.mmap(file.fileno(), place.size, access=mmap.ACCESS_READ, offset=HEADER)
    slot, pid = readers.index(os.getpid()), os.getpid()
    header[slot] = HELD
    weakref.finalize(data, _give_back, header, slot, pid).atexit = False
    return memoryview(data)


def _give_back(header: mmap.mmap, slot: int, pid: int) -> None:
    if os.getpid() == pid:  # and not a child that inherited the mapping
        header[slot] = FREE


def write(place: Place, shape: tuple[int, ...], index: tuple[slice, ...], part: np.ndarray) -> None:
    """On a worker: puts a shard where it belongs in the whole array."""
    with open(place.path, "r+b", buffering=0) as file:
        data = mmap.mmap(file.fileno(), place.size, offset=HEADER)
    target = np.ndarray(shape, part.dtype, data)[index]
    if target.flags.c_contiguous:  # one call maps the pages far faster than a fault for each
        start = target.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
        populate(data, start, target.nbytes)
    np.copyto(target, part)


def populate(data: mmap.mmap, start: int, size: int) -> None:
    lead = start % mmap.PAGESIZE
    try:  # noqa: SIM105
        data.madvise(22, start - lead, size + lead)  # MADV_POPULATE_READ, since Linux 5.14
    except OSError:
        pass
