"""The PyTorch front end under `shardings="auto"`."""

import copy

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import xla_orch as xo

torch = pytest.importorskip("torch")
pytorch = pytest.importorskip("xla_orch.pytorch", exc_type=ImportError)
nn = torch.nn


def loss_fn(module, batch):
    return nn.functional.mse_loss(module(batch[0]), batch[1])


def predict(module, batch):
    return module(batch[0])


def test_a_trainer_is_planned_and_matches_eager_pytorch(cluster):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(64, 1024, 3, bias=False),
        nn.BatchNorm2d(1024),
        nn.ReLU(),
        nn.Conv2d(1024, 64, 3),
        nn.Flatten(),
    )
    eager, batch = copy.deepcopy(module), (torch.randn(4, 64, 5, 5), torch.randn(4, 64))
    optimizers = [torch.optim.SGD(each.parameters(), 1e-3, 0.9) for each in (module, eager)]
    trainer = pytorch.Trainer(
        module, optimizers[0], loss_fn, cluster.mesh({"x": 4}), shardings="auto"
    )
    for rows in (4, 4, 3):
        part = batch[0][:rows], batch[1][:rows]
        optimizers[1].zero_grad()
        (expected := loss_fn(eager, part)).backward()
        optimizers[1].step()
        assert float(trainer.step(part)) == pytest.approx(expected.item(), rel=1e-3)
        state = trainer.state
        assert state["module"]["0.weight"].spec == state["module"]["1.running_var"].spec == P("x")
        assert state["optimizer"]["3.weight"]["momentum_buffer"].spec == P(None, "x")
    assert trainer.plan(batch).strategy == "tensor parallel over x"
    trainer.load_state_dict(trainer.state_dict())
    expected = predict(eager.eval(), batch).detach()
    np.testing.assert_allclose(xo.get(trainer.evaluate(predict, batch)), expected, atol=1e-3)


def test_a_resident_module_is_planned_within_a_limit(cluster):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)).eval()
    mesh, x = cluster.mesh({"x": 4}), torch.randn(2, 256)
    resident = pytorch.jit(module, mesh, shardings="auto", planner={"memory_limit": "2MiB"})
    np.testing.assert_allclose(xo.get(resident(x)), module(x).detach(), atol=1e-5)
    assert all("x" in resident.state[name].spec for name in ("0.weight", "2.weight"))
    with pytest.raises(xo.ConfigError, match='needs shardings="auto"'):
        pytorch.jit(module, mesh, planner={"memory_limit": "2MiB"})
