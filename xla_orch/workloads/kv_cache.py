"""Times a paged KV cache on its way to host memory and back: all of it, and some pages."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec as P
from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

import xla_orch as xo
from xla_orch.experiments import Run
from xla_orch.workloads import _pattern

__all__ = ["Params", "measure"]


class Params(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    layers: PositiveInt = 8
    """Each has an array of keys and one of values: pages, tokens, heads, head_size."""
    dtype: _pattern.DType = "bfloat16"
    pages: PositiveInt = 64
    tokens: PositiveInt = 16
    """In a page."""
    heads: PositiveInt = 8
    """They are split over the mesh."""
    head_size: PositiveInt = 128
    moved_pages: PositiveInt = 16
    """How many go out, and come back into other slots."""
    repeats: PositiveInt = 5

    @model_validator(mode="after")
    def _has_the_pages(self) -> "Params":
        if self.moved_pages > self.pages:
            raise ValueError(f"moved_pages ({self.moved_pages}) exceeds pages ({self.pages})")
        return self


def measure(run: Run) -> dict[str, Any]:
    """Each repeat moves fresh values and verifies them. The figures are median GiB/s."""
    params, mesh = Params(**run.params), run.mesh
    shape = (params.pages, params.tokens, params.heads, params.head_size)
    spec, rng = P(None, None, mesh.axis_names), np.random.default_rng(0)

    rows = []
    for repeat in range(params.repeats + 1):  # the first plans and compiles
        cache = _pattern.fill(mesh, 2 * params.layers, shape, params.dtype, spec, repeat)
        size = sum(array.nbytes for array in xo.block_until_ready(cache))
        part = size * params.moved_pages // params.pages
        pages, slots = (rng.permutation(params.pages)[: params.moved_pages] for _ in range(2))
        row: dict[str, float] = {}
        timed = functools.partial(_timed, row)

        parked = timed("offload", size, xo.offload, cache)
        cache = timed("reload", size, mesh.put, parked, donate=True)
        parked = timed("page_offload", part, xo.offload, cache, pages=pages)
        cache = timed("page_reload", part, mesh.put, parked, donate=True, into=cache, pages=slots)

        origins = np.arange(params.pages)
        origins[slots] = pages
        _pattern.verify(cache, repeat, origins)
        del cache
        if repeat:
            rows.append(row)
            run.log(repeat, **row)
    medians = {name: statistics.median(row[name] for row in rows) for name in rows[0]}
    return {**medians, "bytes": size, "verified": True}


def _timed(
    row: dict[str, float], name: str, size: int, move: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    start = time.perf_counter()
    moved = xo.block_until_ready(move(*args, **kwargs))
    row[f"{name}_gib_per_second"] = size / (time.perf_counter() - start) / 2**30
    return moved
