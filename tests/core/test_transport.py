"""The two detours that bytes may take: a relay on the workers' host, and shared memory."""

import gc
import os
import signal
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import xla_orch as xo

BIG = np.random.default_rng(0).random((2048, 2048), np.float32)


def test_a_relay_carries_one_message_for_all_the_workers_of_a_host(
    new_cluster, monkeypatch, capsys
):
    monkeypatch.setattr("xla_orch.driver._launch._RELAY_FROM", 2)
    cluster = new_cluster(devices=3)
    cluster._lender.close()  # so that large arrays pass through the relay
    mesh, lone = cluster.mesh({"data": 3}), cluster.mesh({"data": 1}, ranks=[2])
    step = mesh.jit(lambda total, x: total + x.sum(), in_shardings=(P(), P("data")))
    total = step(step(np.float32(0), np.arange(3.0)), np.arange(3.0))
    sent = cluster._stream.outbox.messages
    for _ in range(598):
        total = step(total, np.arange(3.0))
    assert cluster._stream.outbox.messages - sent == 598
    assert xo.get(total) == 1800
    np.testing.assert_array_equal(mesh.put(BIG[:300], P("data")), BIG[:300])
    assert lone.run(print, "hello") == [None]
    assert "[rank 2] hello" in capsys.readouterr().out

    os.kill(cluster.workers[2].pid, signal.SIGSTOP)
    stuck = lone.put(BIG)  # more than the relay's socket to it holds
    assert float(cluster.mesh({"data": 2}, ranks=[0, 1]).put(5.0)) == 5
    os.kill(cluster.workers[2].pid, signal.SIGKILL)
    with pytest.raises(xo.WorkerLost) as raised:
        xo.get(stuck)
    assert raised.value.ranks == [2]


@pytest.mark.core
@pytest.mark.parametrize("spec", [P(), P("data"), P("model", "data")])
def test_large_arrays_survive_the_reuse_of_shared_memory(cluster, spec):
    mesh = cluster.mesh({"data": 2, "model": 2})
    double = mesh.jit(lambda x: x * 2, in_shardings=spec, out_shardings=spec, donate_argnums=0)
    cluster.stats()
    spent, buffer, kept = cluster._stream.links[0].spent, np.empty_like(BIG), []
    for round_ in range(4):
        np.add(BIG, round_, out=buffer)
        stays, goes = mesh.put([buffer, buffer], spec)
        kept.append((stays, xo.get(double(goes)), xo.get_async(double(buffer))))
        xo.get(stays)[:] = -1  # a result is the caller's own
    for round_, (stays, value, future) in enumerate(kept):
        np.testing.assert_array_equal(stays, BIG + round_)
        np.testing.assert_array_equal(value, (BIG + round_) * 2)
        np.testing.assert_array_equal(future.result(), value)
    if cluster._lender.reaches(mesh.ranks):
        assert cluster._stream.links[0].spent - spent < BIG.nbytes


def test_shared_memory_is_reused_and_then_given_up(cluster, monkeypatch):
    mesh, lender = cluster.mesh({"data": 4}), cluster._lender
    cluster.stats()
    if not lender.reaches(mesh.ranks):
        assert cluster.platform != "cpu" or sys.platform != "linux"
        pytest.skip("the workers are on other hosts")
    half = BIG.astype(jnp.bfloat16)
    for _ in range(12):
        assert (xo.get(mesh.put(half)) == half).all()
    assert 0 < sum(segment.place.size == half.nbytes for segment in lender._segments) < 12
    held = mesh.put(BIG)
    monkeypatch.setattr("xla_orch.driver._lending._KEEP_SECONDS", 0)
    gc.collect()
    while lender._segments:  # pytest-timeout ends this
        time.sleep(0.1)
    np.testing.assert_array_equal(held, BIG)
