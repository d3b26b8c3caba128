"""The leaves that users pass: handles to check, and host values to capture."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from xla_orch import _jax
from xla_orch._errors import ConfigError
from xla_orch.driver._array import Array, ArrayType
from xla_orch.frontends._types import array_spec
from xla_orch.protocol._arrays import ArraySpec
from xla_orch.protocol._wire import array_blob

if TYPE_CHECKING:
    from xla_orch.driver._mesh import Mesh

_SCALARS = (bool, int, float, complex)


def host_signature(value: Any) -> Any:
    """Something hashable that decides a host value's type, under given JAX settings."""
    kind = type(value)
    if kind is np.ndarray:
        return value.shape, value.dtype
    if kind in _SCALARS:
        return kind
    shape = getattr(value, "shape", None)
    return kind, shape and tuple(shape), getattr(value, "dtype", None), _is_weak(value)


def _is_weak(value: Any) -> bool:
    return bool(getattr(value, "weak_type", False))


def host_spec(value: Any, name: str) -> ArraySpec:
    """The type that `jax.jit` would give a host value."""
    if isinstance(value, jax.ShapeDtypeStruct):
        raise ConfigError(
            f"{name} is a ShapeDtypeStruct, which has no data. Only `lower` takes one."
        )
    try:
        if not isinstance(value, (np.ndarray, np.generic, jax.Array, *_SCALARS)):
            if not hasattr(value, "__array__"):
                raise TypeError("if it is no array, make it a static argument")
            value = _as_numpy(value)
        return array_spec(_jax.abstract_value(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is a {type(value).__name__}, not a valid array: {error}") from None
    except OverflowError as error:
        raise OverflowError(f"{name}: {error}") from None


def _as_numpy(value: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:  # which NumPy itself does not have
        return value.detach().view(torch.int16).numpy(force=True).view(jax.dtypes.bfloat16)
    return value.numpy(force=True)


def stored(value: Any, array: ArraySpec, dtype: np.dtype) -> np.ndarray:
    """A host value as its workers will hold it. It may share the value's memory."""
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    if array.key:
        return np.asarray(jax.random.key_data(value))
    if array.dtype == "float0":
        return np.zeros(array.shape, dtype)
    if type(value) is float:
        return np.float64(value).astype(dtype)  # type: ignore[return-value]
    if isinstance(value, int):
        return np.asarray(value, dtype)  # which refuses one that does not fit, as JAX does
    return _as_numpy(value).astype(dtype, copy=False)


def capture(value: Any, placed: ArrayType, ranks: Sequence[int]) -> Any:
    """A copy of the bytes that the ranks need: one for all, or a list with one for each."""
    whole = stored(value, placed.array, placed.stored_dtype)
    if len(placed.pieces) == 1:
        return array_blob(whole, copy=True)
    if len(placed.pieces) == len(ranks):
        return [array_blob(whole[placed.indices[rank]], copy=True) for rank in ranks]
    blobs = {
        _corner(index): array_blob(whole[index], copy=True) for index in placed.pieces.values()
    }
    return [blobs[_corner(placed.indices[rank])] for rank in ranks]


def _corner(index: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(part.start for part in index)


def check_live(handle: Array, name: str) -> None:
    if gone := handle._type.gone:
        advice = " Use the array that the call returned." if gone != "deleted" else ""
        raise ConfigError(f"{name} ({handle._type.array}) was {gone}.{advice}")


def check_on(mesh: "Mesh", handle: Array, name: str) -> None:
    """Raises unless the handle is alive and its array lies on `mesh`."""
    check_live(handle, name)
    if handle.mesh._stream is not mesh._stream:
        raise ConfigError(
            f"{name} belongs to another cluster. Fetch it with xo.get and pass its value."
        )
    if handle.mesh is not mesh:
        raise ConfigError(
            f"{name} is on another mesh, {handle.mesh}, and this call is on {mesh}. "
            "Move it with mesh.put."
        )


def leaf_namer(tree: Any, root: str) -> Callable[[int], str]:
    """Names a tree's leaves by position, as the user would write them, when first asked."""
    paths: list[Any] = []

    def name(position: int) -> str:
        if not paths:
            paths.extend(path for path, _ in jax.tree.leaves_with_path(tree))
        return root + jax.tree_util.keystr(paths[position])

    return name


def per_leaf(prefix: Any, tree: Any, name: str) -> list[Any]:
    """One entry of `prefix` for each leaf of `tree`. None stands for a whole subtree too."""
    entries: list[Any] = []
    try:
        jax.tree.map(
            lambda entry, subtree: entries.extend([entry] * len(jax.tree.leaves(subtree))),
            prefix,
            tree,
            is_leaf=lambda entry: entry is None,
        )
    except ValueError as error:
        raise ConfigError(f"{name} must be a prefix of the tree that it is for: {error}") from None
    return entries
