"""A ResNet in plain PyTorch, trained through `xla_orch.pytorch`."""

from xla_orch.workloads.resnet._params import Params
from xla_orch.workloads.resnet._train import programs, train

__all__ = ["Params", "programs", "train"]
