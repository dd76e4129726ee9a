"""A tiny diffusion model: torchrun --nproc-per-node 2 text_to_image.py COCO_ROOT CHECKPOINT

Kill it, and start it again on any number of ranks. It goes on with the samples that were left.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import ingest
from ingest import transforms as T

SIDE, TOKENS, WIDTH, SAVE_EVERY = 64, 77, 32, 5


def tokenise(sample, rng):
    """Runs in the workers. Each byte is a token, and one caption in ten is left empty."""
    text = b"" if rng.random() < 0.1 else sample["caption"].encode()[:TOKENS]
    tokens = np.frombuffer(text.ljust(TOKENS, b"\0"), np.uint8).astype(np.int64)
    return {"image": sample["image"], "tokens": tokens}


class Denoiser(nn.Module):
    """Predicts the noise, given the caption, the time, the original size and the crop's corner."""

    def __init__(self):
        super().__init__()
        self.text, self.numbers = nn.EmbeddingBag(256, WIDTH, padding_idx=0), nn.Linear(5, WIDTH)
        self.first = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.rest = nn.Sequential(nn.SiLU(), nn.Conv2d(WIDTH, 3, 3, padding=1))

    def forward(self, noisy, time, batch):
        numbers = torch.cat([time, batch["original_size"] / 1024, batch["crop_corner"] / SIDE], 1)
        condition = self.text(batch["tokens"]) + self.numbers(numbers)
        return self.rest(self.first(noisy) + condition[:, :, None, None])


def loss_of(model, batch):
    images = batch["image"]
    noise, time = torch.randn_like(images), torch.rand(len(images), 1, device=images.device)
    angle = time[:, :, None, None] * torch.pi / 2
    errors = model(angle.cos() * images + angle.sin() * noise, time, batch) - noise
    return (errors.square().mean((1, 2, 3)) * batch["mask"]).mean()  # fillers do not count


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=2)
options = parser.parse_args()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(Denoiser().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

source = ingest.open(options.data, split="train", caption=True)
recipe = ingest.Recipe([T.FitBucket(track=True), T.Map(tokenise), T.Normalize([0.5], [0.5])])
shapes = ingest.buckets(SIDE, multiple=8)
loader = ingest.Loader(source, recipe, batch_size=options.batch_size, buckets=shapes, last="pad")

parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    done = saved["done"]
    torch.manual_seed(done * dist.get_world_size() + dist.get_rank())  # or the noise would repeat

with loader:
    for epoch in range(loader.epoch, options.epochs):
        for batch in loader.torch(device):
            loss, ids = loss_of(model, batch), batch["index"][batch["mask"]].tolist()
            shape = "x".join(map(str, batch["image"].shape[2:]))
            print(f"step {done} epoch {epoch} {shape} loss {loss:.3f} {ids}\n", end="", flush=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            done += 1
            if done % SAVE_EVERY == 0 and dist.get_rank() == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "done": done}, partial := Path(f"{options.checkpoint}.new"))
                partial.replace(options.checkpoint)

dist.destroy_process_group()
