"""Runs a function that was written for `torch_xla.launch` on a cluster's workers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from xla_orch._errors import ConfigError
from xla_orch.driver._mesh import Mesh


def launch(
    fn: Callable[..., Any],
    mesh: Mesh,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Calls `fn(index, *args, **kwargs)` on every worker, and returns the results by rank.

    The mesh must span a `Cluster(runtime="torch_xla")`. Tensors among the results are on the CPU.
    """
    if mesh.cluster.runtime != "torch_xla":
        raise ConfigError("launch needs workers from Cluster(runtime='torch_xla').")
    if mesh.size != len(mesh.cluster.workers):
        raise ConfigError(
            f"torch_xla's world is all {len(mesh.cluster.workers)} workers, and this mesh has "
            f"{mesh.size}. Use a mesh of all of them, or a smaller cluster."
        )
    return mesh.run(_launched, fn, args, kwargs or {})


def _launched(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    import torch_xla
    import torch_xla.runtime as xr

    # A group of its own, whatever an earlier function chose or left unfinished.
    torch.distributed.init_process_group()
    result = fn(xr.global_ordinal(), *args, **kwargs)
    torch_xla.sync(wait=True)
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)
