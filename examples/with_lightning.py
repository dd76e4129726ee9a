"""PyTorch Lightning, stopped in mid-epoch and resumed from its own checkpoint.

python with_lightning.py CLASS_FOLDERS RUN_FOLDER --max-steps 3
python with_lightning.py CLASS_FOLDERS RUN_FOLDER
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import ingest


class Classifier(lightning.LightningModule):
    def __init__(self, source: ingest.Source) -> None:
        super().__init__()
        self.source = source
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(source.classes)))
        self.seen: list[int] = []

    def train_dataloader(self) -> object:
        # Lightning finds the view's state_dict, and saves the position in each checkpoint.
        return ingest.Loader(self.source, ingest.recipes.imagenet(size=32), batch_size=4).torch()

    def training_step(self, batch: dict) -> torch.Tensor:
        self.seen += batch["index"].tolist()
        return nn.functional.cross_entropy(self.network(batch["image"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("run", type=Path)
    parser.add_argument("--max-steps", type=int, default=-1)
    options = parser.parse_args()

    model = Classifier(ingest.open(options.data))
    trainer = lightning.Trainer(
        devices=2,
        strategy="ddp",
        max_epochs=2,
        max_steps=options.max_steps,
        callbacks=ModelCheckpoint(
            options.run, "latest", every_n_train_steps=1, enable_version_counter=False
        ),
        logger=False,
        enable_progress_bar=False,
    )
    latest = options.run / "latest.ckpt"
    trainer.fit(model, ckpt_path=latest if latest.exists() else None)
    print(f"rank {trainer.global_rank} saw {model.seen}\n", end="")
