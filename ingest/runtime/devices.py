"""Finds the GPU that the launcher has given this rank."""

import os

import torch

from ingest.runtime import ranks


def rank_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks.in_ray_train():
        import ray.train.torch

        return ray.train.torch.get_device()
    if local_rank := os.environ.get("LOCAL_RANK"):
        # Some launchers show each process only its own GPU.
        return torch.device("cuda", int(local_rank) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
