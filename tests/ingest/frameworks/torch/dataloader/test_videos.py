"""A user's own dataset of videos runs as written, and gives what torch's loader gives."""

import random
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

import ingest
from tests.support.loaders import assert_same, seed_all
from tests.support.videos import write_classes


class Clips(torch.utils.data.Dataset):
    """Seeks to a random time, and transforms four frames as tensors or as Pillow's images."""

    def __init__(self, folder, as_images, is_random):
        self.paths, self.as_images = sorted(folder.rglob("*.mp4")), as_images
        self.is_random = is_random

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with av.open(self.paths[index]) as container:
            container.seek(random.randrange(1_000_000) if self.is_random else 100_000 * index)
            frames = [frame for frame, _ in zip(container.decode(video=0), range(4), strict=False)]
        if self.as_images:
            steps = transforms.Compose([transforms.Resize((24, 24)), transforms.ToTensor()])
            clip = torch.stack([steps(frame.to_image()) for frame in frames])
        else:
            pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
            crop = (v2.RandomCrop if self.is_random else v2.CenterCrop)(24)
            clip = crop(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        return {"video": clip, "label": index % 2, "pts": frames[0].pts, "index": index}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("videos"))


def epochs(kind, dataset, workers):
    """In a new thread, since PyAV hangs in the forks of one that has converted a frame."""

    def two_epochs():
        seed_all(0)
        loader = kind(dataset, batch_size=4, shuffle=True, num_workers=workers)
        return [batch for _ in range(2) for batch in loader]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(two_epochs).result()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("as_images", [False, True])
def test_the_batches_are_torchs(folder, as_images, workers):
    dataset = Clips(folder, as_images, is_random=False)
    ours = epochs(ingest.DataLoader, dataset, workers)
    assert_same(ours, epochs(torch.utils.data.DataLoader, dataset, workers))
    assert [batch["video"].shape for batch in ours[:2]] == [(4, 4, 3, 24, 24), (2, 4, 3, 24, 24)]


@pytest.mark.slow
def test_random_clips_come_in_torchs_order_and_vary(folder):
    dataset = Clips(folder, as_images=False, is_random=True)
    ours = epochs(ingest.DataLoader, dataset, 2)
    theirs = epochs(torch.utils.data.DataLoader, dataset, 2)
    assert_same([batch["index"] for batch in ours], [batch["index"] for batch in theirs])
    assert_same(ours, epochs(ingest.DataLoader, dataset, 2))
    starts = {
        pair for b in ours for pair in zip(b["index"].tolist(), b["pts"].tolist(), strict=True)
    }
    assert len(starts) > len(dataset)
