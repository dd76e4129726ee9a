"""DDP under Ray Train: python with_ray_train.py CLASS_FOLDERS"""

import sys
import tempfile

import ray.train
import ray.train.torch
import torch
from torch import nn

import ingest


def train(config: dict) -> None:
    source = config["source"]
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, len(source.classes)))
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = []
    with ingest.Loader(source, ingest.recipes.imagenet(size=32), batch_size=4) as loader:
        for batch in loader.torch():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            seen += batch["index"].tolist()
    print(f"rank {ray.train.get_context().get_world_rank()} saw {seen}")


ray.init(include_dashboard=False)
with tempfile.TemporaryDirectory() as results:
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"source": ingest.open(sys.argv[1])},  # listed once, for all ranks
        # Trainers must leave some CPU for decoding; by default each reserves a whole one.
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()
