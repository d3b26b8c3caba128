"""What cannot be part of a program is an error that names it. Nothing here needs a cluster."""

import contextlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import xla_orch as xo
from xla_orch.pytorch._module import Model
from xla_orch.pytorch._tensors import to_numpy

X = np.arange(4, dtype=np.float32)


def run(fn, module=None, trained=None):
    model = Model(module or nn.Linear(4, 4))
    graph = model.trace(fn, X, None, trained)
    tensors = {name: to_numpy(tensor) for name, tensor in model.tensors.items()}
    with jax.enable_x64(True):
        return jax.jit(graph.__call__)(jax.random.key(0), tensors, X)


def swallowed(module, x):
    with contextlib.suppress(Exception):
        return x * x.sum().item()
    return x


def reseeded(module, x):
    import torch_xla

    torch_xla.manual_seed(0)
    return torch.rand_like(x)


HOST = torch.zeros(4)
REFUSED = {
    "branch": (lambda m, x: x if x.sum() > 0 else -x, r"bool\(\).*depends on data"),
    "item of an input": (lambda m, x: x[0].item(), r"item\(\)"),
    "list of a weight": (lambda m, x: m.bias.tolist(), r"tolist\(\)"),
    "numpy": (lambda m, x: x.cpu().numpy(), r"numpy\(\)"),
    "random branch": (lambda m, x: x if torch.rand(()) < 0.5 else -x, r"bool\(\)"),
    "size from data": (lambda m, x: torch.arange(x.sum()), "arange"),
    "mask": (lambda m, x: x[x > 1], "aten::nonzero"),
    "unique": (lambda m, x: x.unique(), "aten::_unique2"),
    "fallback on an input": (lambda m, x: x.histc(), "aten::histc"),
    "fallback on a constant": (lambda m, x: torch.poisson(torch.ones(4)), "aten::poisson"),
    "generator": (lambda m, x: torch.rand(4, generator=torch.Generator()), "torch.Generator"),
    "host random numbers": (lambda m, x: x + torch.rand(4, device="cpu"), "rand"),
    "random like a host tensor": (lambda m, x: x + torch.rand_like(HOST), "rand_like"),
    "write to the host": (lambda m, x: HOST.add_(x), "add_ writes"),
    "result to the host": (lambda m, x: torch.add(x, x, out=HOST), "add writes"),
    "swallowed": (swallowed, r"item\(\)"),
    "reseeded": (reseeded, "manual_seed"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    fn, message = REFUSED[case]
    module = nn.Linear(4, 4)
    weight = module.weight
    with pytest.raises(xo.ConfigError, match=message):
        run(fn, module)
    assert module.weight is weight and torch.is_grad_enabled()
    assert not torch.compiler.is_compiling() and not HOST.any()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda m, x: torch.cdist(m.weight, m.weight, p=1).sum(), "aten::_cdist_backward"),
        (lambda m, x: checkpoint(m, x, use_reentrant=False).sum(), "torch.utils.checkpoint"),
    ],
)
def test_refused_in_training(fn, message):
    with pytest.raises(xo.ConfigError, match=message):
        run(fn, trained=["weight"])


def test_values_that_follow_from_shapes_may_be_read():
    def fn(module, x):
        print(x, f"{x[0]:.2f}")
        return x * torch.arange(len(x)).sum().item() + torch.ones(4).to("cpu") + HOST

    np.testing.assert_array_equal(run(fn)[1], X * 6 + 1)


def test_a_parameter_that_the_loss_closes_over_is_not_a_constant():
    module = nn.Linear(4, 4)
    bias = module.bias
    gradients = run(lambda m, x: (bias * x).sum(), module, ["weight", "bias"])[2]
    assert list(gradients) == ["bias"]
    np.testing.assert_array_equal(gradients["bias"], X)


def test_changes_to_the_modules_tensors_are_results():
    def fn(module, x):
        module.total = module.total + x
        module.bias.data.clamp_(5, 5)

    module = nn.Linear(4, 4)
    module.register_buffer("total", torch.ones(4))
    after = run(fn, module)[0]
    assert (after["total"].tolist(), after["bias"].tolist()) == ([1, 2, 3, 4], [5] * 4)
    assert module.total.tolist() == [1] * 4


def test_state_in_a_plain_attribute():
    def remember(module, x):
        module.hidden = module.hidden + x

    def in_place(module, x):
        module.hidden += 1

    def count(module, x):
        module.calls += 1

    module = nn.Linear(4, 4)
    module.hidden, module.calls = torch.zeros(4), 0
    for fn in remember, in_place:
        with pytest.raises(xo.ConfigError, match="attribute hidden"):
            run(fn, module)
    with pytest.warns(UserWarning, match="attribute calls"):
        run(count, module)
    assert module.calls == 0 and not module.hidden.is_xla


def test_state_that_starts_as_a_flag_a_number_or_none():
    module = nn.Linear(4, 4)
    module.started, module.hidden, module.total = False, None, 0.0
    with pytest.warns(UserWarning, match="attribute started"):
        run(lambda m, x: setattr(m, "started", True), module)
    with pytest.warns(UserWarning, match="attribute hidden"):
        run(lambda m, x: setattr(m, "hidden", (x + 1, x * 2)), module)
    with pytest.raises(xo.ConfigError, match="attribute total"):
        run(lambda m, x: setattr(m, "total", m.total + x), module)
    assert module.started is False and module.hidden is None and module.total == 0


def test_state_in_an_empty_buffer_or_a_list_and_hooks_that_cannot_run():
    module = nn.Linear(4, 4)
    module.register_buffer("average", None)
    module.history = []
    with pytest.raises(xo.ConfigError, match="buffer average"):
        run(lambda m, x: setattr(m, "average", x + 1), module)
    for _ in range(2):
        with pytest.warns(UserWarning, match="attribute history"):
            run(lambda m, x: m.history.append(x + 1), module)
    module.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(xo.ConfigError, match="bias has a post-accumulate-grad hook"):
        run(lambda m, x: m(x).sum(), module, ["bias"])


def test_a_tensor_kept_from_the_trace_raises():
    kept = []
    run(lambda module, x: kept.append(module(x)))
    assert "finished trace" in repr(kept)
    with pytest.raises(xo.ConfigError, match="never had a value"):
        kept[0].sum().item()


def test_tracing_leaves_the_process_as_it_was():
    """It also works after an eager backward pass, and with flags that only jaxlib knows."""
    script = """
import os, numpy, torch
from xla_orch.pytorch._module import Model
module = torch.nn.Linear(1, 1)
module.bias.sum().backward()
before = dict(os.environ), torch.nn.GRU
graph = Model(module).trace(lambda m, x: m(x), numpy.ones(1, "f4"), None, ["bias"])
assert list(graph.like[2]) == ["bias"] and (dict(os.environ), torch.nn.GRU) == before
"""
    flags = "--xla_cpu_experimental_ynn_fusion_type=dot"
    environment = os.environ | {"PJRT_DEVICE": "TPU", "XLA_FLAGS": flags}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
