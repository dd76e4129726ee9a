"""A torchvision training script, moved to ingest: python from_torchvision.py DATA [EPOCHS]

DATA holds train/CLASS/*.jpg and test/CLASS/*.jpg. One line was changed, and says what it was.
"""

import sys

import torch
from torch import nn
from torchvision import datasets, transforms

from ingest import DataLoader  # was: from torch.utils.data import DataLoader


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()


def main(folder, epochs=10):
    torch.manual_seed(0)
    finish = transforms.ToTensor(), transforms.Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26])
    augment = transforms.RandomResizedCrop(32, scale=(0.6, 1)), transforms.RandomHorizontalFlip()
    centre = transforms.Resize(32), transforms.CenterCrop(32)
    train_set = datasets.ImageFolder(f"{folder}/train", transforms.Compose([*augment, *finish]))
    test_set = datasets.ImageFolder(f"{folder}/test", transforms.Compose([*centre, *finish]))
    train_loader = DataLoader(train_set, batch_size=64, shuffle=True, num_workers=2, drop_last=True)
    test_loader = DataLoader(test_set, batch_size=256, num_workers=2)
    print(train_loader)

    head = nn.Flatten(), nn.Linear(64 * 4 * 4, len(train_set.classes))
    model = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), *head)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()

    model.eval()
    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in test_loader)
    print(f"accuracy {right / len(test_set):.3f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
