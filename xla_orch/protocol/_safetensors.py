"""Slices of tensors in safetensors files.

The `safetensors` package reads local files only, and gives NumPy no 8-bit floats. The format is
a length, a JSON table and row-major data, so it is read here.
"""

import json
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import fsspec
import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and its kin)
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from xla_orch._errors import ConfigError

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_MAX_HEADER = 100_000_000  # the format's own limit
_PAGE = 4096  # a local disk cannot skip less
_BLOCK = 16 << 20  # nor is it worth a request for an object store to


class Tensor(NamedTuple):
    """Where one tensor lies."""

    url: str
    file_size: int
    offset: int
    shape: tuple[int, ...]
    dtype: str


def tensors(files: Files) -> dict[str, Tensor]:
    """The tensors in some files, folders or `.index.json` files, by name. Reads headers only."""
    found: dict[str, Tensor] = {}
    given = [files] if isinstance(files, (str, os.PathLike)) else files
    for url in dict.fromkeys(url for path in given for url in _expand(os.fspath(path))):
        for name, tensor in _header(url).items():
            if found.setdefault(name, tensor) is not tensor:
                raise ConfigError(
                    f"The tensor {name!r} is in both {found[name].url} and {url}. "
                    "Name the files of one model."
                )
    return found


def _expand(url: str) -> list[str]:
    fs, path = fsspec.url_to_fs(url)
    paths = [path]
    if fs.isdir(path):
        listed = sorted(fs.ls(path, detail=False))
        paths = [p for p in listed if p.endswith(".safetensors.index.json")]
        paths = paths or [p for p in listed if p.endswith(".safetensors")]
        if not paths:
            raise ConfigError(f"The folder {url} holds no .safetensors file")
    shards = []
    for path in paths:
        if not path.endswith(".json"):
            shards.append(path)
            continue
        try:
            names = json.loads(fs.cat_file(path))["weight_map"].values()
            shards += [f"{path.rpartition('/')[0]}/{name}" for name in sorted(set(names))]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path} is not an index of safetensors files: {error!r}") from None
    return shards if isinstance(fs, LocalFileSystem) else list(map(fs.unstrip_protocol, shards))


def _header(url: str) -> dict[str, Tensor]:
    fs, path = fsspec.url_to_fs(url)
    found = {}
    try:
        size = fs.size(path)
        length = int.from_bytes(fs.cat_file(path, 0, 8), "little")
        if length > min(size - 8, _MAX_HEADER):
            raise ValueError("its header is longer than the file")
        table = json.loads(fs.cat_file(path, 8, 8 + length))
        table.pop("__metadata__", None)
        for name, entry in table.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name!r} has the unsupported dtype {entry['dtype']}")
            shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
            start, stop = entry["data_offsets"]
            if not all(type(n) is int and n >= 0 for n in (*shape, start, stop)) or (
                stop - start != math.prod(shape) * np.dtype(dtype).itemsize
            ):
                raise ValueError(f"the shape and the offsets of {name!r} disagree")
            if 8 + length + stop > size:
                raise ValueError(f"it ends before {name!r} does, as after a broken download")
            found[name] = Tensor(url, size, 8 + length + start, shape, dtype)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{url} cannot be read as a safetensors file: {error}") from None
    return found


def read(tensor: Tensor, index: tuple[slice, ...]) -> np.ndarray:
    """One part of a tensor. `index` has a bounded slice for each dimension."""
    fs, path = fsspec.url_to_fs(tensor.url)
    if (size := fs.size(path)) != tensor.file_size:
        raise OSError(f"{tensor.url} has {size} bytes here, and {tensor.file_size} on the driver")
    part = np.empty([piece.stop - piece.start for piece in index], tensor.dtype)
    if part.size:
        local = isinstance(fs, LocalFileSystem)
        with open(path, "rb", 0) if local else fs.open(path, cache_type="none") as file:
            _fill(file, tensor.offset, tensor.shape, index, part, _PAGE if local else _BLOCK)
    return part


def _fill(
    file: Any, at: int, shape: tuple[int, ...], index: tuple[slice, ...], part: np.ndarray, gap: int
) -> None:
    """Rows of up to `gap` bytes are read whole and then cut."""
    row = math.prod(shape[1:]) * part.itemsize
    at += index[0].start * row if index else 0
    if part.shape[1:] == shape[1:]:
        _read_into(file, at, part)
    elif row > gap:
        for i in range(len(part)):
            _fill(file, at + i * row, shape[1:], index[1:], part[i], gap)
    else:
        rows = _BLOCK // row
        for i in range(0, len(part), rows):
            block = np.empty((min(rows, len(part) - i), *shape[1:]), part.dtype)
            _read_into(file, at + i * row, block)
            part[i : i + rows] = block[(slice(None), *index[1:])]


def _read_into(file: Any, at: int, target: np.ndarray) -> None:
    rest = target.reshape(-1).view(np.uint8).data
    file.seek(at)
    while rest:
        if not (count := file.readinto(rest[: 4 * _BLOCK])):
            raise OSError("the file has become shorter")
        rest = rest[count:]
