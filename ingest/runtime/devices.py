"""Finds the GPU that the launcher has given this rank."""

import torch

from ingest.runtime import ranks


def rank_device() -> torch.device:
    """Returns the card that the program has chosen, or else the one of its local rank."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if ranks.in_ray_train():
        import ray.train.torch

        return ray.train.torch.get_device()
    if current := torch.cuda.current_device():
        return torch.device("cuda", current)
    # Card 0 is also current where nobody has chosen. The model then shows which is meant.
    cards = range(torch.cuda.device_count())
    if len(used := [card for card in cards if torch.cuda.memory_allocated(card)]) == 1:
        return torch.device("cuda", used[0])
    # Some launchers show each process only its own GPU.
    return torch.device("cuda", (ranks.local_rank() or 0) % len(cards))
