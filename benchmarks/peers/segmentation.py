"""The `ade20k` and `spade` recipes with Pillow and torchvision, under a DataLoader."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as F

from benchmarks.peers import MEAN, STD, Epoch

Pair = tuple[Image.Image, Image.Image]


class Pairs(Dataset):
    def __init__(self, folder: str, augment: Callable[..., tuple]) -> None:
        self._folder, self._augment = Path(folder), augment
        self._stems = sorted(path.stem for path in self._folder.glob("images/*"))

    def __len__(self) -> int:
        return len(self._stems)

    def __getitem__(self, i: int) -> tuple:
        image = Image.open(self._folder / f"images/{self._stems[i]}.jpg").convert("RGB")
        return self._augment(image, Image.open(self._folder / f"masks/{self._stems[i]}.png"))


def _window(side: int, size: int) -> tuple[int, int, int, int]:
    left, top = random.randint(0, side - size), random.randint(0, side - size)
    return left, top, left + size, top + size


def _flipped(image: Image.Image, labels: Image.Image) -> Pair:
    return (F.hflip(image), F.hflip(labels)) if random.random() < 0.5 else (image, labels)


def _ade20k(image: Image.Image, labels: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
    side = int(512 * random.uniform(0.5, 2))
    image = image.resize((side, side), Image.Resampling.BILINEAR)
    labels = labels.resize((side, side), Image.Resampling.NEAREST)
    if side > 512:
        for _ in range(11):
            window = _window(side, 512)
            counts = labels.crop(window).histogram()[1:]  # far faster than np.unique
            if max(counts) < 0.75 * sum(counts):
                break
        image, labels = image.crop(window), labels.crop(window)
    image, labels = _flipped(image, labels)
    changes = [
        (F.adjust_brightness, 1 - 32 / 255, 1 + 32 / 255),
        (F.adjust_saturation, 0.5, 1.5),
        (F.adjust_hue, -18 / 255, 18 / 255),
    ]
    changes.insert(random.choice([1, 3]), (F.adjust_contrast, 0.5, 1.5))
    for change, low, high in changes:
        if random.random() < 0.5:
            image = change(image, random.uniform(low, high))
    if (lack := 512 - side) > 0:
        sides = [lack // 2] * 2 + [(lack + 1) // 2] * 2
        image, labels = F.pad(image, sides, (123, 116, 103)), F.pad(labels, sides, 0)
    return F.pil_to_tensor(image), torch.from_numpy(np.array(labels))


def _spade(image: Image.Image, labels: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
    window = _window(286, 256)
    image = image.resize((286, 286), Image.Resampling.BICUBIC).crop(window)
    image, labels = _flipped(
        image, labels.resize((286, 286), Image.Resampling.NEAREST).crop(window)
    )
    return F.pil_to_tensor(image), torch.from_numpy(np.array(labels))


def build(recipe: str, folder: str, batch_size: int, cores: int) -> Epoch:
    """Workers send uint8, and the trainer converts, as in the original of `ade20k`."""
    pairs = Pairs(folder, _ade20k if recipe == "ade20k" else _spade)
    options = {"drop_last": True, "num_workers": cores, "persistent_workers": True}
    loader = DataLoader(pairs, batch_size, shuffle=True, **options)
    mean, std = (MEAN, STD) if recipe == "ade20k" else ([0.5] * 3, [0.5] * 3)
    offset, divisor = (255 * torch.tensor(values)[:, None, None] for values in (mean, std))

    def finish(images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        labels = labels.long().sub_(1) if recipe == "ade20k" else labels
        return images.float().sub_(offset).div_(divisor), labels

    return lambda: (finish(*batch) for batch in loader)
