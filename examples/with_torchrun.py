"""DDP under torchrun: torchrun --nproc-per-node 2 with_torchrun.py CLASS_FOLDERS

Each process starts workers on its share of the cores, unless RAY_ADDRESS names a cluster.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import ingest

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")

source = ingest.open(sys.argv[1])
network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(source.classes)))
model = nn.parallel.DistributedDataParallel(network.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

seen = []
with ingest.Loader(source, ingest.recipes.imagenet(size=32), batch_size=4) as loader:
    for batch in loader.torch():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
        seen += batch["index"].tolist()

print(f"rank {dist.get_rank()} saw {seen}\n", end="")
dist.destroy_process_group()
