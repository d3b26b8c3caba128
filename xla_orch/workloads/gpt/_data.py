"""The text, as bytes, and the batches cut from it."""

import functools
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xla_orch._errors import ConfigError
from xla_orch.formats._text import decode_text

_HELD_OUT = 0.05


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: np.ndarray

    def check_fits(self, context: int) -> None:
        needed = 2 * (context + 1)
        if len(self.tokens) < needed:
            raise ConfigError(
                f"{self.name} holds {len(self.tokens)} bytes of text, and a context of {context} "
                f"needs {needed}. Use a longer text or a shorter context."
            )

    def unigram_entropy(self) -> float:
        """The loss, in nats a byte, of the best model that ignores context."""
        shares = np.bincount(self.tokens) / len(self.tokens)
        return float(-np.sum(shares[shares > 0] * np.log(shares[shares > 0])))

    def batch(self, seed: int, step: int, size: int, context: int) -> np.ndarray:
        """Training windows of `context + 1` bytes, which depend on the arguments alone."""
        starts = np.random.default_rng([seed, step]).integers(
            self._split(context) - context, size=size
        )
        return self._windows(starts, context)

    def held_out(self, size: int, context: int) -> np.ndarray:
        """Evenly spread windows from the end of the text, which training never sees."""
        starts = np.linspace(self._split(context), len(self.tokens) - context - 1, size)
        return self._windows(starts.astype(np.int64), context)

    def _split(self, context: int) -> int:
        return len(self.tokens) - max(context + 1, int(len(self.tokens) * _HELD_OUT))

    def _windows(self, starts: np.ndarray, context: int) -> np.ndarray:
        return self.tokens[starts[:, None] + np.arange(context + 1)].astype(np.int32)


def load_corpus(file: str | None) -> Corpus:
    """The text in `file`, or Python's manual."""
    if file is None:
        return _manual()
    path = Path(file).expanduser()
    try:
        return _read(path.absolute(), file, path.stat().st_mtime_ns)
    except OSError as error:
        raise ConfigError(f"cannot read {path.absolute()}: {error.strerror}.") from None


@functools.cache
def _manual() -> Corpus:
    from pydoc_data.topics import topics

    lines = (
        line.strip() for topic in dict.fromkeys(topics.values()) for line in topic.splitlines()
    )
    # Indents, tables and rules are so easy to predict that a small model would write little else.
    prose = (line for line in lines if not line.startswith(("|", "+-", "+=", "***", "===", "---")))
    return _corpus("Python's manual", "\n".join(prose))


@functools.lru_cache(maxsize=1)
def _read(path: Path, name: str, modified: int) -> Corpus:
    return _corpus(name, decode_text(path.read_bytes(), name))


def _corpus(name: str, text: str) -> Corpus:
    text = unicodedata.normalize("NFC", text).strip("\n")
    return Corpus(name, np.frombuffer(text.encode(), np.uint8))
