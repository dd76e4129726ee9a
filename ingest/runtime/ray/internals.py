"""What Ray's core has no public call for. Only this file and `ray_data` know Ray's internals.

No batch depends on them: where a Ray lacks a hook, the function gives a cautious answer instead.
"""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast
from unittest import mock

import ray
from ray.runtime_context import get_runtime_context  # `ray`'s own would start a cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

F = TypeVar("F", bound=Callable[..., Any])
_MISSING_HOOK = ImportError, AttributeError, TypeError
_HEAD, _HEAD_SECONDS = "node:__internal_head__", 30
_log = logging.getLogger("ingest")


def _or_else(otherwise: Callable[..., Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except _MISSING_HOOK as error:
                _log.debug("Ray %s has no hook for %s: %s", ray.__version__, call.__name__, error)
                return otherwise(*arguments)

        return cast(F, call)

    return decorate


class Actor(NamedTuple):
    node: str
    resources: Counter[str]
    class_name: str
    marks: tuple[str, ...]
    """The actor's name and the values of its labels."""


def _public_session() -> object:
    if not ray.is_initialized():
        return None
    return get_runtime_context().get_node_id(), get_runtime_context().get_worker_id()


@_or_else(_public_session)
def session() -> object:
    """Returns a value that differs after every `ray.init`, or None while Ray is not up."""
    from ray._private.worker import global_worker as own

    if (node := own.node) is None or not ray.is_initialized():
        return None
    return node.session_name, own.worker_id  # every cluster's first driver has the same id


@_or_else(lambda: get_runtime_context().get_actor_id() is None)
def is_task() -> bool:
    from ray._private.worker import global_worker

    return global_worker.mode == ray.WORKER_MODE and get_runtime_context().get_actor_id() is None


@cache
@_or_else(lambda: None)
def guard_shutdown() -> None:
    """Keeps other threads from Ray's native worker while `ray.shutdown` destroys it.

    Ray ends the whole process if a thread then calls it, or so much as drops a reference.
    """
    from ray._private import worker

    disconnect, own = worker.disconnect, worker.global_worker

    def disconnect_and_hide(*arguments: Any, **options: Any) -> None:
        disconnect(*arguments, **options)
        if own.mode == ray.SCRIPT_MODE:
            with suppress(*_MISSING_HOOK):
                own.core_worker = SimpleNamespace(shutdown_driver=own.core_worker.shutdown_driver)

    worker.disconnect = disconnect_and_hide


@contextmanager
def on_loopback_alone(environment: dict[str, str]) -> Iterator[None]:
    """Makes a `ray.init` inside it start a cluster on loopback alone, with these variables."""
    environment = {**environment, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    patches: dict[str, Any] = {
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
        # Even with no dashboard, this process would start, and probe cloud metadata addresses.
        "ray._private.node.Node.start_api_server": _no_api_server,
    }
    with suppress(*_MISSING_HOOK):
        from ray._private.worker import ensure_token_if_auth_enabled as make_token

        # Ray's native code announces a user's first token before any log level applies.
        patches["ray._private.worker.ensure_token_if_auth_enabled"] = partial(_silently, make_token)
    with mock.patch.dict("os.environ", environment), _patched(patches):
        yield


@contextmanager
def _patched(patches: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for target, replacement in patches.items():
            with suppress(*_MISSING_HOOK):
                stack.enter_context(mock.patch(target, replacement))
        yield


def _silently(function: Callable[..., None], *arguments: Any, **options: Any) -> None:
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            function(*arguments, **options)
        finally:
            os.dup2(stderr.fileno(), 2)


def _no_api_server(node: Any, **options: Any) -> None:
    node._webui_url = ""


@_or_else(list)
def actors() -> list[Actor]:
    """Lists the actors that are alive, outside placement groups."""
    from ray._private.state import state as table
    from ray.core.generated.gcs_pb2 import ActorTableData

    if hasattr(table, "_check_connected"):  # before Ray 2.52
        table._check_connected()
        accessor = table.global_state_accessor
    else:
        accessor = table._connect_and_get_accessor()
    found = []
    for record in accessor.get_actor_table(None, "ALIVE"):
        if not (actor := ActorTableData.FromString(record)).placement_group_id:
            node = actor.address.node_id.hex()
            resources = Counter(dict(actor.required_resources))
            marks = actor.name, *getattr(actor, "labels", {}).values()
            found.append(Actor(node, resources, actor.class_name, marks))
    return found


@_or_else(lambda: True)  # then a shortage is waited out, and raised later
def autoscales() -> bool:
    """Whether the cluster autoscales.

    An autoscaler gives nodes a type; otherwise Ray makes up `node_<id>`.
    """
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray._private.worker import global_worker
    from ray.experimental.internal_kv import _internal_kv_get

    nodes = global_worker.gcs_client.get_all_node_info()
    status = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
    types = [node.node_type_name for node in nodes.values()]
    types += status.get("autoscaler_report", {}).get("active_nodes", {})
    has_types = any(name and not re.fullmatch("node_[0-9a-f]{56}", name) for name in types)
    return has_types and not _is_fixed(global_worker.node.session_name)


@cache
def _is_fixed(session_name: str) -> bool:
    """Whether the cluster has no autoscaler, although its nodes have types, as under KubeRay.

    Only the head shows that: in the autoscaler's place, it runs a monitor with no configuration.
    One process asks for all.
    """
    from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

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


@_or_else(lambda node: "DEFAULT")
def preferring(node: str) -> object:
    """Returns a strategy that takes this node while it has room, and any other after that."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


@cache
@_or_else(lambda actor_class: None)
def hide_retried_calls(actor_class: str) -> None:
    """Hides Ray's reports of retried calls, which come even when a pool is closed."""
    from ray._private import worker

    show = worker.print_to_stdstream
    marks = actor_class, "will be retried"

    def show_others(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") != "raylet" or not all(mark in data["lines"][0] for mark in marks):
            show(data, ignore_prefix)

    worker.print_to_stdstream = show_others


@_or_else(lambda dataset: dataset)
def with_own_context(dataset: Any) -> Any:
    """Copies a dataset with its `DataContext`, so that it counts its own executions."""
    return dataset.copy(dataset, _deep_copy=True)


@_or_else(lambda context: None)
def finished_executions(context: Any) -> int | None:
    """Counts the finished executions of the dataset with this context, as Ray's shuffles do."""
    return int(context._execution_idx)
