"""Draw a contact sheet of exactly what training sees."""

import argparse
import posixpath
from dataclasses import replace
from typing import Any, get_args

import ingest
from ingest import tools
from ingest.tools import printable
from jobs.flags import (
    RECIPES,
    add_overwrite_argument,
    add_recipe_arguments,
    at_least,
    batch_size_from,
    main_split,
    make_recipe,
    open_data,
    output_from,
    size_from,
)

EXAMPLE = "ingest preview data/imagenet --recipe imagenet --output sheet.png --epoch 3 --step 120"
_USUAL_COUNT = 16
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser, None, batch_size=32)
    parser.add_argument("--output", required=True, metavar="FILE", help="a .png or .jpg file")
    parser.add_argument("--split", help="default: train, or else the location itself")
    parser.add_argument("--epoch", type=at_least(0), help="counted from 0, which is the default")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--index", type=at_least(0), nargs="+", action="extend", help="sample ids to show"
    )
    which.add_argument(
        "--step", type=at_least(0), help="replay this step of the epoch, or of the whole run"
    )
    parser.add_argument("--workers", type=at_least(1), default=1, help="ranks of the replayed run")
    parser.add_argument("--rank", type=at_least(0), help="only this rank's part of the step")
    parser.add_argument("--mode", choices=("pretrain", "finetune"), help="of simclr")
    parser.add_argument(
        "--style", choices=get_args(ingest.recipes.DetectionStyle), help="of detection"
    )
    parser.add_argument("--eval", action="store_true", help="the evaluation recipe instead")
    add_overwrite_argument(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    target = output_from(options)
    folder, name = posixpath.split(target.folder)
    if not (format := _FORMATS.get(posixpath.splitext(name)[1].lower())):
        raise ingest.ConfigError(f"--output must end in .png or .jpg, not be {options.output}")
    if options.mode and options.recipe != "simclr":
        raise ingest.ConfigError("--mode goes with --recipe simclr")
    if options.recipe not in RECIPES and (options.size or options.eval):
        raise ingest.ConfigError("--size and --eval do not change a recipe of your own")
    if options.style and options.recipe != "detection":
        raise ingest.ConfigError("--style goes with --recipe detection")
    source = open_data(options, main_split(options))
    for sample in map(source.name, range(len(source))) if options.overwrite else ():
        if sample.endswith(f"/{name}"):  # a manifest's images may lie anywhere
            target.require_outside(sample)
    mode = {name: value for name in ("mode", "style") if (value := getattr(options, name))}
    recipe = make_recipe(options.recipe, size_from(options), source, train=not options.eval, **mode)
    loader = _loader(options, source, recipe)
    epoch, step = loader.epoch, None if options.step is None else loader.step
    title = f"{options.recipe}, seed {options.seed}, epoch {epoch}"
    title += "" if step is None else f", step {step}"
    sheet = tools.contact_sheet(loader, ids=options.index, title=title, format=format)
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


def _loader(
    options: argparse.Namespace, source: ingest.Source, recipe: ingest.Recipe
) -> ingest.Loader:
    """Returns a loader whose next batch is the one to draw."""
    epoch, step, rank = options.epoch or 0, options.step, options.rank
    if rank is not None and (step is None or rank >= options.workers):
        raise ingest.ConfigError("--rank needs --step, and must be below --workers")
    if (last := max(options.index or [-1])) >= len(source):
        raise ingest.ConfigError(f"--index {last}: the ids are 0 to {len(source) - 1}")
    size = min(_USUAL_COUNT, len(source)) or 1
    loader = ingest.Loader(
        source,
        recipe,
        global_batch_size=size if step is None else batch_size_from(options) * options.workers,
        seed=options.seed,
        rank=rank or 0,
        world_size=1 if rank is None else options.workers,
    )
    if step is not None and options.epoch is None:
        epoch, step = divmod(step, len(loader))
    elif step is not None and step >= len(loader):
        raise ingest.ConfigError(f"--step {step}: an epoch has the steps 0 to {len(loader) - 1}")
    loader.set_epoch(epoch, step=step or 0)
    return loader
