"""Draw a contact sheet of exactly what training sees."""

import argparse
import os
import posixpath
from dataclasses import replace
from typing import Any, get_args

import ingest
from ingest import tools
from ingest.tools import printable
from jobs.flags.data import add_caption_and_video_arguments, main_split, open_data
from jobs.flags.loading import (
    RECIPES,
    add_buckets_argument,
    add_recipe_arguments,
    add_trainers_argument,
    batch_size_from,
    buckets_from,
    make_recipe,
    size_from,
)
from jobs.flags.output import add_overwrite_argument, output_from
from jobs.flags.values import at_least
from jobs.predict.classifier import Classifier
from jobs.train.data import add_val_share_argument, fitting_batch, trained_part
from jobs.train.job import classifier_recipe

USAGE = "DATA --output FILE"
EXAMPLE = "ingest preview data/imagenet --recipe imagenet --output sheet.png --epoch 3 --step 120"
_USUAL_COUNT = 16
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, metavar="FILE", help="a .png or .jpg file")
    add_overwrite_argument(parser)
    add("--split", help="the split to draw from (default: train, or else DATA itself)")
    add(
        "--model",
        help="use the recipe that train gives this timm/NAME, or gave this run (default: none)",
    )
    add_val_share_argument(parser)
    add("--epoch", type=at_least(0), help="the epoch to show, counted from 0 (default: 0)")
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of(
        "--index",
        type=at_least(0),
        nargs="+",
        action="extend",
        metavar="ID",
        help=f"the samples to show (default: the epoch's first {_USUAL_COUNT})",
    )
    one_of(
        "--step",
        type=at_least(0),
        help="replay this step of --epoch, or else of the whole run, counted from 0; give the "
        "run's --seed, --size, --batch-size and --trainers too (default: none)",
    )
    add_trainers_argument(
        parser, type=at_least(1), default=1, metavar="N", help="of the replayed run (default: 1)"
    )
    add("--rank", type=at_least(0), help="the only trainer whose batch to show (default: all)")
    add("--mode", choices=("pretrain", "finetune"), help="the phase of simclr (default: pretrain)")
    styles = get_args(ingest.recipes.DetectionStyle)
    add("--style", choices=styles, help="of the recipe detection (default: detr)")
    add("--eval", action="store_true", help="show the recipe for evaluation instead")
    add_buckets_argument(parser)
    add_caption_and_video_arguments(parser)
    add_recipe_arguments(parser, None, batch_size=32)


def run(options: argparse.Namespace) -> dict[str, Any]:
    target = output_from(options)
    folder, name = posixpath.split(target.folder)
    if not (format := _FORMATS.get(posixpath.splitext(name)[1].lower())):
        raise ingest.ConfigError(f"--output must end in .png or .jpg, not be {options.output}")
    _check_flags(options)
    source = open_data(options, main_split(options))
    if options.recipe == "imagenet" and source.schema.lead.samples == "videos":
        options.recipe = "video"
    for sample in map(source.name, range(len(source))) if options.overwrite else ():
        if sample.endswith(f"/{name}"):  # a manifest's images may lie anywhere
            target.require_outside(sample)
    settings = _settings_of_model(options)
    recipe = _recipe(options, source, settings)
    is_pretrained = bool(settings.get("preprocessing"))
    source = trained_part(options, source, is_pretrained=is_pretrained)
    if is_pretrained and not options.batch_size:
        options.batch_size = fitting_batch(batch_size_from(options), source, options.trainers)
    loader = _loader(options, source, recipe)
    epoch = loader.epoch
    step = None if options.step is None else loader.step
    title = f"{options.model if settings else options.recipe}, seed {options.seed}, epoch {epoch}"
    title += "" if step is None else f", step {step}"
    ids = options.index
    if not ids and step is None and buckets_from(options, size_from(options)):
        ids = range(len(source))[:: -(-len(source) // _USUAL_COUNT)]  # a step has only one shape
    sheet = tools.contact_sheet(loader, ids=ids, title=title, format=format)
    output = replace(target, folder=folder)
    output.create()
    output.publish(name, sheet.content)
    bad = [{"name": error.name, "reason": error.reason} for error in sheet.errors]
    shown = {"index": sheet.ids, "names": [*map(source.name, sheet.ids)], "bad": bad}
    return {"output": str(target), "epoch": epoch, "step": step, **shown}


def describe(result: dict[str, Any]) -> str:
    lines = [f"{len(result['index'])} samples in {result['output']}"]
    lines += [f"{entry['name']}: {entry['reason']}" for entry in result["bad"]]
    return "\n".join(map(printable, lines))


def _check_flags(options: argparse.Namespace) -> None:
    if options.mode and options.recipe != "simclr":
        raise ingest.ConfigError("--mode goes with --recipe simclr")
    if options.recipe not in RECIPES and (options.size or options.eval):
        raise ingest.ConfigError("--size and --eval do not change a recipe of your own")
    if options.style and options.recipe != "detection":
        raise ingest.ConfigError("--style goes with --recipe detection")


def _recipe(
    options: argparse.Namespace, source: ingest.Source, settings: dict[str, Any]
) -> ingest.Recipe:
    """Returns the recipe that a model's `settings` decide, or else the one of `--recipe`."""
    if settings:
        return classifier_recipe(settings, train=not options.eval, layout="channels_first")
    mode = {name: value for name in ("mode", "style") if (value := getattr(options, name))}
    return make_recipe(options.recipe, size_from(options), source, train=not options.eval, **mode)


def _settings_of_model(options: argparse.Namespace) -> dict[str, Any]:
    """Returns what decides the recipe of `--model`. An untrained network has no say in it."""
    model = options.model or ""
    if "/" not in model and not os.path.exists(model):
        return {}
    if options.recipe != "imagenet":
        raise ingest.ConfigError(f"--model {model} has its own recipe; leave --recipe out")
    if not model.startswith("timm/"):
        settings = Classifier.read(model).settings
        if options.size not in (None, settings["size"]):
            raise ingest.ConfigError(f"--model {model} was trained with --size {settings['size']}")
        return settings
    tools.require_extra("timm", f"--model {model}")
    from jobs.train.torch import timm_models

    network = timm_models.create(model, pretrained=False, size=options.size)
    return {"preprocessing": timm_models.preprocessing(network, options.size)}


def _loader(
    options: argparse.Namespace, source: ingest.Source, recipe: ingest.Recipe
) -> ingest.Loader:
    """Returns a loader whose next batch is the one to draw."""
    epoch = options.epoch or 0
    step = options.step
    rank = options.rank
    if rank is not None and (step is None or rank >= options.trainers):
        raise ingest.ConfigError("--rank needs --step, and must be below --trainers")
    if (last := max(options.index or [-1])) >= len(source):
        raise ingest.ConfigError(f"--index {last}: the ids are 0 to {len(source) - 1}")
    size = min(_USUAL_COUNT, len(source)) or 1
    loader = ingest.Loader(
        source,
        recipe,
        global_batch_size=size if step is None else batch_size_from(options) * options.trainers,
        buckets=buckets_from(options, size_from(options)),
        seed=options.seed,
        rank=rank or 0,
        world_size=1 if rank is None else options.trainers,
    )
    if step is not None and options.epoch is None:
        epoch, step = divmod(step, len(loader))
    elif step is not None and step >= len(loader):
        raise ingest.ConfigError(f"--step {step}: an epoch has the steps 0 to {len(loader) - 1}")
    loader.set_epoch(epoch, step=step or 0)
    return loader
