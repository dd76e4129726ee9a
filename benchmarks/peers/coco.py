"""`CocoDetection` and torchvision v2 under a DataLoader, as torchvision's guide sets them up."""

import random
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, io, tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from benchmarks.peers import MEAN, STD


class Coco(datasets.CocoDetection):
    def _load_image(self, id: int) -> torch.Tensor:
        # Faster than Pillow, and uint8 tensors are what the transforms are fastest on.
        path = f"{self.root}/{self.coco.imgs[id]['file_name']}"
        return tv_tensors.Image(io.decode_image(path, mode="RGB"))


class RandomSizeCrop(v2.Transform):
    """With `frame`, it is padded below and to the right to that square."""

    def __init__(self, least: int, most: int, frame: int = 0) -> None:
        super().__init__()
        self.least, self.most, self.frame = least, most, frame

    def make_params(self, inputs: list[Any]) -> dict[str, Any]:
        sides = v2.query_size(inputs)
        size = [random.randint(min(side, self.least), min(side, self.most)) for side in sides]
        corner = [random.randint(0, side - own) for side, own in zip(sides, size, strict=True)]
        return {"area": (*corner, *size)}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        value, (*_, height, width) = F.crop(value, *params["area"]), params["area"]
        if min(height, width) >= self.frame:
            return value
        fill = [124, 116, 104] if isinstance(value, tv_tensors.Image) else 0
        return F.pad(value, [0, 0, self.frame - width, self.frame - height], fill)


def _steps(style: str) -> list[v2.Transform]:
    if style == "lsj":
        return [v2.ScaleJitter((1024, 1024)), RandomSizeCrop(1024, 1024, frame=1024)]
    crop = v2.RandomApply([v2.RandomShortestSize([400, 500, 600]), RandomSizeCrop(384, 600)])
    return [crop, v2.RandomShortestSize([*range(480, 801, 32)], 1333)]


def _collate(samples: list[tuple[torch.Tensor, dict]]) -> tuple[torch.Tensor, tuple[dict, ...]]:
    """Images are padded in shared memory, as the default does. Masks stay as they are."""
    images, targets = zip(*samples, strict=True)
    shape = len(images), 3, *(max(image.shape[axis] for image in images) for axis in (1, 2))
    storage = torch.UntypedStorage._new_shared(4 * torch.Size(shape).numel())  # of zeros
    batch = torch.empty(0).set_(storage).view(shape)
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]] = image
    return batch, targets


def build(
    style: str, masks: bool, images: str, annotations: str, batch_size: int, cores: int
) -> Iterable[Any]:
    steps = [*_steps(style), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
    steps += [v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)]
    dataset = Coco(
        images, annotations, transforms=v2.Compose([*steps, v2.Normalize(MEAN, STD, True)])
    )
    # Its transforms fail on an image without objects, so its users leave those out.
    dataset.ids = [i for i in dataset.ids if dataset.coco.imgToAnns[i]]
    keys = ["boxes", "labels", "masks"] if masks else ["boxes", "labels"]
    dataset = datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=keys)
    options = {"drop_last": True, "num_workers": cores, "persistent_workers": True}
    return DataLoader(dataset, batch_size, shuffle=True, collate_fn=_collate, **options)
