"""Export a pretrained model's features of every image, in order."""

import argparse
from functools import partial
from importlib.util import find_spec
from typing import Any

import ingest
from ingest import tools
from jobs.flags.data import add_data_arguments, main_split, open_data
from jobs.flags.loading import WEIGHTS_HELP, add_predictor_arguments
from jobs.flags.output import add_output_arguments, output_from
from jobs.flags.values import at_least

USAGE = "DATA --output FOLDER --model NAME"
EXAMPLE = "ingest features data/pets --output features/pets --model timm/resnet18.a1_in1k"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_output_arguments(parser, "FOLDER", "a new folder, or one whose export is to go on")
    add("--model", required=True, metavar="NAME", help="timm/NAME, or a torchvision classifier")
    add("--weights", metavar="FILE", help=WEIGHTS_HELP)
    add("--split", help="the split to export (default: train, or else DATA itself)")
    add("--format", choices=("npy", "parquet"), default="npy", help="of the files (default: npy)")
    add("--batch-size", type=at_least(1), default=64, help="the rows in each file (default: 64)")
    add(
        "--preprocessing",
        choices=("model", "imagenet"),
        default="model",
        help="the model's own, or the imagenet recipe's, which squeezes images (default: model)",
    )
    add("--size", type=at_least(1), help="the images' side (default: the model's)")
    add_predictor_arguments(parser)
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
