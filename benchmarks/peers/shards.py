"""Mosaic's StreamingDataset and webdataset, each under a DataLoader with torchvision."""

import glob
from functools import partial

import torch
import webdataset
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_image

from benchmarks.peers import Epoch
from benchmarks.peers.dataloader import transform
from tests.support.writers import mosaic


def _decode(augment: object, data: bytes) -> torch.Tensor:
    return augment(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB"))


def _epochs(dataset: Dataset, batch_size: int, cores: int) -> Epoch:
    loader = DataLoader(
        dataset, batch_size, drop_last=True, num_workers=cores, persistent_workers=True
    )
    return lambda: loader


def streaming(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    decode = partial(_decode, transform(size))

    class Images(mosaic("dataset").StreamingDataset):
        def get_item(self, sample_id: int, retry: int = 7) -> tuple[torch.Tensor, int]:
            row = super().get_item(sample_id, retry)
            return decode(row["image"]), row["label"]

    return _epochs(Images(local=folder, shuffle=True, batch_size=batch_size), batch_size, cores)


def tars(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    dataset = webdataset.WebDataset(sorted(glob.glob(f"{folder}/*.tar")), shardshuffle=100)
    dataset = dataset.shuffle(1000).to_tuple("jpg", "cls")
    return _epochs(dataset.map_tuple(partial(_decode, transform(size)), int), batch_size, cores)
