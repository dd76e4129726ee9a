"""A bucket sampler with Pillow and torchvision under a DataLoader, as diffusion trainers have."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as F

Shape = tuple[int, int]


class Captioned(Dataset[Any]):
    def __init__(self, folder: str, shapes: list[Shape]) -> None:
        self.paths = sorted(p for p in Path(folder).glob("*/*") if p.suffix != ".txt")
        self.shapes = [_nearest(shapes, path) for path in self.paths]

    def __getitem__(self, sample: int) -> dict[str, Any]:
        path, (height, width) = self.paths[sample], self.shapes[sample]
        image = Image.open(path)
        ImageOps.exif_transpose(image, in_place=True)
        image = image if image.mode == "RGB" else image.convert("RGB")
        scale = max(height / image.height, width / image.width)
        cover = F.resize(image, [round(image.height * scale), round(image.width * scale)])
        top, left = random.randint(0, cover.height - height), random.randint(0, cover.width - width)
        pixels = F.to_dtype(F.pil_to_tensor(F.crop(cover, top, left, height, width)), scale=True)
        return {
            "image": F.normalize(pixels, [0.5] * 3, [0.5] * 3, inplace=True),
            "caption": path.with_suffix(".txt").read_text().strip(),
            "original_size": torch.tensor([image.height, image.width]),
            "crop_corner": torch.tensor([top, left]),
        }


def _nearest(shapes: list[Shape], path: Path) -> Shape:
    with Image.open(path) as image:
        width, height = image.size[:: -1 if image.getexif().get(0x0112, 1) > 4 else 1]
    return min(shapes, key=lambda shape: abs(math.log(shape[0] / shape[1] * width / height)))


class BucketSampler:
    def __init__(self, shapes: list[Shape], batch_size: int) -> None:
        self._size, self._buckets = batch_size, defaultdict[Shape, list[int]](list)
        for sample, shape in enumerate(shapes):
            self._buckets[shape].append(sample)

    def __iter__(self) -> Iterator[list[int]]:
        batches, size = [], self._size
        for members in self._buckets.values():
            random.shuffle(members)
            batches += [members[at : at + size] for at in range(0, len(members) - size + 1, size)]
        random.shuffle(batches)
        return iter(batches)


def build(folder: str, shapes: list[Shape], batch_size: int, workers: int) -> Any:
    data = Captioned(folder, shapes)
    sampler = BucketSampler(data.shapes, batch_size)
    return DataLoader(data, batch_sampler=sampler, num_workers=workers, persistent_workers=True)
