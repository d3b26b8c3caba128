"""Reads what Ray's autoscaler, of either version, makes of a pending placement group.

Neither version publishes its limits, so only the autoscaler can say that a request is beyond them.
"""

import json
import re
from typing import Any

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

# Version 1 gives no verdict. It has given up when this many reports show nothing under way.
_IDLE_REPORTS = 3


def present() -> bool:
    """Whether an autoscaler may add nodes."""
    if is_autoscaler_v2(fetch_from_server=True):
        return True  # One that only watches a fixed cluster soon calls the request infeasible.
    # On a fixed cluster version 1 runs too, and makes up a type for each node that it sees.
    types = _v1_status().get("autoscaler_report", {}).get("active_nodes", {})
    return any(not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)


class Verdict:
    """Follows one placement group."""

    def __init__(self, group: PlacementGroup) -> None:
        self._group = group
        self._v2 = is_autoscaler_v2(fetch_from_server=True)
        self._idle: set[float] = set()
        self._nodes: object = None

    def hopeless(self) -> bool:
        return self._infeasible() if self._v2 else self._stalled()

    def _infeasible(self) -> bool:
        client = internal_kv.internal_kv_get_gcs_client()
        reply = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
        state = reply.FromString(client.get_cluster_status(timeout_s=10))
        refused = state.autoscaling_state.infeasible_gang_resource_requests
        return any(request.details.startswith(self._group.id.hex()) for request in refused)

    def _stalled(self) -> bool:
        status = _v1_status()
        report = status.get("autoscaler_report")
        if not report:
            return False
        launches = report["node_availability_summary"]["node_availabilities"].values()
        retrying = any(not launch["is_available"] for launch in launches)
        under_way = report["pending_nodes"] or report["pending_launches"] or retrying
        if under_way or report["active_nodes"] != self._nodes:
            self._idle.clear()
        elif status["load_metrics_report"]["pg_demand"]:
            self._idle.add(status["time"])
        self._nodes = report["active_nodes"]
        return len(self._idle) >= _IDLE_REPORTS


def _v1_status() -> dict[str, Any]:
    key = ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS
    return json.loads(internal_kv._internal_kv_get(key) or "{}")
