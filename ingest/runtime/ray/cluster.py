"""Connects to Ray, or starts a private one, and looks at what it has."""

import logging
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from ingest.errors import ClusterError
from ingest.runtime import ranks
from ingest.runtime.capacity import DECODE_ACTOR, Capacity
from ingest.runtime.ray import internals

_PRIVATE_SETTINGS = {
    # Remote data takes two workers for each core. Ray would end the second after one idle second,
    # and while that one starts again, the first runs out of work and is ended in turn.
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
    # Ray would keep a second's worth of used blocks in the object store.
    "RAY_free_objects_batch_size": "1",
    # Bookkeeping for a dashboard, an autoscaler and other nodes, none of which there are.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
}
_lock = threading.Lock()
_private_session: object = None


def is_private() -> bool:
    """Whether this process started the cluster for itself."""
    return _private_session is not None and internals.session() == _private_session


def connect(**options: Any) -> None:
    global _private_session
    with _lock:
        address = os.environ.get("RAY_ADDRESS") or "local"
        connected = ray.is_initialized()
        if ray.util.client.ray.is_connected() or (not connected and address.startswith("ray://")):
            raise ClusterError(
                "a loader must run inside the cluster, not through Ray Client (ray://); "
                "start the program with `ray job submit`"
            )
        internals.guard_shutdown()
        if connected:
            return
        options = {"logging_level": logging.ERROR, **options}
        if address == "local":
            _start_private(options)
            _private_session = internals.session()
            return
        try:
            _init(address, **options)
        except (ConnectionError, ValueError) as error:
            raise ClusterError(
                f"cannot connect to RAY_ADDRESS={address}: {error}. "
                "Unset it to decode on this machine alone"
            ) from None


def _init(address: str, **options: Any) -> None:
    """Calls `ray.init`, and gives back the numbers that it draws from Python's own generator."""
    state = random.getstate()
    random.seed()  # Ray makes ids of them, which must differ from one connection to the next
    try:
        ray.init(address, **options)
    finally:
        random.setstate(state)


@contextmanager
def borrowed() -> Iterator[None]:
    """Leaves Ray as it found it, since the program may yet call `ray.init` itself."""
    was_connected = ray.is_initialized()
    connect()
    try:
        yield
    finally:
        if not was_connected:
            ray.shutdown()


def survey(without: Collection[str] = ()) -> Capacity:
    """Returns what the cluster has free.

    Args:
        without: The names or labels of actors whose resources are to count as free.
    """
    total = {node["NodeID"]: Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]}
    held: dict[str, Counter[str]] = {node: Counter() for node in total}
    for group in ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for index, node in group["bundles_to_node_id"].items():
                held.get(node, Counter()).update(group["bundles"][index])
    decoding: Counter[str] = Counter()
    for actor in internals.actors():
        if not any(mark in without for mark in actor.marks):
            held.get(actor.node, Counter()).update(actor.resources)
            if DECODE_ACTOR in actor.class_name:
                decoding[actor.node] += actor.resources["GPU"]
    own_node = None if is_private() else ray.get_runtime_context().get_node_id()
    autoscales = not is_private() and internals.autoscales()
    return Capacity(total, held, decoding, autoscales, own_node, scratch())


def scratch() -> str:
    """Returns a folder of ours among the files that Ray keeps for this cluster on each node."""
    sockets = os.path.dirname(min(node["RayletSocketName"] for node in ray.nodes()))
    return os.path.join(os.path.dirname(sockets), "ingest")


def _start_private(options: dict[str, Any]) -> None:
    # Workers can then import whatever this process can, such as the module of a Map.
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": paths}
    environment |= {name: os.environ.get(name, usual) for name, usual in _PRIVATE_SETTINGS.items()}
    with internals.on_loopback_alone(environment):
        try:
            _init("local", num_cpus=ranks.cores(), include_dashboard=False, **options)
        except Exception as error:  # Ray has no class for a start that takes over 30 s
            raise ClusterError(
                f"Ray did not start on this machine: {error} If the machine is busy, try again"
            ) from error
    # Ray opens its session's folder to all users, and puts logs and spilled pixels there.
    os.chmod(os.path.dirname(scratch()), 0o700)
