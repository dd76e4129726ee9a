"""Fine-tunes an 18-layer video ResNet on two workers of Ray Train.

    python video_with_ray_train.py VIDEOS [--weights KINETICS400_V1] [--epochs 5]

VIDEOS are class folders, Kinetics, UCF101 or shards. Only the last stage and the head learn.
"""

import argparse
import tempfile

import ray.train
import ray.train.torch
import torch
from torch import nn
from torchvision.models.video import mc3_18

import ingest


def train(config: dict) -> None:
    source = config["source"]
    torch.manual_seed(0)
    network = mc3_18(weights=config["weights"]).requires_grad_(False)
    network.layer4.requires_grad_(True)
    network.fc = nn.Linear(network.fc.in_features, len(source.classes))
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    recipe = ingest.recipes.video(size=config["size"], frames=config["frames"])
    rank = ray.train.get_context().get_world_rank()
    with ingest.Loader(source, recipe, batch_size=config["batch_size"]) as loader:
        for epoch in range(config["epochs"]):
            losses, clips = [], 0
            for batch in loader.torch():
                loss = nn.functional.cross_entropy(model(batch["video"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                clips += len(batch["video"])
            mean = sum(losses) / len(losses)
            print(f"epoch {epoch}, rank {rank}: loss {mean:.4f} on {clips} clips")


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("videos")
parser.add_argument("--split")
parser.add_argument("--weights", help="KINETICS400_V1 is downloaded; default: random weights")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=4, help="for each worker")
parser.add_argument("--size", type=int, default=112)
parser.add_argument("--frames", type=int, default=16)
options = parser.parse_args()

ray.init(include_dashboard=False)
videos = ingest.open(options.videos, split=options.split)  # indexed once, for both workers
with tempfile.TemporaryDirectory() as results:
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"source": videos, **vars(options)},
        # Trainers must leave some CPU for decoding; by default each reserves a whole one.
        scaling_config=ray.train.ScalingConfig(
            num_workers=2, use_gpu=torch.cuda.device_count() >= 2, resources_per_worker={"CPU": 0.5}
        ),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()
