"""Numbers of bytes, as people write and read them."""

import re

from xla_orch._errors import ConfigError


def parse_size(size: int | float | str, what: str) -> int:
    """Bytes, from a number or from text such as "10GiB"."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < 1 << 63:
        return int(size)
    if isinstance(size, str) and re.fullmatch(r"\s*(\d*\.)?\d+\s*([kmgtp]i?b|B)?\s*", size, re.I):
        import pydantic

        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))
    raise ConfigError(f"{what} must be a number of bytes or a size such as '10GiB', not {size!r}")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
