"""`mesh.load_safetensors`: the driver reads the headers, and each worker its own slices."""

import difflib
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from xla_orch._errors import ConfigError
from xla_orch.driver._put import dtype_name
from xla_orch.protocol._safetensors import Files, read, tensors

if TYPE_CHECKING:
    from xla_orch.driver._mesh import Mesh


def load(mesh: "Mesh", files: Files, specs: Any, like: Any, dtype: Any) -> Any:
    stored = tensors(files)
    if like is None:
        like = {name: jax.ShapeDtypeStruct(t.shape, t.dtype) for name, t in stored.items()}
    floats = None if dtype is None else dtype_name(dtype)
    with_paths, structure = jax.tree.flatten_with_path(like)
    sources, types = {}, {}
    for path, leaf in with_paths:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name not in stored:
            close = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, stored, 1)
            )
            raise ConfigError(f"The safetensors files hold no tensor {name!r}.{close}")
        tensor = stored[name]
        if (shape := getattr(leaf, "shape", None)) is None or tuple(shape) != tensor.shape:
            raise ConfigError(
                f"{name!r} has shape {tensor.shape} in {tensor.url}, and {shape} in `like`"
            )
        wanted = floats if floats and jax.dtypes.issubdtype(leaf.dtype, np.floating) else leaf.dtype
        types[name] = jax.ShapeDtypeStruct(tensor.shape, dtype_name(wanted))
        sources[path] = name, tensor, types[name].dtype
    if len(types) < len(with_paths):
        raise ConfigError("two leaves of `like` have paths that spell the same name")
    if callable(specs):
        specs = jax.tree.unflatten(structure, [specs(name, leaf) for name, leaf in types.items()])

    # A closure travels as code, so the workers import nothing of the driver.
    def shard(path: Any, index: tuple[slice, ...]) -> np.ndarray:
        name, tensor, target = sources[path]
        part = read(tensor, index)
        if part.dtype != target and part.dtype.kind in "iu" and target.kind in "iu" and part.size:
            limits = np.iinfo(target)
            if int(part.min()) < limits.min or int(part.max()) > limits.max:
                raise OverflowError(f"{name!r} holds {part.dtype} values that do not fit {target}")
        return part

    return mesh.make_array(jax.tree.unflatten(structure, types.values()), specs, shard)
