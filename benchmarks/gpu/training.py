"""A real training step, which competes with a loader for the card and for Python."""

from collections.abc import Iterator

import torch
import torchvision


def trained_on(batches: Iterator[torch.Tensor], name: str, device: str) -> Iterator[torch.Tensor]:
    """Yields each batch after a step on it, in bfloat16 and channels-last."""
    place = torch.device(device)
    model = torchvision.models.get_model(name).to(place, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for images in batches:
        labels = torch.arange(len(images), device=place) % 1000
        with torch.autocast(place.type, torch.bfloat16, enabled=place.type == "cuda"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield images
