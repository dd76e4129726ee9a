"""A stage's tasks or actors, in the terms of Ray Data 2.51 and later."""

import inspect
from typing import Any

import ray.data

from ingest.runtime.executor import CALLS_PER_ACTOR


def strategy(tasks: int | None, actors: tuple[int, int] | None) -> Any:
    if actors is None:
        return ray.data.TaskPoolStrategy(tasks)
    calls = {"max_concurrent_calls_per_actor": CALLS_PER_ACTOR}
    if calls.keys() - inspect.signature(ray.data.ActorPoolStrategy).parameters.keys():
        calls = {}
    return ray.data.ActorPoolStrategy(min_size=actors[0], max_size=actors[1], **calls)
