"""One lane over a real connection, with no workers."""

import errno
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from xla_orch.actors import _lanes, _writer
from xla_orch.protocol._arrays import ArraySpec, MeshSpec, Sharding, shard_shape
from xla_orch.protocol._routes import Reshard, route

SOURCE, TARGET = MeshSpec(("a",), (1,), ("Auto",), (0,)), MeshSpec(("a",), (2,), ("Auto",), (2, 1))
RNG = np.random.default_rng(0)
# Long runs, short ones, more of them than one system call takes, and sizes that break alignment.
SHAPES = [(3, 50, 4098), (3, 2), (1, 2), (2000, 1026), (5, 6), (2, 2_400_002), (64, 4096)]
DTYPES = ["float32", "uint8", "float64", "float32", "int16", "uint8", "int32"]
VALUES = [RNG.integers(200, size=s).astype(d) for s, d in zip(SHAPES, DTYPES, strict=True)]


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        yield sender, receiver


def lanes():
    before = tuple(ArraySpec(v.shape, v.dtype.name, sharding=Sharding()) for v in VALUES)
    after = tuple(
        a._replace(sharding=Sharding((None,) * (len(a.shape) - 1) + ("a",))) for a in before
    )
    plan = Reshard(SOURCE, TARGET, before, after, streams=1)
    [outgoing] = [lane for lane in route(plan, 0, "hhh").outgoing if lane.peer == 1]
    shards = [np.zeros(shard_shape(array, TARGET), array.dtype) for array in after]
    return outgoing, route(plan, 1, "hhh").incoming[0], shards


@pytest.mark.parametrize("vmsplice", [_writer._vmsplice, None, lambda *_: -1])
def test_the_source_is_free_to_change_once_it_is_sent(ends, monkeypatch, vmsplice):
    monkeypatch.setattr(_writer, "_vmsplice", vmsplice)
    (outgoing, incoming, shards), source = lanes(), [value.copy() for value in VALUES]
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(_lanes.receive, ends[1], 7, incoming, shards)
        _lanes.send(ends[0], 7, outgoing, source)
        for value in source:
            value.fill(0)
        received.result()
    for shard, value in zip(shards, VALUES, strict=True):
        np.testing.assert_array_equal(shard, value[..., value.shape[-1] // 2 :])


@pytest.mark.parametrize(("seq", "message"), [(7, "closed"), (8, "carried instruction")])
def test_a_short_or_foreign_lane_is_an_error(ends, seq, message):
    outgoing, incoming, shards = lanes()
    ends[0].sendall(_lanes._HEADER.pack(seq, _lanes.size(outgoing), 0) + bytes(1000))
    ends[0].shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionError, match=message):
        _lanes.receive(ends[1], 7, incoming, shards)


@pytest.mark.parametrize("lend", [False, True])
def test_a_closed_connection_stops_the_writer(ends, lend):
    ends[0].shutdown(socket.SHUT_WR)
    writer = _writer.Writer(ends[0], lend)
    with pytest.raises(ConnectionError) as caught:
        writer.write(VALUES[:1])
    writer.close()
    assert caught.value.errno == errno.EPIPE
