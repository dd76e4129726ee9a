from pathlib import Path
from typing import Any

import ray
import torch

from benchmarks.peers import Epoch, dataloader
from ingest.runtime.ray import cluster


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    cluster.connect()  # the same private Ray as ours, on loopback alone
    ray.data.DataContext.get_current().enable_progress_bars = False
    labels = {path.name: label for label, path in enumerate(sorted(Path(folder).iterdir()))}
    transform = dataloader.transform(size)

    def augment(row: dict[str, Any]) -> dict[str, Any]:
        image = transform(torch.tensor(row["image"]).permute(2, 0, 1))
        return {"image": image.numpy(), "label": labels[Path(row["path"]).parent.name]}

    dataset = ray.data.read_images(folder, mode="RGB", include_paths=True, shuffle="files")
    dataset = dataset.map(augment)
    return lambda: (
        (batch["image"], batch["label"])
        for batch in dataset.iter_torch_batches(batch_size=batch_size, drop_last=True)
    )
