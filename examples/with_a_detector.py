"""Fine-tunes torchvision's Faster R-CNN under Ray Train: python with_a_detector.py COCO_ROOT"""

import argparse
import tempfile

import ray.train
import ray.train.torch
import timm
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import ingest


def detector(weights: dict, classes: int, size: int) -> FasterRCNN:
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    backbone.body.load_state_dict(weights)
    few_regions = {"rpn_post_nms_top_n_train": 128, "box_batch_size_per_image": 32}  # for a CPU
    return FasterRCNN(backbone, classes + 1, min_size=size, max_size=size, **few_regions)


def images_and_targets(batch: dict) -> tuple[list, list[dict]]:
    rows = zip(batch["boxes"], batch["box_labels"], batch["crowd"], strict=True)
    # torchvision keeps class 0 for the background, and cannot learn from crowds.
    targets = [{"boxes": b[~crowd], "labels": labels[~crowd] + 1} for b, labels, crowd in rows]
    return list(batch["image"]), targets


def train(config: dict) -> None:
    source, size = config["source"], config["size"]
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(detector(config["weights"], len(source.classes), size))
    learnt = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learnt, lr=2e-4, fused=True)
    # The model normalises for itself, and takes values from 0 to 1.
    recipe = ingest.recipes.detection(style="lsj", size=size, normalize=False)
    with ingest.Loader(source, recipe, batch_size=2) as loader:
        for epoch in range(config["epochs"]):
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
config = vars(parser.parse_args())
config["source"] = ingest.open(config["data"], split="train")
config["weights"] = timm.create_model("resnet18.a1_in1k", True, num_classes=0).state_dict()

ray.init(include_dashboard=False)
with tempfile.TemporaryDirectory() as results:
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()
