"""A GPT-style language model on the bytes of a text, sharded over data and model axes."""

from xla_orch.workloads.gpt._params import Params
from xla_orch.workloads.gpt._train import programs, train

__all__ = ["Params", "programs", "train"]
