"""The two meshes of the workloads that move weights."""

import xla_orch as xo
from xla_orch.experiments import Run


def trainer_and_sampler(run: Run) -> tuple[xo.Mesh, xo.Mesh]:
    if absent := [name for name in ("trainer", "sampler") if name not in run.meshes]:
        raise xo.ConfigError(f"This workload needs meshes.{absent[0]} in its config.")
    return run.meshes["trainer"], run.meshes["sampler"]
