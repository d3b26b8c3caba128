"""The trainer on real workers, against eager PyTorch."""

import copy
import functools
import io

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import xla_orch as xo
from xla_orch.pytorch import Trainer


class Net(nn.Module):
    """With batch norm, a weight tied to another, and a layer that is never used."""

    def __init__(self):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(12, 8), nn.Linear(8, 8, bias=False)
        self.norm, self.head, self.unused = nn.BatchNorm1d(8), nn.Linear(8, 12), nn.Linear(2, 2)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embed(tokens))).tanh())


def loss_fn(module, batch):
    return F.cross_entropy(module(batch["x"]).float(), batch["y"])


def batches(count, rows=8):
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        yield {key: torch.randint(12, (rows,), generator=generator) for key in "xy"}


def pair(make, dtype=torch.float32):
    """Two equal modules, each with its optimiser."""
    torch.manual_seed(0)
    module = Net().to(dtype)
    return [(each, make(each.parameters())) for each in (module, copy.deepcopy(module))]


def eager_step(module, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_fn(module, batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_state_matches(trainer, module, optimizer, tolerance=1e-4):
    state, expected = trainer.state_dict(), optimizer.state_dict()
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    close(state["module"], module.state_dict())
    close(state["optimizer"]["state"], expected["state"])
    assert state["optimizer"]["param_groups"] == expected["param_groups"]


def two_groups(kind, first, second):
    def make(parameters):
        parameters = list(parameters)
        return kind([{"params": parameters[:2], **first}, {"params": parameters[2:], **second}])

    return make


OPTIMIZERS = {
    "SGD": two_groups(
        SGD,
        {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01},
        {"lr": 0.05, "momentum": 0.8, "nesterov": True},
    ),
    "Adam": two_groups(
        Adam, {"lr": 0.01, "weight_decay": 0.1}, {"betas": (0.0, 0.5), "amsgrad": True}
    ),
    "AdamW": two_groups(AdamW, {"lr": 0.01, "weight_decay": 0.5}, {"maximize": True, "eps": 0.01}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_ten_steps_match_eager_under_a_warm_up_from_zero(mesh, name):
    ours, eager = pair(OPTIMIZERS[name])
    untouched = copy.deepcopy(ours[0].state_dict())
    schedules = [lr_scheduler.LambdaLR(each[1], lambda i: min(i / 4, 1)) for each in (ours, eager)]
    trainer = Trainer(*ours, loss_fn, mesh)
    for step, batch in enumerate(batches(10)):
        before = trainer.state["module"]["embed.weight"]
        assert float(trainer.step(batch)) == pytest.approx(eager_step(*eager, batch), rel=1e-4)
        for schedule in schedules:
            schedule.step()
        if step == 0:
            first = mesh.cluster.stats()
    last = mesh.cluster.stats()
    assert (last.compiles, last.cache_hits) == (first.compiles, first.cache_hits)
    assert last.programs["train_step"].calls == first.programs["train_step"].calls + 9
    assert_state_matches(trainer, *eager)
    state = trainer.state_dict()["module"]
    assert state["head.weight"] is state["embed.weight"]
    torch.testing.assert_close(ours[0].state_dict(), untouched, rtol=0, atol=0)
    with pytest.raises(xo.ConfigError, match="donated"):
        xo.get(before)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_state_goes_to_plain_pytorch_and_back(mesh, name):
    ours, eager = pair(OPTIMIZERS[name])
    (module, optimizer), _ = pair(OPTIMIZERS[name])
    data = list(batches(4))
    expected = [eager_step(*eager, batch) for batch in data]
    eager_step(*ours, data[0])  # a trainer takes over the state that its optimiser has
    trainer = Trainer(*ours, loss_fn, mesh)
    trainer.step(data[1])
    file = io.BytesIO()
    torch.save(trainer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    module.load_state_dict(saved["module"])
    optimizer.load_state_dict(saved["optimizer"])
    assert eager_step(module, optimizer, data[2]) == pytest.approx(expected[2], rel=1e-4)
    ours[1].param_groups[0]["lr"] = 5.0
    trainer.load_state_dict({"module": module.state_dict(), "optimizer": optimizer.state_dict()})
    assert float(trainer.step(data[3])) == pytest.approx(expected[3], rel=1e-4)
    assert_state_matches(trainer, *eager)


def test_accumulation_and_clipping(mesh):
    ours, (module, optimizer) = pair(lambda p: SGD(p, 0.5))

    def with_aux(module, batch):
        return loss_fn(module, batch), {"first": batch["y"][0]}

    trainer = Trainer(*ours, with_aux, mesh, accumulate=2, max_grad_norm=0.5)
    for batch in batches(3):
        optimizer.zero_grad()
        halves = [{key: x.chunk(2)[i] for key, x in batch.items()} for i in range(2)]
        expected = sum(loss_fn(module, half) for half in halves) / 2
        expected.backward()
        assert nn.utils.clip_grad_norm_(module.parameters(), 0.5) > 0.5
        optimizer.step()
        loss, aux = xo.get(trainer.step(batch))
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        assert aux["first"].tolist() == batch["y"][::4].tolist()
    assert_state_matches(trainer, module, optimizer)
    with pytest.raises(xo.ConfigError, match=r"batch\['x'\] has 1?6 rows.*accumulate=4"):
        Trainer(*ours, loss_fn, mesh, accumulate=4).step(next(batches(1, rows=6)))


@pytest.mark.parametrize(
    ("shardings", "embed", "hidden"),
    [
        ("fsdp", P("data"), P("data")),
        ({"head.weight": P(None, "data"), "hid*": P("data")}, P(None, "data"), P("data")),
    ],
)
def test_sharded_parameters(mesh, shardings, embed, hidden):
    ours, eager = pair(lambda p: AdamW(p, 0.01))
    trainer = Trainer(*ours, loss_fn, mesh, shardings=shardings)
    for batch in batches(3):
        assert float(trainer.step(batch)) == pytest.approx(eager_step(*eager, batch), rel=1e-4)
    assert all(isinstance(leaf, xo.Array) for leaf in jax.tree.leaves(trainer.state))
    assert trainer.state["module"]["embed.weight"].spec == embed
    assert trainer.state["optimizer"]["hidden.weight"]["exp_avg"].spec == hidden
    assert_state_matches(trainer, *eager)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_bfloat16(mesh, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    ours, eager = pair(lambda p: SGD(p, 0.05, 0.9), dtype)

    def with_logits(module, batch):
        logits = module(batch["x"])
        return F.cross_entropy(logits.float(), batch["y"]), logits

    trainer = Trainer(*ours, with_logits, mesh, autocast=autocast)
    for batch in batches(4):
        loss, logits = trainer.step(batch)
        assert float(loss) == pytest.approx(eager_step(*eager, batch), rel=0.05)
    assert logits.dtype == "bfloat16"
    assert_state_matches(trainer, *eager, tolerance=0.08)


def test_evaluate_uses_trained_weights_in_eval_mode_and_changes_nothing(mesh):
    ours, (module, optimizer) = pair(OPTIMIZERS["SGD"])
    trainer = Trainer(*ours, loss_fn, mesh)
    for batch in batches(2):
        trainer.step(batch)
        eager_step(module, optimizer, batch)
    logits = trainer.evaluate(lambda module, x: module(x), batch["x"])
    np.testing.assert_allclose(logits, module.eval()(batch["x"]).detach(), atol=1e-4)
    assert ours[0].training and ours[0].norm.training
    assert_state_matches(trainer, module, optimizer)


def test_freezing_unfreezing_and_modes_are_followed(mesh):
    ours, eager = pair(lambda p: AdamW(p, 0.01))
    ours[0].hidden.requires_grad_(False)
    trainer = Trainer(*ours, loss_fn, mesh)
    for step, batch in enumerate(batches(4)):
        for module, _ in ours, eager:
            module.hidden.requires_grad_(step >= 2)
            module.norm.train(step < 2)
        assert float(trainer.step(batch)) == pytest.approx(eager_step(*eager, batch), rel=1e-4)
    assert_state_matches(trainer, *eager)


def test_random_numbers_differ_by_step_layer_and_worker_and_follow_the_seed(mesh):
    module = nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.25))

    def noisy(module, x):
        return module[0](x[:, :1]).sum(), (module[1](x), module[1](x), torch.randn(x.shape))

    def draws(seed):
        trainer = Trainer(module, SGD(module.parameters()), noisy, mesh, seed=seed)
        return np.array(xo.get([trainer.step(torch.ones(2, 2000))[1] for _ in range(2)]))

    first = draws(1)
    masks = first[:, :2].reshape(-1, 2000)
    np.testing.assert_allclose(np.unique(masks), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_allclose(masks.mean(1), 1, atol=0.06)
    rows = first.reshape(-1, 2000)
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.1
    np.testing.assert_array_equal(draws(1), first)
    assert (draws(2) != first).any(-1).all()


class Clamped(SGD):
    pass


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.NAdam, Clamped])
def test_other_optimisers_are_refused_by_name(mesh, kind):
    with pytest.raises(xo.ConfigError, match=kind.__name__):
        Trainer(*pair(kind)[0], loss_fn, mesh)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shardings": {"hiden.*": P("data")}}, "'hiden.*' in shardings matches no"),
        ({"shardings": {"hidden.*": P("model")}}, "hidden.weight: 'model' is not among"),
        ({"shardings": {"norm.*": P("data")}}, "norm.num_batches_tracked"),
        ({"shardings": "zero3"}, "'zero3'"),
        ({"accumulate": 0}, "accumulate"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"autocast": torch.float16}, "autocast"),
    ],
)
def test_bad_options(mesh, options, message):
    with pytest.raises(xo.ConfigError, match=message):
        Trainer(*pair(SGD)[0], loss_fn, mesh, **options)


def test_mistakes_lose_nothing(mesh):
    ours, eager = pair(OPTIMIZERS["SGD"])
    with pytest.raises(xo.ConfigError, match="not in the module"):
        Trainer(ours[0], eager[1], loss_fn, mesh)
    with pytest.raises(xo.ConfigError, match=r"scalar.*\[8, 12\]"):
        Trainer(*ours, lambda module, batch: module(batch["x"]), mesh).step(next(batches(1)))
    trainer = Trainer(*ours, loss_fn, mesh)
    with pytest.raises(xo.ConfigError, match=r"batch\['x'\] of shape \[7\] does not divide"):
        trainer.step(next(batches(1, rows=7)))
    with pytest.raises(KeyError, match="y"):
        trainer.step({"x": torch.zeros(8, dtype=torch.long)})
    weights = {name: x + 1 for name, x in eager[0].state_dict().items()}
    for state, message in [
        (weights, "got the keys"),
        ({"module": weights | {"extra": 1}}, "unknown keys: extra"),
        ({"module": weights | {"head.bias": torch.ones(3)}}, "head.bias has shape"),
        ({"module": weights, "optimizer": pair(OPTIMIZERS["Adam"])[0][1].state_dict()}, "kind"),
    ]:
        with pytest.raises(xo.ConfigError, match=message):
            trainer.load_state_dict(state)
    batch = next(batches(1))
    assert float(trainer.step(batch)) == pytest.approx(eager_step(*eager, batch), rel=1e-4)
