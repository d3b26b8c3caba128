import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import xla_orch as xo

CACHE = np.arange(8 * 4 * 8, dtype=np.float32).reshape(8, 4, 8)


def memory_kinds(mesh, x):
    return set(mesh.run(lambda x: x.addressable_data(0).sharding.memory_kind, x))


def test_arrays_go_to_their_own_hosts_and_come_back(any_cluster):
    mesh, before = any_cluster.mesh({"a": 2, "b": 2}), any_cluster.stats()
    values = {"k": CACHE.astype(jnp.bfloat16), "key": jax.random.key(3)}
    tree = mesh.put(values, {"k": P("a", "b"), "key": P()})
    parked = xo.offload({**tree, "note": "text"})
    assert parked.pop("note") == "text"
    with pytest.raises(xo.ConfigError, match=r"donated to xo\.offload"):
        xo.get(tree)
    assert memory_kinds(mesh, parked["k"]) == {"pinned_host"}
    assert (any_cluster.stats() - before).live_arrays == 8
    for _ in range(2):
        back = mesh.put(parked)
        assert (back["k"].spec, memory_kinds(mesh, back["k"])) == (P("a", "b"), {"device"})
        doubled = mesh.jit(lambda x: x * 2, donate_argnums=0)(back["k"])
        np.testing.assert_array_equal(doubled, values["k"] * 2)
    assert xo.get(back["key"]) == values["key"]
    np.testing.assert_array_equal(parked["k"], values["k"])
    assert (any_cluster.stats() - before).sent_bytes == 0

    other = any_cluster.mesh({"c": 2}, ranks=[2, 3])
    np.testing.assert_array_equal(other.put(parked["k"], P(None, None, "c")), values["k"])
    with pytest.raises(xo.ConfigError, match="host memory"):
        other.put(parked["k"], P(), collectives=True)
    del parked, back, doubled
    assert (any_cluster.stats() - before).live_arrays == 0


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_pages_come_back_into_other_slots_in_place(any_cluster, dtype):
    mesh, values = any_cluster.mesh({"heads": 4}), [CACHE.astype(dtype), -CACHE.astype(dtype)]
    cache = mesh.jit(jax.lax.optimization_barrier)(mesh.put(values, P(None, "heads")))

    def addresses(cache):
        return mesh.run(lambda c: [x.addressable_data(0).unsafe_buffer_pointer() for x in c], cache)

    where = addresses(cache)
    parked = xo.offload(cache, pages=[5, 1])
    assert (parked[0].shape, memory_kinds(mesh, parked[0])) == ((2, 4, 8), {"pinned_host"})
    old, cache = cache, mesh.put(parked, into=cache, pages=[1, 7])
    before = any_cluster.stats()
    cache = mesh.put(xo.offload(cache, pages=[0, 2]), into=cache, pages=[3, 4], donate=True)
    assert (any_cluster.stats() - before).compiles == 0
    assert old[0].is_deleted()
    assert addresses(cache) == where
    for found, value in zip(xo.get(cache), values, strict=True):
        np.testing.assert_array_equal(found, value[[0, 5, 2, 0, 2, 5, 6, 1]])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_pages_along_a_split_axis_go_to_another_mesh(cluster, kind):
    left, right = (cluster.mesh({"a": 2}, ranks=r, axis_types=kind) for r in ([0, 1], [2, 3]))
    parked = xo.offload(left.put(CACHE, P(None, None, "a")), pages=np.array([7, 0, 7]), axis=-1)
    empty = right.put(np.zeros_like(CACHE), P(None, None, "a"))
    cache = right.put(parked, into=empty, pages=range(3, 6), axis=2)
    expected = np.zeros_like(CACHE)
    expected[..., 3:6] = CACHE[..., [7, 0, 7]]
    assert cache.spec == P(None, None, "a")
    np.testing.assert_array_equal(cache, expected)
    cache = right.put(xo.offload(cache, pages=[]), into=cache, pages=[])
    np.testing.assert_array_equal(cache, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pages": [0, 8]}, "8 pages along axis 0, and so no page 8"),
        ({"pages": [-1, 0]}, "no page -1"),
        ({"pages": [1, 1]}, "a slot twice"),
        ({"pages": [0.0, 1.0]}, "sequence of integers"),
        ({"pages": [0]}, r"float32\[2,4,8\], and 1 pages"),
        ({"pages": [0, 1], "axis": 3}, "no axis 3"),
        ({"pages": [0, 1], "specs": P()}, "give neither"),
        ({}, "go together"),
    ],
)
def test_a_mistake_leaves_the_cache_as_it_was(cluster, options, message):
    mesh = cluster.mesh({"heads": 4})
    cache = mesh.put(CACHE, P(None, "heads"))
    with pytest.raises(xo.ConfigError, match=message):
        mesh.put(CACHE[:2], into=cache, **options)
    np.testing.assert_array_equal(cache, CACHE)


def test_only_live_arrays_on_workers_are_offloaded(cluster):
    mesh = cluster.mesh({"a": 4})
    live, dead = mesh.put([1, 2])
    dead.delete()
    with pytest.raises(xo.ConfigError, match=r"tree\[1\].*deleted"):
        xo.offload([live, dead])
    with pytest.raises(xo.ConfigError, match=r"ndarray, not an xo\.Array"):
        xo.offload(CACHE)
    assert live.item() == 1
