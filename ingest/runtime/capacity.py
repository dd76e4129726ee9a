"""What a cluster has left once its actors and placement groups have taken their part.

Ray's `available_resources` cannot tell that, because it also subtracts passing tasks.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass

import ray
from ray._private import ray_constants
from ray._private.state import state
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.experimental.internal_kv import _internal_kv_get


@dataclass(frozen=True)
class Capacity:
    total: dict[str, Counter[str]]
    """Resources by node."""
    held: dict[str, Counter[str]]
    autoscales: bool

    def free(self, resource: str) -> list[float]:
        """On each node."""
        return [
            max(0.0, round(total[resource] - self.held[node][resource], 4))
            for node, total in self.total.items()
        ]

    def sum(self, resource: str) -> float:
        return sum(total[resource] for total in self.total.values())

    def arithmetic(self, resource: str) -> str:
        total, free = self.sum(resource), self.free(resource)
        return (
            f"the cluster has {total:g} {resource}s, trainers and other actors hold "
            f"{total - sum(free):g}, which leaves {sum(free):g}"
            + (f" (at most {max(free):g} on one node)" if sum(free) > max(free) else "")
        )


def survey() -> Capacity:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    total = {node["NodeID"]: Counter(node["Resources"]) for node in nodes}
    held: dict[str, Counter[str]] = {node: Counter() for node in total}
    for group in ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for index, node in group["bundles_to_node_id"].items():
                held.get(node, Counter()).update(group["bundles"][index])
    for record in state._connect_and_get_accessor().get_actor_table(None, "ALIVE"):
        actor = ActorTableData.FromString(record)
        if not actor.placement_group_id:
            held.get(actor.address.node_id.hex(), Counter()).update(dict(actor.required_resources))
    return Capacity(total, held, _autoscales())


def _autoscales() -> bool:
    """Only an autoscaler gives nodes a type; without one, Ray's report makes up `node_<id>`."""
    nodes = ray._private.worker.global_worker.gcs_client.get_all_node_info()
    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    types = [node.node_type_name for node in nodes.values()]
    types += status.get("autoscaler_report", {}).get("active_nodes", {})
    return any(name and not re.fullmatch("node_[0-9a-f]{56}", name) for name in types)
