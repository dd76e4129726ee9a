"""Joins torch's trainers without opening a port to the network, if they share a machine."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig

from ingest import cluster


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        """Joins one machine's trainers through a file, as a TCP store listens everywhere."""
        if len({*worker_group.execute(_node)}) > 1:
            super().on_start(worker_group, backend_config)
            return
        file = os.path.join(worker_group.execute_single(0, _scratch), uuid.uuid4().hex)
        count = len(worker_group)
        start = worker_group.execute_single_async
        ray.get([start(n, _join, backend_config.backend, file, n, count) for n in range(count)])


@dataclass
class RendezvousConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


def _node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _scratch() -> str:
    os.makedirs(folder := cluster.scratch(), exist_ok=True)
    return folder


def _join(backend: str, file: str, rank: int, count: int) -> None:
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    dist.init_process_group(backend, store=dist.FileStore(file, count), rank=rank, world_size=count)
