"""The exceptions and the warning that xla_orch raises."""

from collections.abc import Iterable


class Error(Exception):
    """Base of every error that xla_orch raises itself."""

    __module__ = "xla_orch"


class ConfigError(Error, ValueError):
    """An argument or a configuration is wrong. Nothing ran."""

    __module__ = "xla_orch"


class PlacementError(Error):
    """The Ray cluster cannot provide the devices that were asked for."""

    __module__ = "xla_orch"


class PreflightError(Error):
    """Some nodes are unfit to join the cluster. `nodes` has them as `exclude_nodes` takes them."""

    __module__ = "xla_orch"

    def __init__(self, message: str, nodes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.nodes = list(dict.fromkeys(nodes))


class RankError(Error):
    """An error on workers. `ranks` holds those at fault, not those that waited for them."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class ProgramError(RankError):
    """A program, a compile or a function failed on a worker."""

    __module__ = "xla_orch"


class WorkerLost(RankError):
    """A worker died or can no longer be reached."""

    __module__ = "xla_orch"


class StepTimeout(RankError):
    """A program ran for longer than the cluster's `step_timeout`."""

    __module__ = "xla_orch"


class CacheWarning(UserWarning):
    """A compiled program could not be stored, shared or loaded. Results are not affected."""

    __module__ = "xla_orch"
