"""Meshes, shardings and array types as plain data, and the slice that each device holds."""

import math
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and its kin)
import numpy as np

# One entry for each leading dimension: nothing, a mesh axis, or several axes, major first.
Spec = tuple[str | tuple[str, ...] | None, ...]
# The dimensions from major to minor, and the tiling.
Layout = tuple[tuple[int, ...], tuple[tuple[int, ...], ...] | None]


class MeshSpec(NamedTuple):
    """Named axes over ranks, which fill the mesh in row-major order."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    types: tuple[str, ...]  # names of jax.sharding.AxisType members
    ranks: tuple[int, ...]


class Sharding(NamedTuple):
    """Where an array's elements lie. None stands for the device's default."""

    spec: Spec = ()
    memory_kind: str | None = None
    layout: Layout | None = None


class KeyType(NamedTuple):
    """A typed random key's implementation, and the shape of one key's uint32 data."""

    impl: str
    shape: tuple[int, ...]


class ArraySpec(NamedTuple):
    """An array's type. With no sharding it lies on the host, or the compiler chooses one."""

    shape: tuple[int, ...]
    dtype: str
    weak: bool = False
    key: KeyType | None = None
    sharding: Sharding | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape + self.key.shape if self.key else self.shape

    @property
    def stored_dtype(self) -> np.dtype:
        if self.key:
            return np.dtype(np.uint32)
        return np.dtype(np.bool_ if self.dtype == "float0" else self.dtype)

    @property
    def spec(self) -> Spec:
        return self.sharding.spec if self.sharding else ()

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def axes_of(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes that one entry of a spec names."""
    return () if entry is None else (entry,) if isinstance(entry, str) else entry


def canonical(spec: Spec, mesh: MeshSpec) -> Spec:
    """One spelling for all the specs that place elements alike."""
    splits = {name for name, size in zip(mesh.names, mesh.sizes, strict=True) if size > 1}
    entries = [tuple(axis for axis in axes_of(entry) if axis in splits) for entry in spec]
    while entries and not entries[-1]:
        entries.pop()
    return tuple(entries)


def same_placement(a: Sharding, b: Sharding, mesh: MeshSpec) -> bool:
    return a[1:] == b[1:] and canonical(a.spec, mesh) == canonical(b.spec, mesh)


def shard_shape(array: ArraySpec, mesh: MeshSpec) -> tuple[int, ...]:
    """The stored shape of one device's part."""
    sizes = dict(zip(mesh.names, mesh.sizes, strict=True))
    shape = list(array.stored_shape)
    for dim, entry in enumerate(array.spec):
        shape[dim] //= math.prod(sizes[axis] for axis in axes_of(entry))
    return tuple(shape)


def shard_index(array: ArraySpec, mesh: MeshSpec, position: int) -> tuple[slice, ...]:
    """The part that the mesh's `position`th device holds: a bounded slice for each dimension."""
    sizes = dict(zip(mesh.names, mesh.sizes, strict=True))
    coords = {}
    for name in reversed(mesh.names):
        position, coords[name] = divmod(position, sizes[name])
    index = [slice(0, length) for length in array.shape]
    for dim, entry in enumerate(array.spec):
        block, blocks = 0, 1
        for axis in axes_of(entry):
            block, blocks = block * sizes[axis] + coords[axis], blocks * sizes[axis]
        length = array.shape[dim] // blocks
        index[dim] = slice(block * length, (block + 1) * length)
    return tuple(index)
