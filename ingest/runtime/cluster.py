"""Connects to Ray, or starts a private one."""

import logging
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.utils import get_num_cpus

from ingest.errors import ClusterError
from ingest.runtime import console, ranks

_lock = threading.Lock()
_private_session: object = None


def session() -> object:
    """Differs after every `ray.init`, and is None while Ray is down."""
    worker = ray._private.worker.global_worker
    if (node := worker.node) is None or not ray.is_initialized():
        return None
    return node.session_name, worker.worker_id  # every cluster's first driver has the same id


def is_private() -> bool:
    """Whether this process started the cluster for itself."""
    return _private_session is not None and session() == _private_session


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def connect(**options: Any) -> None:
    """`options` go to `ray.init`, if that is needed."""
    global _private_session
    with _lock:
        address = os.environ.get("RAY_ADDRESS") or "local"
        connected = ray.is_initialized()
        if ray.util.client.ray.is_connected() or (not connected and address.startswith("ray://")):
            raise ClusterError(
                "a loader must run inside the cluster, not through Ray Client (ray://); "
                "start the program with `ray job submit`"
            )
        if connected:
            return
        options = {"logging_level": logging.ERROR, **options}
        if address == "local":
            _start_private(options)
            _private_session = session()
            return
        try:
            ray.init(address, **options)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise ClusterError(
                f"cannot connect to RAY_ADDRESS={address}: {error}. "
                "Unset it to decode on this machine alone"
            ) from None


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


def _cores() -> int:
    """Ray counts a container's quota, but not the cores that a batch system has pinned us to."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(min(get_num_cpus(override_docker_cpu_warning=True), allowed))


def _start_private(options: dict[str, Any]) -> None:
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # loopback only
        # Workers can then import whatever this process can, such as the module of a Map.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard, this process would start, and probe cloud metadata addresses.
        mock.patch.object(Node, "start_api_server", _no_api_server),
        mock.patch.object(ray._private.worker, "ensure_token_if_auth_enabled", _quiet_token),
    ):
        share = max(1, _cores() // ranks.local_processes())
        ray.init("local", num_cpus=share, include_dashboard=False, **options)


def _quiet_token(*arguments: Any, **options: Any) -> None:
    with console.without_lines(b"token"):  # a user's first is announced
        ensure_token_if_auth_enabled(*arguments, **options)


def _no_api_server(node: Node, **options: Any) -> None:
    node._webui_url = ""
