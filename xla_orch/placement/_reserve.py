"""Reserves one placement-group bundle for each worker."""

import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from xla_orch._errors import PlacementError
from xla_orch.placement import _plan
from xla_orch.placement._plan import Inventory, Node, Plan, Request
from xla_orch.placement._session import Session

__all__ = ["Request", "Reservation", "Slot", "reserve"]

_log = logging.getLogger("xla_orch")


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where one worker runs."""

    options: Mapping[str, Any]  # For Actor.options(...).
    env: Mapping[str, str]  # To set before JAX opens its back end.
    node: str  # The node's Ray address.
    node_id: str


@dataclasses.dataclass
class Reservation:
    """Slots by rank. Ray frees them, and kills their actors, on release or when the driver ends."""

    platform: str
    slots: list[Slot]
    _session: Session
    _groups: list[PlacementGroup]

    def release(self) -> None:
        while self._groups and self._session.connected:
            ray.util.remove_placement_group(self._groups.pop())


def reserve(request: Request, session: Session) -> Reservation:
    inventory = Inventory(_nodes(), (), session.embedded)
    platform = _plan.choose_platform(request, inventory)
    plan = _plan.plan_workers(platform, request, inventory)
    selector = {"ray.io/node-id": f"!in({','.join(n.id for n in plan.excluded)})"}
    group = ray.util.placement_group(
        [dict(plan.bundle)] * plan.devices,
        strategy="PACK",
        bundle_label_selector=[selector] * plan.devices if plan.excluded else None,
    )
    reservation = Reservation(platform, [], session, [group])
    try:
        _wait(group, plan)
        nodes = {node.id: node for node in _nodes()}
        placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
        for index in sorted(placed, key=lambda i: (nodes[placed[i]].address, placed[i], i)):
            options = {
                "num_cpus": plan.bundle.get("CPU", 0),
                "num_gpus": plan.bundle.get("GPU", 0),
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
            }
            reservation.slots.append(Slot(options, {}, nodes[placed[index]].address, placed[index]))
    except BaseException:
        reservation.release()
        raise
    return reservation


def _nodes() -> Sequence[Node]:
    return [
        Node(
            n["NodeID"],
            n["NodeManagerAddress"],
            n["Resources"],
            n["Labels"],
            n["NodeManagerHostname"],
            n["NodeName"],
        )
        for n in ray.nodes()
        if n["Alive"]
    ]


def _wait(group: PlacementGroup, plan: Plan) -> None:
    deadline = time.monotonic() + 60
    while not group.wait(1):
        if time.monotonic() > deadline:
            raise PlacementError(
                f"{plan.devices} times {_plan.describe(plan.bundle)} did not come free."
            )
