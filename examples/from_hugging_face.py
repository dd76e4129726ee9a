"""A Hugging Face training script, moved to ingest: python from_hugging_face.py DATA [EPOCHS]

DATA holds train/CLASS/*.jpg and test/CLASS/*.jpg. One line was changed, and says what it was.
"""

import sys

import torch
from datasets import load_dataset
from torchvision import transforms
from transformers import ResNetConfig, ResNetForImageClassification, get_scheduler, set_seed

from ingest import DataLoader  # was: from torch.utils.data import DataLoader

finish = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)
train_transforms = transforms.Compose(
    [transforms.RandomResizedCrop(32, scale=(0.6, 1)), transforms.RandomHorizontalFlip(), *finish]
)
test_transforms = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32), *finish])


def preprocess_train(batch):
    batch["pixel_values"] = [train_transforms(image.convert("RGB")) for image in batch["image"]]
    return batch


def preprocess_test(batch):
    batch["pixel_values"] = [test_transforms(image.convert("RGB")) for image in batch["image"]]
    return batch


def collate_fn(examples):
    pixel_values = torch.stack([example["pixel_values"] for example in examples])
    labels = torch.tensor([example["label"] for example in examples])
    return {"pixel_values": pixel_values, "labels": labels}


def main(folder, epochs=10):
    set_seed(0)
    dataset = load_dataset("imagefolder", data_dir=folder)
    train_set = dataset["train"].with_transform(preprocess_train)
    test_set = dataset["test"].with_transform(preprocess_test)
    options = {"batch_size": 64, "collate_fn": collate_fn, "num_workers": 2}
    train_loader = DataLoader(train_set, shuffle=True, **options)
    test_loader = DataLoader(test_set, **options)
    print(train_loader)

    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1]}
    classes = train_set.features["label"].num_classes
    model = ResNetForImageClassification(
        ResNetConfig(num_labels=classes, layer_type="basic", **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = get_scheduler("linear", optimizer, 0, epochs * len(train_loader))
    model.train()
    for _ in range(epochs):
        for batch in train_loader:
            model(**batch).loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        right = sum((model(**b).logits.argmax(-1) == b["labels"]).sum().item() for b in test_loader)
    print(f"accuracy {right / len(test_set):.3f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
