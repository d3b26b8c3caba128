"""Planned functions on real workers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from planner_models import mlp_init, mlp_step

import xla_orch as xo

WIDTHS = (256, 2048, 256)
BATCH = np.random.default_rng(0).normal(size=(8, WIDTHS[0])).astype(np.float32)


def init():
    return mlp_init(jax.random.key(0), WIDTHS)


def specs_of(tree):
    return jax.tree.map(lambda array: array.spec, tree)


@pytest.fixture
def mesh(cluster):
    return cluster.mesh({"x": 4})


@pytest.mark.core
@pytest.mark.parametrize(
    ("given", "strategy"),
    [("auto", "tensor parallel"), ((([P("x"), P("x")], "auto"), P("x")), "fully sharded")],
)
def test_state_is_born_sharded_keeps_its_sharding_and_gives_the_same_numbers(
    cluster, mesh, given, strategy
):
    step = mesh.jit(mlp_step, in_shardings=given, donate_argnums=0)
    plan = step.plan(jax.eval_shape(init), BATCH)
    assert plan.strategy.startswith(strategy) or cluster.platform != "cpu"
    assert plan.memory < plan.memory_limit  # the device's own
    state, expected = mesh.jit(init, out_shardings=plan.in_shardings[0])(), init()
    with cluster.no_compile():
        for _ in range(3):
            state, loss = step(state, BATCH)
            expected, expected_loss = jax.jit(mlp_step)(expected, BATCH)
            assert specs_of(state) == plan.in_shardings[0]
            assert float(loss) == pytest.approx(float(expected_loss), rel=1e-4)
    for ours, theirs in zip(xo.get(state[1][0].mu), expected[1][0].mu, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    before = cluster.stats().messages
    state, _ = step(state, BATCH)
    assert cluster.stats().messages - before <= 2 * 4


def test_state_that_lies_otherwise_is_moved_once_and_stays_for_other_batches(mesh):
    step = mesh.jit(mlp_step, in_shardings="auto", donate_argnums=0)
    first = mesh.put(init())
    state, loss = step(first, BATCH)
    assert specs_of(state[0]) == [P(None, "x"), P("x")]
    assert float(loss) == pytest.approx(float(mlp_step(init(), BATCH)[1]), rel=1e-5)
    with pytest.raises(xo.ConfigError, match=r"deleted|donated"):
        step(first, BATCH)
    many = jax.ShapeDtypeStruct((1 << 16, WIDTHS[0]), np.float32)
    assert step.plan(state, many).in_shardings[0] == specs_of(state)


def test_an_array_that_is_resharded_on_every_call_costs_a_warning(mesh):
    forward = mesh.jit(lambda w, x: x @ w, in_shardings="auto")
    weight = mesh.put(np.ones((256, 8192), np.float32))
    forward(weight, BATCH)
    with pytest.warns(RuntimeWarning, match="reshards w on every call"):
        result = forward(weight, BATCH)
    np.testing.assert_allclose(xo.get(result)[:, 0], BATCH.sum(1), atol=1e-4)


def test_static_keyword_key_and_unused_arguments_work_and_finalists_are_timed(mesh):
    def noisy(x, power, unused, *, key, scale):
        return jnp.tanh(x @ x.T).sum(1) ** power * scale + jax.random.normal(key, x.shape[:1])

    planned = mesh.jit(noisy, in_shardings="auto", static_argnums=1, measure=True)
    arguments, keywords = (BATCH, 2, np.ones(3)), {"key": jax.random.key(1), "scale": 0.5}
    result = planned(*arguments, **keywords)
    np.testing.assert_allclose(xo.get(result), noisy(*arguments, **keywords), rtol=1e-4)
    candidates = planned.plan(*arguments, **keywords).candidates
    assert all(each.measured_seconds for each in candidates if each.fits)


def test_timing_picks_among_the_plans_that_fit(mesh):
    like = jax.eval_shape(mlp_init_small), np.ones((2048, 128), np.float32)
    plan = mesh.jit(mlp_step, in_shardings="auto", donate_argnums=(0, 1), measure=True).plan(*like)
    times = [each.measured_seconds for each in plan.candidates if each.fits]
    assert len(times) > 1 and times == sorted(times)


def mlp_init_small():
    return mlp_init(jax.random.key(0), (128, 256, 128))


def test_a_function_traced_on_the_workers_is_planned_too(mesh):
    step = mesh.jit(mlp_step, in_shardings=(([P("x"), P("x")], "auto"), P("x")), trace="worker")
    _, loss = step(init(), BATCH)
    assert float(loss) == pytest.approx(float(mlp_step(init(), BATCH)[1]), rel=1e-5)
