"""What the driver tells a worker when torch_xla is to own the device."""

from typing import NamedTuple


class Seat(NamedTuple):
    """A worker's place among all of them, and among those of its node."""

    platform: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    store: tuple[str, int]  # where torch.distributed's key-value store listens
