from functools import partial

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.peers import JITTER, MEAN, RATIO, SCALE, STD, Epoch


def transform(size: int) -> v2.Compose:
    # On uint8 tensors, as torchvision advises for speed.
    return v2.Compose(
        [
            v2.RandomResizedCrop(size, SCALE, RATIO, antialias=False),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(JITTER, JITTER, JITTER),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )


def build(folder: str, size: int, batch_size: int, cores: int, exif: bool = False) -> Epoch:
    decode = partial(decode_image, mode="RGB", apply_exif_orientation=exif)
    loader = DataLoader(
        ImageFolder(folder, transform(size), loader=decode),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=cores,
        persistent_workers=True,
        pin_memory=torch.cuda.is_available(),
    )
    return lambda: loader


upright = partial(build, exif=True)
