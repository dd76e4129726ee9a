"""Which nodes of the cluster cannot see a path."""

import os

import ray

_SECONDS = 30


def nodes_without(path: str) -> list[str]:
    """Returns the addresses of the nodes that lack a path.

    Args:
        path: A path on this node. If it is missing here too, no node is named.
    """
    if not ray.is_initialized():  # asking would connect to whichever Ray runs on this machine
        return []
    here = ray.get_runtime_context().get_node_id()
    others = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and node["Resources"].keys() & {"CPU", "GPU"}
    ]
    if not others or not os.path.exists(path):
        return []
    # A lambda travels by value, so the task imports nothing.
    exists = ray.remote(num_cpus=0, max_retries=0)(lambda: os.path.exists(path))
    asked = {
        exists.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(): node
        for node in others
    }
    answered, late = ray.wait(list(asked), num_returns=len(asked), timeout=_SECONDS)
    for answer in late:
        ray.cancel(answer)
    return [asked[answer]["NodeManagerAddress"] for answer in answered if _is_no(answer)]


def _is_no(answer: ray.ObjectRef) -> bool:
    try:
        return not ray.get(answer)
    except ray.exceptions.RayError:  # the node has left
        return False
