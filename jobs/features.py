"""Export a pretrained model's features of every image, in order."""

import argparse
from functools import partial
from importlib.util import find_spec
from typing import Any

import ingest
from ingest import tools
from jobs.flags import (
    add_data_arguments,
    add_overwrite_argument,
    at_least,
    main_split,
    open_data,
    output_from,
)

EXAMPLE = "ingest features data/imagenet features/val --split val --model timm/resnet18.a1_in1k"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a new folder, or one whose export is to go on")
    parser.add_argument("--model", required=True, help="timm/NAME, or a torchvision classifier")
    parser.add_argument(
        "--weights", metavar="FILE", help="a state dict, or 'none'; default: the published ones"
    )
    parser.add_argument("--split", help="default: train, or else the location itself")
    parser.add_argument("--format", choices=("npy", "parquet"), default="npy", help="default: npy")
    parser.add_argument("--batch-size", type=at_least(1), default=64, help="rows per file; 64")
    parser.add_argument(
        "--preprocessing",
        choices=("model", "imagenet"),
        default="model",
        help="the model's own (default), or the imagenet recipe's, which squeezes images",
    )
    parser.add_argument("--size", type=at_least(1), help="image side; default: the model's")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--workers", type=at_least(1), help="default: one for each GPU or core")
    add_overwrite_argument(parser)
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    if not (find_spec("torch") and find_spec("torchvision")):
        raise ingest.ConfigError("features need torch: pip install 'ray-ingest[torch]'")
    output = output_from(options)
    source = open_data(options, split := main_split(options))
    if source.schema.followers:
        source = open_data(options, split, label=False)
    tools.probe(source, options.data)  # before the long import of torch
    from jobs.train.torch import backbones

    backbone = backbones.load(options.model, options.weights, options.size)
    recipe = backbone.recipe if options.preprocessing == "model" else _squeezing(backbone.recipe)
    size = list(vars(recipe.steps[1])["size"])
    if ingest.Predictor.needs_ray(options.device):
        tools.connect(options.data)
    predictor = ingest.Predictor(
        partial(backbones.embedder, backbone.network),
        recipe,
        framework="torch",
        device=options.device,
        workers=options.workers,
    )
    model = {
        "model": options.model,
        "weights": backbone.digest(),
        "preprocessing": options.preprocessing,
        "size": size,
    }
    counts = tools.export_features(
        source,
        options.data,
        output,
        predictor,
        model=model,
        width=backbones.width_of(backbone.network, size, options.model),
        batch_size=options.batch_size,
        format=options.format,
    )
    return {"output": str(output), "model": options.model, **counts}


def describe(result: dict[str, Any]) -> str:
    kept = result["batches"] - result["written"]
    return f"{result['width']} features of {result['samples']:,} images in {result['output']}" + (
        f"; {kept:,} of {result['batches']:,} batches were there already" if kept else ""
    )


def _squeezing(own: ingest.Recipe) -> ingest.Recipe:
    """Returns the imagenet recipe's resize, with the model's size, mean and deviation."""
    usual = ingest.recipes.imagenet(train=False, size=vars(own.steps[1])["size"])
    return ingest.Recipe([*usual.steps[:-1], own.steps[-1]], train=False)
