"""A timm training script, moved to ingest: python from_timm.py DATA [EPOCHS]

DATA holds train/CLASS/*.jpg and test/CLASS/*.jpg. One line was changed, and says what it was.
"""

import sys

import timm
import torch
from timm.data import Mixup, create_transform
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import AverageMeter, accuracy
from torchvision.datasets import ImageFolder

from ingest import DataLoader  # was: from torch.utils.data import DataLoader


def main(folder, epochs=10):
    torch.manual_seed(0)
    augment = create_transform(
        32, is_training=True, scale=(0.6, 1), auto_augment="rand-m5-mstd0.5-inc1", re_prob=0.1
    )
    train_set = ImageFolder(f"{folder}/train", augment)
    test_set = ImageFolder(f"{folder}/test", create_transform(32, crop_pct=1))
    train_loader = DataLoader(train_set, batch_size=64, shuffle=True, num_workers=2, drop_last=True)
    test_loader = DataLoader(test_set, batch_size=256, num_workers=2)
    print(train_loader)

    classes = len(train_set.classes)
    model = timm.create_model("test_resnet", num_classes=classes)
    optimizer = create_optimizer_v2(model, "adamw", lr=5e-3, weight_decay=0.05)
    scheduler = CosineLRScheduler(optimizer, t_initial=epochs)
    mixup, criterion = Mixup(mixup_alpha=0.1, num_classes=classes), SoftTargetCrossEntropy()
    for epoch in range(epochs):
        for images, labels in train_loader:
            images, targets = mixup(images, labels)
            loss = criterion(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step(epoch + 1)

    model.eval()
    top1 = AverageMeter()
    with torch.no_grad():
        for images, labels in test_loader:
            top1.update(accuracy(model(images), labels)[0].item(), len(labels))
    print(f"accuracy {top1.avg / 100:.3f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
