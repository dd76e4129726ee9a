"""What Ray's core has no public call for. Only this file and `ray_data` know Ray's internals."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import ray
from ray._private import ray_constants, worker
from ray._private.node import Node
from ray._private.state import state
from ray._private.utils import get_num_cpus
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_HEAD, _HEAD_SECONDS = "node:__internal_head__", 30


class Actor(NamedTuple):
    node: str
    resources: Counter[str]
    class_name: str
    marks: tuple[str, ...]
    """Its name and its labels' values."""


def session() -> object:
    """Differs after every `ray.init`, and is None while Ray is down."""
    own = worker.global_worker
    if (node := own.node) is None or not ray.is_initialized():
        return None
    return node.session_name, own.worker_id  # every cluster's first driver has the same id


def is_task() -> bool:
    is_worker = worker.global_worker.mode == ray.WORKER_MODE
    return is_worker and ray.get_runtime_context().get_actor_id() is None


def cpu_quota() -> int:
    return int(get_num_cpus(override_docker_cpu_warning=True))


@contextmanager
def on_loopback_alone(environment: dict[str, str]) -> Iterator[None]:
    """Around a `ray.init` that starts a cluster, whose processes get these variables."""
    environment = {**environment, ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict("os.environ", environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard, this process would start, and probe cloud metadata addresses.
        mock.patch.object(Node, "start_api_server", _no_api_server),
    ):
        yield


def _no_api_server(node: Node, **options: Any) -> None:
    node._webui_url = ""


def actors() -> Iterator[Actor]:
    """Those that are alive, outside placement groups."""
    for record in state._connect_and_get_accessor().get_actor_table(None, "ALIVE"):
        if not (actor := ActorTableData.FromString(record)).placement_group_id:
            node, resources = actor.address.node_id.hex(), Counter(dict(actor.required_resources))
            yield Actor(node, resources, actor.class_name, (actor.name, *actor.labels.values()))


def autoscales() -> bool:
    """An autoscaler gives nodes a type; without one, Ray's report makes up `node_<id>`."""
    nodes = worker.global_worker.gcs_client.get_all_node_info()
    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    types = [node.node_type_name for node in nodes.values()]
    types += status.get("autoscaler_report", {}).get("active_nodes", {})
    has_types = any(name and not re.fullmatch("node_[0-9a-f]{56}", name) for name in types)
    return has_types and not _is_fixed(worker.global_worker.node.session_name)


@cache
def _is_fixed(session_name: str) -> bool:
    """KubeRay gives nodes a type in any case. Only the head shows that nothing will add any: in
    the autoscaler's place, it runs a monitor with no configuration. One process asks for all."""

    def look() -> bool:  # nested, so that the head needs no ingest
        import psutil

        processes = psutil.process_iter(["cmdline"])
        return any(
            re.search(r"autoscaler/\w+/monitor\.py", words)
            and session_name in words
            and "--autoscaling-config" not in words
            for words in (" ".join(process.info["cmdline"] or ()) for process in processes)
        )

    key = f"ingest:fixed:{session_name}"
    if (answer := _internal_kv_get(key)) is None:
        task = ray.remote(num_cpus=0, resources={_HEAD: 0.001}, scheduling_strategy="DEFAULT")(look)
        try:
            answer = b"%d" % ray.get(task.remote(), timeout=_HEAD_SECONDS)
        except ray.exceptions.RayError:  # then a shortage is waited out, and raised later
            return False
        _internal_kv_put(key, answer)
    return answer == b"1"


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    """That node while it has room, else any."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


@cache
def hide_retried_calls(actor_class: str) -> None:
    """Ray reports them even when a pool is closed. A call that fails for good raises an error."""
    show, marks = worker.print_to_stdstream, (actor_class, "will be retried")

    def show_others(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") != "raylet" or not all(mark in data["lines"][0] for mark in marks):
            show(data, ignore_prefix)

    worker.print_to_stdstream = show_others


def with_own_context(dataset: Any) -> Any:
    """Datasets that derive from one another share a `DataContext`, and so count runs together."""
    return dataset.copy(dataset, _deep_copy=True)


def finished_executions(context: Any) -> int:
    """Of the dataset with this `DataContext`. Ray's own shuffles are seeded by the same count."""
    return int(context._execution_idx)
