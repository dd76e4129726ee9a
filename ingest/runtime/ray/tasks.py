"""Small tasks that ask the other nodes a question, and the ending of tasks that are stuck."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import ray

from ingest.runtime.ray import internals

T = TypeVar("T")
GRACE_SECONDS = 5.0
_LOOK_SECONDS = 30


def on_other_nodes(function: Callable[[], T], seconds: float) -> Iterator[tuple[str, T]]:
    """Runs a function on each other node that can work, and yields its address and the result.

    A node that leaves, or does not answer within `seconds`, is passed over.
    """
    here = ray.get_runtime_context().get_node_id()
    task = ray.remote(num_cpus=0, max_retries=0)(lambda: function())
    asked = {}
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] != here and node["Resources"].keys() & {"CPU", "GPU"}:
            answer = task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote()
            asked[answer] = node["NodeManagerAddress"]
    if not asked:
        return
    answered, late = ray.wait([*asked], num_returns=len(asked), timeout=seconds)
    end_later(late)
    for answer in answered:
        with contextlib.suppress(ray.exceptions.RayError):
            yield asked[answer], ray.get(answer)


def nodes_without(path: str) -> list[str]:
    """Returns the addresses of the nodes that lack a path.

    Args:
        path: A path on this node. If it is missing here too, no node is named.
    """
    # Asking without a connection would connect to whichever Ray runs on this machine.
    if not ray.is_initialized() or not os.path.exists(path):
        return []
    # A lambda travels by value, so the task imports nothing.
    answers = on_other_nodes(lambda: os.path.exists(path), _LOOK_SECONDS)
    return [address for address, exists in answers if not exists]


def end_later(tasks: list[ray.ObjectRef]) -> None:
    """Kills the tasks that are stuck, after a while: Ray aborts if one is cancelled as it ends."""
    session = internals.session()

    def end() -> None:
        # Otherwise any call into Ray would start a new one.
        if internals.session() == session:
            for task in ray.wait(tasks, num_returns=len(tasks), timeout=0, fetch_local=False)[1]:
                ray.cancel(task, force=True)

    if tasks:
        timer = threading.Timer(GRACE_SECONDS, end)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and Ray ends them
            timer.start()
