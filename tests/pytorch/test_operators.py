"""Layers, traced and run by plain JAX, against eager PyTorch: results, gradients and buffers."""

import copy

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.linalg import vector_norm

from xla_orch.pytorch import _trees
from xla_orch.pytorch._module import Model
from xla_orch.pytorch._tensors import to_numpy


class Apply(nn.Module):
    """A function of a shifted input, so that each element has a gradient to compare."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x):
        return self.fn(*self.layers, x + self.shift)


def chain(*layers):
    return Apply(lambda layer, x: layer(x), nn.Sequential(*layers))


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    causal = nn.Transformer.generate_square_subsequent_mask
    return Apply(lambda net, x: net(x, mask=causal(x.shape[1])), nn.TransformerEncoder(layer, 1))


IMAGE, SEQUENCE, ROWS = (4, 4, 6, 6), (4, 3, 8), (4, 8)
LABELS = torch.tensor([1, -100, 7, 0])
ORDERS = 1, 2, 3, torch.inf, -torch.inf
CASES = {
    "batch norm": (lambda: chain(nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4)), IMAGE),
    "frozen batch norm": (lambda: chain(nn.BatchNorm2d(4).eval()), IMAGE),
    "group norm": (lambda: chain(nn.GroupNorm(2, 4)), IMAGE),
    "instance norm": (lambda: chain(nn.InstanceNorm2d(4, 1e-5, 0.1, True, True)), IMAGE),
    "rms norm": (lambda: chain(nn.RMSNorm(8), nn.SiLU(), nn.LayerNorm((3, 8))), SEQUENCE),
    "pools": (lambda: chain(nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)), IMAGE),
    "upsampling": (lambda: chain(nn.ConvTranspose2d(4, 2, 2), nn.Upsample(scale_factor=2)), IMAGE),
    "uneven pool": (lambda: chain(nn.AdaptiveAvgPool2d(4), nn.SELU(), nn.GLU()), IMAGE),
    "elu": (lambda: chain(nn.ELU(2.0), nn.CELU(0.5)), ROWS),
    "elu in place": (lambda: chain(nn.ELU(2.0, True), nn.Linear(8, 8), nn.CELU(0.5, True)), ROWS),
    "one row": (lambda: Apply(lambda x: F.cross_entropy(x[0], LABELS[0])), ROWS),
    "diagonals": (lambda: Apply(lambda x: x.diagonal(1).diag_embed(-1, 0, 1)), (4, 4, 4)),
    "extremes": (lambda: Apply(lambda x: x / x.amax() + x.amin() + x.norm(-torch.inf)), ROWS),
    "vector norms": (lambda: Apply(lambda x: sum(vector_norm(x, p, 1) for p in ORDERS)), ROWS),
    "norms": (lambda: Apply(lambda x: sum(x.norm(p, 1, dtype=x.dtype) for p in ORDERS)), ROWS),
    "norm at zero": (lambda: Apply(lambda x: x + (0 * x).norm(dim=1, keepdim=True)), ROWS),
    "deviation": (lambda: Apply(lambda x: x.std(1) + F.kl_div(x, x.exp(), reduction="sum")), ROWS),
    "transformer": (encoder, SEQUENCE),
    "lstm": (lambda: Apply(lambda rnn, x: rnn(x)[0], nn.LSTM(8, 4, batch_first=True)), SEQUENCE),
    "gru": (lambda: Apply(lambda rnn, x: rnn(x)[0], nn.GRU(8, 4, batch_first=True)), SEQUENCE),
    "cross entropy": (lambda: Apply(lambda x: F.cross_entropy(x, LABELS, torch.arange(8.0))), ROWS),
    "smoothing": (lambda: Apply(lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1)), ROWS),
    "weight norm": (lambda: chain(nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))), ROWS),
    "spectral norm": (lambda: chain(nn.utils.spectral_norm(nn.Linear(8, 2))), ROWS),
}


def objective(module, x):
    y = module(x)
    return (y * torch.arange(y.numel()).view(y.shape).cos()).sum() + y.square().sum() / 2, y


@pytest.mark.parametrize("case", CASES)
def test_layer_matches_eager(case):
    torch.manual_seed(0)
    make, shape = CASES[case]
    module, x = make(), torch.randn(shape) + 0.5
    module.shift = nn.Parameter(torch.zeros(shape))
    eager = copy.deepcopy(module)
    loss, expected = objective(eager, x)
    loss.backward()

    model = Model(module)
    graph = model.trace(objective, x.numpy(), None, dict(module.named_parameters()))
    tensors = {name: to_numpy(tensor) for name, tensor in model.tensors.items()}
    with jax.enable_x64(True):
        after, result, gradients = jax.jit(graph.__call__)(jax.random.key(0), tensors, x.numpy())

    np.testing.assert_allclose(_trees.unpack(result)[1], expected.detach(), atol=1e-5, rtol=1e-4)
    for name, parameter in eager.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, 1e-3, 2e-4, err_msg=name)
    for name, buffer in eager.named_buffers():
        np.testing.assert_allclose(after[name], buffer, 1e-5, 1e-6, err_msg=name)
