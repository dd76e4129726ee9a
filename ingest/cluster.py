"""What the connected Ray cluster has free, for programs that place their own trainers on it."""

from ingest.runtime.capacity import Capacity
from ingest.runtime.ray.cluster import is_private, scratch, survey
from ingest.runtime.ray.tasks import nodes_without

__all__ = ["Capacity", "is_private", "nodes_without", "scratch", "survey"]
