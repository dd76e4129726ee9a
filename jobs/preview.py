"""Draw a contact sheet of exactly what training sees."""

import argparse
import posixpath
from dataclasses import replace
from typing import Any, get_args

import numpy as np

import ingest
from actors import blocks
from actors.kinds import Leading, Settings
from ingest.batches.assembly import Block
from ingest.errors import error_for
from ingest.order import hashing
from ingest.recipes.objects import Style
from ingest.runtime.tickets import Maker
from ingest.sources.wrappers.partnered import with_partners
from ingest.terminal import printable
from jobs import objects, own_recipes, sheets
from jobs.options import (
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
_USUAL_COUNT, _MOST_SAMPLES = 16, 1024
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
    parser.add_argument("--style", choices=get_args(Style), help="of detection")
    parser.add_argument("--eval", action="store_true", help="the evaluation recipe instead")
    add_overwrite_argument(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    target = output_from(options)
    folder, name = posixpath.split(target.folder)
    if not (format := _FORMATS.get(posixpath.splitext(name)[1].lower())):
        raise ingest.ConfigError(f"--output must end in .png or .jpg, not be {options.output}")
    if options.mode and options.recipe != "simclr":
        raise ingest.ConfigError("--mode goes with --recipe simclr")
    if own_recipes.is_own(options.recipe) and (options.size or options.eval):
        raise ingest.ConfigError("--size and --eval do not change a recipe of your own")
    if options.style and options.recipe != "detection":
        raise ingest.ConfigError("--style goes with --recipe detection")
    source = open_data(options, main_split(options))
    for sample in map(source.name, range(len(source))) if options.overwrite else ():
        if sample.endswith(f"/{name}"):  # a manifest's images may lie anywhere
            target.require_outside(sample)
    mode = {name: value for name in ("mode", "style") if (value := getattr(options, name))}
    recipe = make_recipe(options.recipe, size_from(options), source, train=not options.eval, **mode)
    epoch, step, ids, keys = _chosen(options, source, recipe)
    if len(ids) > _MOST_SAMPLES:
        raise ingest.ConfigError(
            f"a sheet holds {_MOST_SAMPLES} samples, not {len(ids)}; try --rank"
        )
    catalog, tiles, bad = source.catalog, [], []
    bound = recipe.bind(catalog.schema, len(source.classes or ()))
    catalog = with_partners(catalog, bound.partners)
    make = Maker.of(catalog, bound.worker())
    tickets = catalog.locate_for(ids, keys).append_column("index", [ids])
    tickets = tickets.append_column(blocks.KEY, [keys])
    for row, sample in enumerate(ids.tolist()):
        block = Block(make(tickets.slice(row, 1)))
        if block.failures:
            error = error_for(block.failures[0], source.name(sample))
            if not isinstance(error, ingest.SampleError):
                raise error
            bad.append({"name": error.name, "reason": error.reason})
        tiles.append(_tile(source, bound.settings, block))
    title = f"{options.recipe}, seed {options.seed}, epoch {epoch}"
    sheet = sheets.compose(title + ("" if step is None else f", step {step}"), tiles, format)
    output = replace(target, folder=folder)
    output.create()
    output.publish(name, sheet)
    shown = {"index": ids.tolist(), "names": [*map(source.name, ids)], "bad": bad}
    return {"output": str(target), "epoch": epoch, "step": step, **shown}


def describe(result: dict[str, Any]) -> str:
    lines = [f"{len(result['index'])} samples in {result['output']}"]
    lines += [f"{entry['name']}: {entry['reason']}" for entry in result["bad"]]
    return "\n".join(map(printable, lines))


def _chosen(
    options: argparse.Namespace, source: ingest.Source, recipe: ingest.Recipe
) -> tuple[int, int | None, np.ndarray, np.ndarray]:
    """The epoch and step, and the samples' ids and augmentation keys."""
    epoch, step, rank = options.epoch or 0, options.step, options.rank
    if rank is not None and (step is None or rank >= options.workers):
        raise ingest.ConfigError("--rank needs --step, and must be below --workers")
    if options.index:
        if (last := max(options.index)) >= len(source):
            raise ingest.ConfigError(f"--index {last}: the ids are 0 to {len(source) - 1}")
        ids = np.array(options.index, np.int64)
        return epoch, None, ids, hashing.augmentation_keys(options.seed, epoch, ids)
    size = (
        min(_USUAL_COUNT, len(source))
        if step is None
        else batch_size_from(options) * options.workers
    )
    loader = ingest.Loader(
        source, recipe, batch_size=size or 1, seed=options.seed, rank=0, world_size=1
    )
    if step is not None and options.epoch is None:
        epoch, step = divmod(step, len(loader))
    elif step is not None and step >= len(loader):
        raise ingest.ConfigError(f"--step {step}: an epoch has the steps 0 to {len(loader) - 1}")
    loader.set_epoch(epoch, step=step or 0)
    cursor = loader.stepper.cursor
    positions = cursor.schedule.span(cursor.upcoming())
    positions = positions if rank is None else positions[rank :: options.workers]
    if not positions:
        raise ingest.ConfigError(f"rank {rank} has no sample in step {step}")
    return epoch, step, *loader.stepper.stream.at(np.array(positions))


def _tile(source: ingest.Source, settings: Settings, block: Block) -> sheets.Tile:
    sample = int(block.ids[0])
    caption, name = str(sample), posixpath.basename(source.name(sample))
    if block.failures:
        return sheets.Tile([], [f"{caption}: bad sample", name])
    values: dict[str, Any] = {key: column[0] for key, column in block.columns.items()}  # type: ignore[index]
    if np.ndim(label := values.get("label", ())) == 0:
        is_class = source.classes and isinstance(label, np.integer) and label >= 0
        caption += f": {source.classes[label] if source.classes and is_class else label}"
    if source.catalog.schema.has_objects:
        return sheets.Tile([objects.drawn(values, source.classes)], [caption, name])
    image, labels = values["image"], values["label"] if source.catalog.schema.followers else None
    if image.ndim == 4:
        return sheets.Tile(sheets.slices(image, labels), [caption, name])
    views = (values[key] for key, kind in block.kinds.items() if isinstance(kind, Leading))
    panels = [panel for view in views for panel in sheets.pictures(view, settings.as_stored)]
    if labels is not None:
        panels.append(sheets.overlaid(panels[0], labels, settings.label_fill))
    return sheets.Tile(panels, [caption, name])
