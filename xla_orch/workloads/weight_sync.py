"""Times weights on their way from a trainer's mesh, split by rows, to a sampler's, by columns."""

import math
import statistics
import time
from typing import Any

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt

import xla_orch as xo
from xla_orch.experiments import Run
from xla_orch.workloads import _pattern
from xla_orch.workloads._roles import trainer_and_sampler

__all__ = ["Params", "measure"]


class Params(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    size: ByteSize = Field(ByteSize(256 << 20), gt=0)
    """Of all leaves together. It is rounded to what the meshes can split."""
    leaves: PositiveInt = 16
    dtype: _pattern.DType = "float32"
    streams: int | None = Field(None, ge=1, le=64)
    """Connections between each two workers. By default `mesh.put` chooses, collectives too."""
    repeats: PositiveInt = 5


def measure(run: Run) -> dict[str, Any]:
    """Each repeat moves fresh values and verifies them. The figures are medians."""
    params = Params(**run.params)
    trainer, sampler = trainer_and_sampler(run)
    elements = params.size / params.leaves / jnp.dtype(params.dtype).itemsize
    columns = sampler.size * max(round(math.sqrt(elements) / sampler.size), 1)
    shape = (trainer.size * max(round(elements / columns / trainer.size), 1), columns)
    by_rows, by_columns = P(trainer.axis_names), P(None, sampler.axis_names)

    rows = []
    for repeat in range(params.repeats + 1):  # the first makes the plan and the connections
        weights = _pattern.fill(trainer, params.leaves, shape, params.dtype, by_rows, repeat)
        size = sum(leaf.nbytes for leaf in xo.block_until_ready(weights))
        before, start = run.cluster.stats(), time.perf_counter()
        moved = xo.block_until_ready(sampler.put(weights, by_columns, streams=params.streams))
        seconds, spent = time.perf_counter() - start, run.cluster.stats() - before
        _pattern.verify(moved, repeat)
        del weights, moved
        if repeat:
            rows.append(
                {
                    "gib_per_second": size / seconds / 2**30,
                    "seconds": seconds,
                    "device_to_host_seconds": spent.to_host_seconds / trainer.size,
                    "network_seconds": spent.network_seconds / sampler.size,
                    "host_to_device_seconds": spent.to_device_seconds / sampler.size,
                }
            )
            run.log(repeat, **rows[-1])
    medians = {name: statistics.median(row[name] for row in rows) for name in rows[0]}
    return {**medians, "bytes": size, "sent_bytes": spent.sent_bytes, "verified": True}
