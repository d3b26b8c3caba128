"""Experiments: a YAML file, an entry function, and a folder of results."""

from xla_orch.experiments._run import Run

__all__ = ["Run"]
