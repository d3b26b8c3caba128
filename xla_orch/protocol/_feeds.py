"""What a feed's iterators are told, and what the driver is told of their batches."""

import dataclasses
from typing import Any, NamedTuple

from xla_orch.protocol._arrays import ArraySpec


@dataclasses.dataclass(frozen=True)
class Shard:
    """Which part of each batch an iterator yields, and from which step on."""

    index: int
    count: int
    start: int


class Preview(NamedTuple):
    """One iterator's part of one batch, without its data."""

    structure: Any  # pickled: the tree, with its leaves numbered
    arrays: tuple[ArraySpec, ...]
    checksums: dict[int, int]  # by leaf, of those that another iterator yields too
    mark: int  # from a sample of the data, to tell this batch from another after a restart
