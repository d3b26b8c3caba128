"""Decodes text files as editors on any system save them."""

import codecs
import logging
import re

from xla_orch._errors import ConfigError

_log = logging.getLogger(__name__)

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def decode_text(data: bytes, name: str) -> str:
    """Returns the text of the file `name`, with `\\n` line ends and no byte-order mark."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _decode_legacy(data, name, error)
    if "\0" in text:
        raise ConfigError(f"{name}: this is not a text file: it holds NUL bytes.")
    # Old Windows tools end a file with Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: in Latin text every other byte is zero.
    even, odd = data[0:2000:2], data[1:2000:2]
    if odd.count(0) > len(odd) / 2 and even.count(0) == 0:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and odd.count(0) == 0:
        return "utf-16-be"
    return "utf-8"


def _decode_legacy(data: bytes, name: str, error: UnicodeDecodeError) -> str:
    if error.encoding == "utf-8" and b"\0" in data:
        raise ConfigError(f"{name}: this is not a text file. If it is compressed, unpack it.")
    line = data.count(b"\n", 0, error.start) + 1
    problem = f"{name}:{line}: byte 0x{data[error.start]:02x} is not {error.encoding.upper()}"
    # Western European text has scattered accents. Runs of high bytes mean another code page,
    # and valid UTF-8 beside them means a damaged file: reading either as cp1252 garbles it.
    western = data.decode("utf-8", "ignore").isascii() and not re.search(b"[\x80-\xff]{4}", data)
    if error.encoding == "utf-8" and western:
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            _log.warning("%s; reading the file as Windows-1252.", problem)
            return text
    raise ConfigError(f"{problem}. Save the file as UTF-8.") from None
