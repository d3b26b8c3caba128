"""The bytes of one transfer on one connection: a header, and then the pieces with no framing.

The receiver answers each bundle with a byte. Until then the socket may use the sender's memory.
"""

import contextlib
import pickle
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xla_orch.actors._writer import Writer, run_of
from xla_orch.protocol._instructions import Fault
from xla_orch.protocol._routes import BUNDLE_BYTES, BUNDLE_PIECES, Lane, Piece
from xla_orch.protocol._wire import ProtocolError

Shards = Mapping[int, np.ndarray]  # by leaf

# The instruction, the bytes of its pieces, and those of a Fault that comes in their place.
_HEADER = struct.Struct("<QQI")
_SCRATCH = BUNDLE_BYTES + 16 * BUNDLE_PIECES  # with room to align each piece
_WINDOW = 4  # bundles on their way
_LONG_RUN = 4096  # shorter ones are gathered by NumPy, which does it faster than the kernel
_LEND = 1 << 18  # below this, a lane is copied sooner than lent


def size(lane: Lane) -> int:
    return sum(piece.nbytes for bundle in lane.bundles for piece in bundle)


def send(connection: socket.socket, seq: int, lane: Lane, shards: Shards | Fault) -> None:
    if isinstance(shards, Fault):
        fault = pickle.dumps(shards)
        connection.sendall(_HEADER.pack(seq, size(lane), len(fault)) + fault)
        return
    connection.sendall(_HEADER.pack(seq, total := size(lane), 0))
    scratch = np.empty((min(len(lane.bundles), _WINDOW), _SCRATCH), np.uint8)
    answered = 0
    with contextlib.closing(Writer(connection, lend=total >= _LEND)) as writer:
        for number, bundle in enumerate(lane.bundles):
            if number - answered == _WINDOW:
                answered += _answers(connection)
            writer.write(_gathered(bundle, shards, scratch[number % _WINDOW]))
    while answered < len(lane.bundles):
        answered += _answers(connection)


def _answers(connection: socket.socket) -> int:
    if not (count := len(connection.recv(_WINDOW))):
        raise ConnectionError("it was closed")
    return count


def _gathered(bundle: Sequence[Piece], shards: Shards, scratch: np.ndarray) -> list[np.ndarray]:
    """The pieces as they travel: where they lie, or else copied into `scratch`."""
    arrays, start, used = [], 0, 0
    for leaf, where, dtype, nbytes in bundle:
        part = shards[leaf][where] if where else shards[leaf]
        direct = part.dtype == dtype and run_of(part)[0] >= _LONG_RUN
        if start < used and (direct or used % dtype.itemsize):
            arrays.append(scratch[start:used])
            start = used = used + -used % 16
        if direct:
            arrays.append(part)
        else:
            cast_into(np.ndarray(part.shape, dtype, scratch, used), part)
            used += nbytes
    return [*arrays, scratch[start:used]] if start < used else arrays


def receive(connection: socket.socket, seq: int, lane: Lane, shards: Shards) -> float | Fault:
    """Fills the lane's part of `shards`. Returns when its first byte came, by perf_counter."""
    _fill(connection, [memoryview(header := bytearray(_HEADER.size))])
    began = time.perf_counter()
    *found, fault_size = _HEADER.unpack(header)
    if found != (expected := [seq, size(lane)]):
        raise ProtocolError(f"it carried instruction and size {found}, and not {expected}")
    if fault_size:
        _fill(connection, [memoryview(fault := bytearray(fault_size))])
        return pickle.loads(fault)
    scratch = np.empty(_SCRATCH, np.uint8)
    for bundle in lane.bundles:
        buffers, staged = _buffers(bundle, shards, scratch)
        _fill(connection, buffers)
        connection.sendall(b"+")
        for part, stand_in in staged:
            cast_into(part, stand_in)
    return began


def cast_into(target: np.ndarray, values: np.ndarray) -> None:
    if target.dtype == values.dtype:
        target[...] = values
        return
    with np.errstate(all="ignore"):
        np.copyto(target, values, casting="unsafe")


def _buffers(
    bundle: Sequence[Piece], shards: Shards, scratch: np.ndarray
) -> tuple[list[Any], list[tuple[np.ndarray, np.ndarray]]]:
    """Where each piece's bytes land, and the pieces for which that is in `scratch`."""
    buffers, staged, used = [], [], 0
    for leaf, where, dtype, nbytes in bundle:
        part = shards[leaf][where] if where else shards[leaf]
        if part.flags.c_contiguous and part.dtype == dtype:
            buffers.append(np.frombuffer(part, np.uint8))
        else:
            buffers.append(scratch[used : used + nbytes])
            staged.append((part, np.ndarray(part.shape, dtype, scratch, used)))
            used += nbytes + -nbytes % 16
    return buffers, staged


def _fill(connection: socket.socket, buffers: list[Any]) -> None:
    while buffers:
        if not (count := connection.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]):
            raise ConnectionError("it was closed")
        done = 0
        while done < len(buffers) and count >= len(buffers[done]):
            count -= len(buffers[done])
            done += 1
        buffers = buffers[done:]
        if count:
            buffers[0] = buffers[0][count:]
