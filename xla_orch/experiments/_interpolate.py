"""Resolves `${other.key}` and `${env:NAME,default}` through OmegaConf."""

import functools
import os
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xla_orch.formats._tree import KeyPath, Node, assign
from xla_orch.formats._yaml import MAX_BYTES, MAX_DEPTH, MAX_VALUES, read_scalar

_REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:]+?)\s*\}")
_WHOLE_VARIABLE = re.compile(r"\$\{env:[^{}]*\}")


def interpolate(root: Node, under: KeyPath = ()) -> Node:
    """Returns `root` with the interpolations below `under` replaced by their values."""
    start = root.find(under)
    pending = [(path, n) for path, n in (start.leaves(under) if start else ()) if _is_template(n)]
    if not pending:
        return root
    _check_expansion(root, [path for path, _ in pending])
    try:
        config = OmegaConf.create(_for_omegaconf(root))
    except OmegaConfBaseException as error:
        path = tuple(re.findall(r"[^.\[\]]+", str(error.full_key)))
        raise root.error(path, f"{_first_line(error)}. Write \\${{ for a literal ${{.") from None
    resolved = root
    for path, node in pending:
        try:
            value = functools.reduce(lambda parent, key: parent[key], path, config)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            raise root.error(path, _explain(error, node.value)) from None
        if isinstance(value, str) and value and _is_variable(root, path):
            value = read_scalar(value)
        resolved = assign(resolved, path, _wrap(value, node.where))
    return resolved


def _is_template(node: Node) -> bool:
    return isinstance(node.value, str) and "${" in node.value


def _is_variable(root: Node, path: KeyPath) -> bool:
    """Whether the value is one environment variable, which is read as if it were typed there."""
    node = root.find(path)
    if node is None or not _is_template(node):
        return False
    if reference := _REFERENCE.fullmatch(node.value):
        return _is_variable(root, _target(path, reference))
    return bool(_WHOLE_VARIABLE.fullmatch(node.value))


def _target(path: KeyPath, reference: re.Match[str]) -> KeyPath:
    dots, keys = reference.groups()
    return (*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", keys))


def _check_expansion(root: Node, paths: list[KeyPath]) -> None:
    """References multiply as aliases do, so they are counted before they are expanded."""

    @functools.cache
    def size(path: KeyPath, depth: int) -> tuple[int, int]:
        if depth > MAX_DEPTH:
            raise root.error(path, f"references form a loop, or a chain of over {MAX_DEPTH}.")
        node = root.find(path)
        values = length = 0
        for leaf_path, leaf in node.leaves(path) if node else ():
            values, length = values + 1, length + len(str(leaf.value))
            for reference in _REFERENCE.finditer(leaf.value) if _is_template(leaf) else ():
                more = size(_target(leaf_path, reference), depth + 1)
                values, length = values + more[0], length + more[1]
        return values, length

    total = 0
    for path in paths:
        values, length = size(path, 0)
        total += values
        if total > MAX_VALUES or length > MAX_BYTES:
            raise root.error(path, f"references expand past {MAX_VALUES:,} values or 1 MiB.")


def _for_omegaconf(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _for_omegaconf(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_for_omegaconf(child) for child in node.value]
    # Registering a resolver called `env` would change OmegaConf for the user's code too.
    return re.sub(r"(?<!\\)\$\{env:", "${oc.env:", node.value) if _is_template(node) else node.value


def _wrap(value: Any, where: str) -> Node:
    if isinstance(value, dict):
        return Node({key: _wrap(child, where) for key, child in value.items()}, where)
    if isinstance(value, list):
        return Node([_wrap(child, where) for child in value], where)
    return Node(value, where)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _explain(error: BaseException, template: str) -> str:
    if unset := re.search(r"Environment variable '([^']*)' not found", str(error)):
        name = unset[1]
        return f"the variable {name} is not set. Set it, or give a default: ${{env:{name},VALUE}}."
    for _, name in _REFERENCE.findall(template):
        if name in os.environ or name.isupper():
            return f"{name} is not a key of the config. For a variable, write ${{env:{name}}}."
    return f"{_first_line(error)}. Refer to a key by its whole path, as in ${{params.steps}}."
