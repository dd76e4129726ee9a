"""RandAugment, random erasing and mixup, put together as timm's training script does."""

import torch
from timm.data import FastCollateMixup, create_dataset, create_loader

from benchmarks.peers import ERASING, Epoch


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    dataset = create_dataset("", folder, is_training=True)
    loader = create_loader(
        dataset,
        (3, size, size),
        batch_size,
        is_training=True,
        auto_augment="rand-m9-n2",
        interpolation="bilinear",
        re_prob=ERASING,
        collate_fn=FastCollateMixup(num_classes=len(dataset.reader.class_to_idx)),
        num_workers=cores,
        device=torch.device("cpu"),
        use_multi_epochs_loader=True,
    )
    return lambda: loader
