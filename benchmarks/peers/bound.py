"""Reads and decodes whole images on every core, and does nothing else."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simplejpeg
import torch

from benchmarks.peers import Epoch, list_files


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    paths, threads = list_files(folder)[0], ThreadPoolExecutor(cores)
    stand_in = torch.empty(batch_size, 3, size, size)

    def decode(start: int) -> tuple[torch.Tensor, None]:
        for path in paths[start : start + batch_size]:
            simplejpeg.decode_jpeg(Path(path).read_bytes(), "RGB")
        return stand_in, None

    return lambda: threads.map(decode, range(0, len(paths) - batch_size + 1, batch_size))
