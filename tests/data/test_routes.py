"""Routes are carried out on NumPy arrays here, with no workers."""

import math

import numpy as np
import pytest

from xla_orch.protocol import _routes
from xla_orch.protocol._arrays import ArraySpec, MeshSpec, Sharding, shard_index, shard_shape
from xla_orch.protocol._routes import Reshard, route

ONE_HOST = ["here"] * 12


def mesh(ranks, **axes):
    return MeshSpec(tuple(axes), tuple(axes.values()), ("Auto",) * len(axes), tuple(ranks))


def array(shape, *spec, dtype="int32"):
    return ArraySpec(shape, dtype, sharding=Sharding(spec))


def random_mesh(rng):
    a, b = rng.choice([(1, 1), (2, 1), (3, 1), (2, 2), (2, 3), (3, 4), (1, 4)]).tolist()
    return mesh(rng.permutation(12)[: a * b].tolist(), a=a, b=b)


def random_array(rng, shape):
    spec = [()] * len(shape)
    for axis in rng.permutation(["a", "b"]).tolist():
        if (dim := rng.integers(len(shape) + 1)) < len(shape):
            spec[dim] += (axis,)
    return array(shape, *spec)


def sent(lanes):
    return sum(piece.nbytes for lane in lanes for bundle in lane.bundles for piece in bundle)


@pytest.mark.parametrize("seed", range(8))
def test_each_element_arrives_once_and_only_if_it_is_not_there(seed, monkeypatch):
    monkeypatch.setattr(_routes, "BUNDLE_BYTES", 400)
    rng = np.random.default_rng(seed)
    for _ in range(25):
        source, target = random_mesh(rng), random_mesh(rng)
        shapes = [tuple(rng.choice([12, 12, 24, 0], rng.integers(4)).tolist()) for _ in range(3)]
        before, after = (tuple(random_array(rng, shape) for shape in shapes) for _ in "12")
        plan = Reshard(source, target, before, after, int(rng.integers(1, 5)))
        hosts = rng.choice(["x", "y", "z"], 12).tolist()
        routes = {rank: route(plan, rank, hosts) for rank in plan.ranks}
        values = [np.arange(1, math.prod(shape) + 1).reshape(shape) for shape in shapes]

        def shard(side, on, rank, leaf, values=values):
            return values[leaf][(*shard_index(side[leaf], on, on.ranks.index(rank)), ...)]

        for rank in target.ranks:
            got = [np.zeros(shard_shape(a, target), int) for a in after]
            for leaf in routes[rank].kept:
                got[leaf] += shard(before, source, rank, leaf)
            for leaf, there, here in routes[rank].local:
                got[leaf][here] += shard(before, source, rank, leaf)[there]
            for lane in routes[rank].incoming:
                [twin] = [x for x in routes[lane.peer].outgoing if x[:2] == (rank, lane.stream)]
                assert lane.stream < plan.streams
                for ours, theirs in zip(lane.bundles, twin.bundles, strict=True):
                    assert sent([lane._replace(bundles=[ours])]) <= 400
                    for here, there in zip(ours, theirs, strict=True):
                        part = shard(before, source, lane.peer, there.leaf)[there.where]
                        got[here.leaf][here.where] += part
            lacking = 0
            for leaf, found in enumerate(got):
                np.testing.assert_array_equal(found, shard(after, target, rank, leaf))
                had = shard(before, source, rank, leaf) if rank in source.ranks else []
                lacking += 4 * np.count_nonzero(~np.isin(found, had))
            assert sent(routes[rank].incoming) == lacking
        lanes = [sum(len(found[side]) for found in routes.values()) for side in (0, 1)]
        assert lanes[0] == lanes[1]
        assert all(routes[rank].outgoing for rank in {*source.ranks} - {*target.ranks})


def test_small_leaves_travel_together():
    before, after = (array((8, 8), "a"),) * 1000, (array((8, 8), None, "a"),) * 1000
    plan = Reshard(mesh([0, 1], a=2), mesh([2, 3], a=2), before, after, streams=1)
    assert [len(lane.bundles) for lane in route(plan, 0, ONE_HOST).outgoing] == [2, 2]


@pytest.mark.parametrize(
    ("streams", "hosts", "lanes"), [(8, "aa", 8), (None, "aa", 1), (None, "ab", 4)]
)
def test_streams_share_the_bytes_evenly(streams, hosts, lanes):
    whole = (array((4096, 4096)),)
    outgoing = route(Reshard(mesh([0], a=1), mesh([1], a=1), whole, whole, streams), 0, hosts)[0]
    assert [sent([lane]) for lane in outgoing] == [(64 << 20) // lanes] * lanes


def test_replicas_share_the_work_and_a_near_one_is_preferred():
    leaves = (array((4,)),) * 2
    plan = Reshard(mesh([0, 1], a=2), mesh([2], a=1), leaves, leaves)
    assert [sent(route(plan, rank, "aaa").outgoing) for rank in (0, 1)] == [16, 16]
    assert [sent(route(plan, rank, "abb").outgoing) for rank in (0, 1)] == [0, 32]


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_narrower_dtype_crosses(dtypes):
    before, after = ((array((100,), dtype=dtype),) for dtype in dtypes)
    plan = Reshard(mesh([0], a=1), mesh([1], a=1), before, after)
    assert sent(route(plan, 0, ONE_HOST).outgoing) == 200
