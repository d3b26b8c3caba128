"""A ResNet in plain PyTorch, trained through `xla_orch.pytorch`."""

import xla_orch.pytorch  # noqa: F401  (first, since without torch it names the extra)
from xla_orch.workloads.resnet._params import Params
from xla_orch.workloads.resnet._train import programs, train

__all__ = ["Params", "programs", "train"]
