"""Decides what to ask Ray for, from a description of the cluster. Nothing here calls Ray."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from xla_orch._errors import ConfigError, PlacementError

RESOURCES = {"cpu": "CPU", "gpu": "GPU", "tpu": "TPU"}

# What a worker that shares its cores reserves, since a bundle cannot be empty.
_CPU_SLIVER = 0.001
# An idle worker that has imported Ray and JAX. Memory is the only bound on workers sharing cores.
_WORKER_BYTES = 384 * 2**20
# One CPU worker already uses every core, so more than a few to a node only cost memory.
_DEFAULT_CPU_WORKERS_PER_NODE = 4


@dataclasses.dataclass(frozen=True)
class Request:
    """What a cluster asks for. None leaves the choice to what Ray has."""

    devices: int | None = None
    platform: str | None = None
    topology: str | None = None
    cpus_per_worker: float | None = None
    exclude_nodes: Sequence[str] | None = ()
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.devices is not None and (type(self.devices) is not int or self.devices < 1):
            raise ConfigError(f"devices must be a whole number above 0, not {self.devices!r}.")
        if self.platform not in (None, "auto", *RESOURCES):
            raise ConfigError(
                f"platform must be 'cpu', 'gpu', 'tpu' or 'auto', not {self.platform!r}."
            )
        if self.topology is not None and self.platform in ("cpu", "gpu"):
            raise ConfigError(
                f"topology {self.topology!r} names a TPU slice, but platform is {self.platform!r}."
            )
        _check_amount("cpus_per_worker", self.cpus_per_worker)
        _check_amount("placement_timeout", self.timeout)
        names = self.exclude_nodes or ()
        if not isinstance(names, list | tuple | set | frozenset) or not all(
            isinstance(name, str) for name in names
        ):
            raise ConfigError(
                f"exclude_nodes must be a list of addresses, host names or node ids, not {names!r}."
            )
        object.__setattr__(self, "exclude_nodes", tuple(names))


def _check_amount(name: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f"{name} must be a number of 0 or more, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Node:
    """A live Ray node."""

    id: str
    address: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    hostname: str = ""
    name: str = ""

    def answers_to(self, name: str) -> bool:
        return bool(name) and name in (self.id, self.address, self.hostname, self.name)


@dataclasses.dataclass(frozen=True)
class NodeType:
    """A kind of node that the autoscaler may start, and how many of them may exist."""

    resources: Mapping[str, float]
    limit: float


@dataclasses.dataclass(frozen=True)
class Inventory:
    """What a Ray cluster has, and what it could grow to."""

    nodes: Sequence[Node]
    node_types: Sequence[NodeType] = ()
    embedded: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    """`devices` equal bundles. `grows` means that they fit only once the autoscaler adds nodes."""

    platform: str
    devices: int
    bundle: Mapping[str, float]
    excluded: Sequence[Node]
    grows: bool


def choose_platform(request: Request, inventory: Inventory) -> str:
    """The platform asked for, or else the best that the cluster has or can start."""
    if request.topology is not None:
        return "tpu"
    if request.platform is not None and request.platform != "auto":
        return request.platform
    for kinds in (split_excluded(request, inventory)[0], inventory.node_types):
        for platform in ("tpu", "gpu"):
            if any(kind.resources.get(RESOURCES[platform]) for kind in kinds):
                return platform
    return "cpu"


def split_excluded(request: Request, inventory: Inventory) -> tuple[list[Node], list[Node]]:
    """The nodes that may be used, and those that may not."""
    names = request.exclude_nodes or ()
    excluded = [node for node in inventory.nodes if any(map(node.answers_to, names))]
    return [node for node in inventory.nodes if node not in excluded], excluded


def bundle_for(platform: str, request: Request, inventory: Inventory) -> dict[str, float]:
    """The Ray resources of one worker."""
    cpus = request.cpus_per_worker
    if cpus is None:
        cpus = 0 if inventory.embedded else 1
    if platform == "cpu":
        return {"CPU": max(cpus, _CPU_SLIVER)}
    return {RESOURCES[platform]: 1, **({"CPU": max(cpus, _CPU_SLIVER)} if cpus else {})}


def fits(bundle: Mapping[str, float], resources: Mapping[str, float]) -> int:
    """How many workers a node with these resources holds."""
    count = min(int(resources.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
    if bundle.keys() == {"CPU"} and bundle["CPU"] < 1 and "memory" in resources:
        count = min(
            count, max(int(resources.get("CPU", 0)), int(resources["memory"] / _WORKER_BYTES))
        )
    return count


def plan_workers(platform: str, request: Request, inventory: Inventory) -> Plan:
    """Plans CPU or GPU workers, and refuses a request that can never fit."""
    nodes, excluded = split_excluded(request, inventory)
    bundle = bundle_for(platform, request, inventory)
    room = [fits(bundle, node.resources) for node in nodes]
    grown = [
        (each, kind.limit)
        for kind in inventory.node_types
        if (each := fits(bundle, kind.resources))
    ]
    # An excluded node still counts against its group's limit.
    most = sum(each * limit for each, limit in grown)
    most = max(sum(room), most - sum(fits(bundle, node.resources) for node in excluded))
    devices = request.devices
    if devices is None:
        cap = _DEFAULT_CPU_WORKERS_PER_NODE if platform == "cpu" else math.inf
        if inventory.embedded and platform == "cpu":
            cap = min(cap, sum(node.resources.get("CPU", 1) for node in nodes))
        sizes = room if any(room) else [each for each, _ in grown[:1]]
        devices = max(1, int(sum(min(size, cap) for size in sizes)))
    plan = Plan(platform, devices, bundle, excluded, grows=devices > sum(room))
    if devices > most:
        raise PlacementError(_shortage(plan, nodes, int(most), bool(inventory.node_types)))
    return plan


def describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


def without(excluded: Sequence[Node]) -> str:
    """Words that follow "the Ray cluster" when some of its nodes were left out."""
    return f", without {', '.join(node.address for node in excluded)}," if excluded else ""


def absent(resource: str, excluded: Sequence[Node]) -> str:
    return (
        f"platform={resource.lower()!r} needs the Ray resource {resource}, and the Ray cluster"
        f"{without(excluded)} has none. `ray status` lists what it has."
    )


def _shortage(plan: Plan, nodes: Sequence[Node], most: int, autoscaling: bool) -> str:
    resource = RESOURCES[plan.platform]
    totals = {name: sum(node.resources.get(name, 0) for node in nodes) for name in plan.bundle}
    if not totals[resource] and not most:
        return absent(resource, plan.excluded)
    asked = f"devices={plan.devices} needs"
    cluster = f"the Ray cluster{without(plan.excluded)}"
    if plan.bundle == {"CPU": _CPU_SLIVER}:
        return (
            f"{asked} {plan.devices * _WORKER_BYTES / 2**30:.1f} GiB of memory for its CPU workers, "
            f"and {cluster} has memory for {most}. Ask for fewer devices."
        )
    advice = "Ask for fewer devices or add nodes"
    if "CPU" in plan.bundle and (plan.platform == "cpu" or totals[resource] >= plan.devices):
        advice += ", or lower cpus_per_worker (0 shares cores)"
    return (
        f"{asked} {describe(plan.bundle)} for each worker, and {cluster} has {describe(totals)}: "
        f"room for {most}{' once fully grown' if autoscaling else ''}. {advice}."
    )
