"""Small programs with known answers, run once a worker's device is open."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# Whole numbers this small are exact at every precision that a device multiplies in.
_MATRIX = (np.arange(64).reshape(8, 8) % 5).astype(np.float32)


def _program(x: Any) -> Any:
    return (x @ x.T + x).sum()


def compile_and_reload() -> tuple[float, float, float | str | None]:
    """The right answer, the compiled program's, and its reloaded binary's or why there is none.

    The last is None where a reload is not tried.
    """
    device = jax.local_devices()[0]
    x = jax.device_put(_MATRIX, device)
    compiled = jax.jit(_program).lower(x).compile()
    answers = float(_program(_MATRIX)), float(jax.device_get(compiled(x)))
    if not _may_reload(device):
        return *answers, None
    try:
        data, inputs, outputs = serialize_executable.serialize(compiled)
        loaded = serialize_executable.deserialize_and_load(
            data, inputs, outputs, execution_devices=[device]
        )
    except Exception as error:  # Each back end refuses in its own way.
        return *answers, repr(error)
    return *answers, float(jax.device_get(loaded(x)))


def _may_reload(device: Any) -> bool:
    """A reloaded binary may halt a TPU core unless its chips include the slice's first."""
    return device.platform != "tpu" or not any(device.coords)


def all_reduce(rank: int, device_ids: Sequence[int]) -> list[int]:
    """Each rank adds rank + 1 in its own place, so a wrong sum says whose part went wrong."""
    by_id = {device.id: device for device in jax.devices()}
    mesh, count = Mesh([by_id[i] for i in device_ids], ("ranks",)), len(device_ids)
    mine = np.zeros((1, count), np.int32)
    mine[0, rank] = rank + 1
    parts = jax.make_array_from_single_device_arrays(
        (count, count),
        NamedSharding(mesh, PartitionSpec("ranks")),
        [jax.device_put(mine, jax.local_devices()[0])],
    )
    everywhere = NamedSharding(mesh, PartitionSpec())
    total = jax.jit(lambda x: jnp.sum(x, axis=0), out_shardings=everywhere)(parts)
    return jax.device_get(total.addressable_data(0)).tolist()
