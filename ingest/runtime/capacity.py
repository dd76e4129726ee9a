"""What a cluster has left once its actors and placement groups have taken their part.

Ray's `available_resources` cannot tell that, because it also subtracts passing tasks.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import ray
from ray._private import ray_constants
from ray._private.state import state
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.experimental.internal_kv import _internal_kv_get

DECODE_ACTOR = "IngestDecode"


@dataclass(frozen=True)
class Capacity:
    total: dict[str, Counter[str]]
    """Resources by node."""
    held: dict[str, Counter[str]]
    decoding_gpus: Counter[str]
    """The part of each node's held GPUs that ingest's own pools hold."""
    autoscales: bool

    def free(self, resource: str) -> list[float]:
        """On each node."""
        return [
            max(0.0, round(total[resource] - self.held[node][resource], 4))
            for node, total in self.total.items()
        ]

    def spare_gpus(self, *, real_only: bool) -> float:
        """Free, or used for decoding. Ray gives a node an accelerator type only for a real GPU."""
        return sum(
            free + self.decoding_gpus[node]
            for (node, total), free in zip(self.total.items(), self.free("GPU"), strict=True)
            if not real_only or any(name.startswith("accelerator_type:") for name in total)
        )

    def sum(self, resource: str) -> float:
        return sum(total[resource] for total in self.total.values())

    def arithmetic(self, resource: str) -> str:
        total, free = self.sum(resource), self.free(resource)
        return (
            f"the cluster has {total:g} {resource}s, trainers and other actors hold "
            f"{total - sum(free):g}, which leaves {sum(free):g}"
            + (f" (at most {max(free):g} on one node)" if sum(free) > max(free) else "")
        )


def survey(without: Collection[str] = ()) -> Capacity:
    """As if the actors of the Ray Data operators `without` did not exist."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    total = {node["NodeID"]: Counter(node["Resources"]) for node in nodes}
    held: dict[str, Counter[str]] = {node: Counter() for node in total}
    for group in ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for index, node in group["bundles_to_node_id"].items():
                held.get(node, Counter()).update(group["bundles"][index])
    decoding: Counter[str] = Counter()
    for record in state._connect_and_get_accessor().get_actor_table(None, "ALIVE"):
        actor = ActorTableData.FromString(record)
        if actor.placement_group_id or any(label in without for label in actor.labels.values()):
            continue
        node, resources = actor.address.node_id.hex(), Counter(dict(actor.required_resources))
        held.get(node, Counter()).update(resources)
        if DECODE_ACTOR in actor.class_name:
            decoding[node] += resources["GPU"]
    return Capacity(total, held, decoding, _autoscales())


def _autoscales() -> bool:
    """Only an autoscaler gives nodes a type; without one, Ray's report makes up `node_<id>`."""
    nodes = ray._private.worker.global_worker.gcs_client.get_all_node_info()
    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    types = [node.node_type_name for node in nodes.values()]
    types += status.get("autoscaler_report", {}).get("active_nodes", {})
    return any(name and not re.fullmatch("node_[0-9a-f]{56}", name) for name in types)
