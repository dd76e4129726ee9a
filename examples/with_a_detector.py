"""Fine-tunes torchvision's Faster R-CNN under Ray Train: python with_a_detector.py COCO_ROOT"""

import argparse
import tempfile

import ray.train
import ray.train.torch
import torch
from torchvision.models import detection

import ingest


def images_and_targets(batch: dict) -> tuple[list, list[dict]]:
    rows = zip(batch["boxes"], batch["box_labels"], batch["crowd"], strict=True)
    # torchvision keeps class 0 for the background, and cannot learn from crowds.
    targets = [{"boxes": b[~crowd], "labels": labels[~crowd] + 1} for b, labels, crowd in rows]
    return list(batch["image"]), targets


def train(config: dict) -> None:
    source, options = config["source"], config["options"]
    torch.manual_seed(0)
    network = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=options.weights, weights_backbone=None, min_size=options.size, max_size=options.size
    )
    head = network.roi_heads.box_predictor
    network.roi_heads.box_predictor = type(head)(
        head.cls_score.in_features, len(source.classes) + 1
    )
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)
    # The model normalises for itself, and takes values from 0 to 1.
    recipe = ingest.recipes.detection(style="lsj", size=options.size, normalize=False)
    with ingest.Loader(source, recipe, batch_size=2) as loader:
        for epoch in range(options.epochs):
            losses = []
            for images, targets in loader.torch(map=images_and_targets):
                loss = sum(model(images, targets).values())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            rank = ray.train.get_context().get_world_rank()
            print(f"rank {rank}, epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--size", type=int, default=320)
parser.add_argument(
    "--from-scratch", dest="weights", action="store_const", const=None, default="DEFAULT"
)
options = parser.parse_args()

ray.init(include_dashboard=False)
with tempfile.TemporaryDirectory() as results:
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"source": ingest.open(options.data, split="train"), "options": options},
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()
