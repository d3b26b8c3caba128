"""`mesh.put`: copies values onto a mesh."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from xla_orch._errors import ConfigError
from xla_orch.driver._array import Array, ArrayType
from xla_orch.driver._leaves import capture, host_spec, leaf_namer, per_leaf
from xla_orch.frontends._types import placed
from xla_orch.protocol._arrays import ArraySpec
from xla_orch.protocol._instructions import PUT

if TYPE_CHECKING:
    from xla_orch.driver._mesh import Mesh


def put(mesh: "Mesh", tree: Any, specs: Any, dtype: Any, donate: bool) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    name = leaf_namer(tree, "tree")
    wanted = zip(per_leaf(specs, tree, "specs"), per_leaf(dtype, tree, "dtype"), strict=True)
    types = []
    for position, (spec, cast) in enumerate(wanted):
        if type(leaves[position]) is Array:
            raise ConfigError(f"{name(position)} is an xo.Array, and mesh.put takes host values")
        array = cast_to(host_spec(leaves[position], name(position)), cast)
        spec = PartitionSpec() if spec is None else spec
        types.append(mesh._type(placed(array, spec, mesh, name(position))))
    return structure.unflatten(from_host(mesh, leaves, types))


def cast_to(array: ArraySpec, dtype: Any) -> ArraySpec:
    """A random key keeps its type."""
    if dtype is None or array.key:
        return array
    return array._replace(dtype=dtype_name(dtype), weak=False)


def dtype_name(dtype: Any) -> str:
    try:
        name = np.dtype(jax.dtypes.canonicalize_dtype(dtype)).name
        jax.dtypes.result_type(np.dtype(name))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"dtype {dtype!r} is not one of JAX's: {error}") from None
    return name


def from_host(mesh: "Mesh", values: list[Any], types: list[ArrayType]) -> list[Array]:
    if not values:
        return []
    stream, group = mesh._stream, mesh._group
    stream.admit(group)
    captured = [capture(v, made, group.ranks) for v, made in zip(values, types, strict=True)]
    arrays = [made.array for made in types]
    place = {rank: i for i, rank in enumerate(group.ranks)}

    def fields(rank: int) -> tuple[Any, ...]:
        shards = [data[place[rank]] if type(data) is list else data for data in captured]
        return mesh._spec, arrays, shards

    seq = stream.submit(group, PUT, fields, outputs=len(types))
    return [Array(seq + 1 + i, made) for i, made in enumerate(types)]
