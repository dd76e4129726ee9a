"""`recipes.video()` with torchcodec and torchvision, under torch's DataLoader."""

import random
import time
from pathlib import Path

import av
import torch
from torch.utils.data import DataLoader, Dataset
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

FRAMES, STRIDE, SIZE = 16, 4, 224
MEAN, STD = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)


class Clips(Dataset):
    def __init__(self, paths: list[Path], length: int) -> None:
        self.videos, self.length = [(path, _options(path)) for path in paths], length
        # On uint8 tensors, as torchvision advises for speed.
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(SIZE),
                v2.RandomHorizontalFlip(),
                v2.Lambda(torch.Tensor.contiguous),  # which halves the cost of what follows
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, i: int) -> torch.Tensor:
        path, options = self.videos[i % len(self.videos)]
        decoder = VideoDecoder(path, **options)
        last = len(decoder) - 1
        start = random.randint(0, max(0, last - (FRAMES - 1) * STRIDE))
        numbers = [min(start + step * STRIDE, last) for step in range(FRAMES)]
        return self.transform(decoder.get_frames_at(numbers).data).transpose(0, 1)


def _options(path: Path) -> dict[str, object]:
    """Its manual advises approximate seeking, which is used where it is right and faster."""
    with av.open(path) as container:
        options = {"stream_index": container.streams.video[0].index}
    exact = VideoDecoder(path, **options)
    numbers = [*range(len(exact) - 1, 0, -17)]
    try:
        quick = VideoDecoder(path, **options, seek_mode="approximate")
        is_right = len(quick) == len(exact) and all(quick[n].equal(exact[n]) for n in numbers)
    except (RuntimeError, ValueError):
        is_right = False

    def seconds(mode: str) -> float:
        started = time.process_time()
        for start in range(0, len(exact), len(exact) // 4 + 1):
            clip = [*range(start, len(exact), STRIDE)][:FRAMES]
            VideoDecoder(path, **options, seek_mode=mode).get_frames_at(clip)
        return time.process_time() - started

    return options | {"seek_mode": min(["exact", "approximate"][: 1 + is_right], key=seconds)}


def build(paths: list[Path], length: int, batch_size: int, cores: int) -> DataLoader:
    return DataLoader(Clips(paths, length), batch_size, shuffle=True, num_workers=cores)
