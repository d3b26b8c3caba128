"""PyTorch modules on a mesh: torch_xla traces in the driver, and the workers need no torch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "xla_orch.pytorch needs torch and torch_xla. Install xla_orch[torch].", name="torch"
    ) from None

from xla_orch.pytorch._inference import jit
from xla_orch.pytorch._launch import launch
from xla_orch.pytorch._trainer import Trainer

__all__ = ["Trainer", "jit", "launch"]
