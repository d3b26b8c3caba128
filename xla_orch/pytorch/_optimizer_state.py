"""The optimiser's state in torch.optim's format, and in ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from xla_orch._errors import ConfigError
from xla_orch.pytorch import _optim, _weights
from xla_orch.pytorch._module import Model
from xla_orch.pytorch._optim import Tensors
from xla_orch.pytorch._tensors import to_torch


def export(optimizer: torch.optim.Optimizer, model: Model, state: Tensors) -> dict[str, Any]:
    """As in PyTorch, a parameter that never had a gradient has no state."""
    counts = dict(zip(sorted(model.like), state["counts"], strict=True))
    entries = {}
    for number, name in enumerate(_optim.names(optimizer, model)):
        if counts[name]:
            entries[number] = {slot: to_torch(x) for slot, x in state["optimizer"][name].items()}
            if type(optimizer) is not torch.optim.SGD:
                entries[number]["step"] = torch.tensor(float(counts[name]))
    return {"state": entries, "param_groups": optimizer.state_dict()["param_groups"]}


def read(
    optimizer: torch.optim.Optimizer, model: Model, saved: Mapping[str, Any]
) -> tuple[Tensors, np.ndarray]:
    """The slots by parameter, and each tensor's step count."""
    groups, adam = saved["param_groups"], type(optimizer) is not torch.optim.SGD
    sizes = [[len(group["params"]) for group in each] for each in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ConfigError(
            f"The saved optimiser has groups of {sizes[0]} parameters, and this one of {sizes[1]}."
        )
    if any(("amsgrad" if adam else "nesterov") not in group for group in groups):
        raise ConfigError(f"The saved optimiser is not of this kind, {type(optimizer).__name__}.")
    numbers = [number for group in groups for number in group["params"]]
    slots, counts = {}, dict.fromkeys(sorted(model.like), 0)
    for number, name in zip(numbers, _optim.names(optimizer, model), strict=True):
        entry = {key: x for key, x in saved["state"].get(number, {}).items() if x is not None}
        if entry:
            counts[name] = int(entry.pop("step", 1))  # SGD knows only that it has stepped
            like = model.like[name]
            slots[name] = {s: _weights.cast(f"{s} of {name}", x, like) for s, x in entry.items()}
    return slots, np.array(list(counts.values()), np.int32)
