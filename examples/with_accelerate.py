"""Hugging Face Accelerate, with the loader's position in its saved state.

accelerate launch with_accelerate.py CLASS_FOLDERS RUN_FOLDER
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn

import ingest

accelerator = Accelerator(cpu=not torch.cuda.is_available())
source = ingest.open(sys.argv[1])
network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(source.classes)))
model, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), lr=0.01))

seen = []
with ingest.Loader(source, ingest.recipes.imagenet(size=32), batch_size=4) as loader:
    batches = loader.torch(accelerator.device)  # already sharded, so it needs no prepare()
    accelerator.register_for_checkpointing(batches)

    def train(until_step: int | None) -> None:
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            seen.extend(batch["index"].tolist())
            if loader.step == until_step:
                break

    train(until_step=3)
    accelerator.save_state(sys.argv[2])
    accelerator.wait_for_everyone()
    accelerator.load_state(sys.argv[2])  # as a restarted job would
    train(until_step=None)

print(f"rank {accelerator.process_index} saw {seen}\n", end="")
accelerator.end_training()
