"""Export a pretrained model's features of every image, in order."""

import argparse
import os
from collections.abc import Generator
from contextlib import closing
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

import ingest
from actors import backends, blocks
from ingest.order.stream import Stream
from ingest.runtime.guard import Guard
from ingest.runtime.plan import model_plan
from ingest.runtime.tickets import Maker, TicketWriter
from ingest.sources.catalog import load_now
from ingest.sources.formats import features
from jobs.encoded import bad_sample, probe, raise_failures
from jobs.options import add_data_arguments, at_least, connect, main_split, open_data
from jobs.outputs import Output

EXAMPLE = "ingest features data/imagenet features/val --split val --model timm/resnet18.a1_in1k"
_KEPT_CHUNKS = 4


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
        choices=("imagenet", "model"),
        default="imagenet",
        help="the imagenet recipe's resize (default), or the one that the model was trained with",
    )
    parser.add_argument("--size", type=at_least(1), help="image side; default: the model's")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--workers", type=at_least(1), help="default: one for each GPU or core")
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    if not (find_spec("torch") and find_spec("torchvision")):
        raise ingest.ConfigError("features need torch: pip install 'ray-ingest[torch]'")
    if options.size and options.preprocessing == "model":
        raise ingest.ConfigError("--preprocessing model has a size of its own; drop --size")
    output = Output.at(options.output, outside=options.data)
    source = open_data(options, split := main_split(options))
    if source.catalog.schema.followers:
        source = open_data(options, split, label=False)
    identity = probe(source, options.data).identity
    from jobs import backbones

    backbone = backbones.load(options.model, options.weights)
    recipe = _recipe(options, backbone.recipe)
    settings = {
        "model": options.model,
        "weights": backbone.digest(),
        "source": identity,
        "preprocessing": options.preprocessing,
        "size": list(vars(recipe.steps[1])["size"]),
        "batch_size": options.batch_size,
        "format": options.format,
    }
    output.continued(features.INDEX, features.VERSION, settings)
    width = backbones.width_of(backbone.network, settings["size"], options.model)
    labelled = "label" in source.catalog.schema
    record = {"version": features.VERSION, **settings, "width": width, "labelled": labelled}
    size, count = options.batch_size, len(source)
    batches = [range(at, min(at + size, count)) for at in range(0, count, size)]
    with output.claimed():
        there = output.listing().files.keys()
        names = partial(features.file_names, format=options.format, labelled=labelled)
        missing = {n: ids for n, ids in enumerate(batches) if not there >= {*names(n)}}
        if missing:
            output.write_json(features.INDEX, record)
            embed = partial(backbones.Embed, backbone.network)
            with closing(_embedded(options, source, recipe, embed, [*missing.values()])) as tables:
                bar = tqdm(
                    tables, "features", len(missing), leave=False, unit="batch", disable=None
                )
                for number, table in zip(missing, bar, strict=True):
                    _write(output, names(number), source, table)
        index = {"classes": source.classes, "names": [*map(source.name, range(count))]}
        output.write_json(features.INDEX, {**record, **index})
    counts = {"samples": count, "batches": len(batches), "written": len(missing), "width": width}
    return {"output": str(output), "model": options.model, **counts}


def describe(result: dict[str, Any]) -> str:
    kept = result["batches"] - result["written"]
    return f"{result['width']} features of {result['samples']:,} images in {result['output']}" + (
        f"; {kept:,} of {result['batches']:,} batches were there already" if kept else ""
    )


def _recipe(options: argparse.Namespace, own: ingest.Recipe) -> ingest.Recipe:
    if options.preprocessing == "model":
        return own
    usual = ingest.recipes.imagenet(train=False, size=options.size or vars(own.steps[1])["size"])
    return ingest.Recipe([*usual.steps[:-1], own.steps[-1]], train=False)


def _embedded(
    options: argparse.Namespace,
    source: ingest.Source,
    recipe: ingest.Recipe,
    embed: Any,
    batches: list[range],
) -> Generator[pa.Table, None, None]:
    from ingest.runtime import cluster

    connect(options.data)
    has_gpus = cluster.survey().spare_gpus(real_only=True) >= 1
    on_gpu = options.device == "cuda" or (options.device == "auto" and has_gpus)
    bound = recipe.bind(source.catalog.schema)
    device, usable = ("cuda:0", backends.installed(on_gpu=True)) if on_gpu else ("cpu", [])
    worker = bound.worker(usable[0], device, optional=True) if usable else bound.worker()
    make, model = Maker.of(source.catalog, worker), embed(bound, device, worker)
    write = TicketWriter(source.catalog, Stream(len(source), 0, shuffle=False))
    load = lru_cache(_KEPT_CHUNKS)(load_now)
    planner = partial(model_plan, make, model, on_gpu, options.workers)
    with closing(Guard(planner, source.name)) as guard:
        for table, culprits, _ in guard.in_order(write(np.array(ids), load) for ids in batches):
            if culprits:
                raise bad_sample(source, *culprits[min(culprits)])
            yield table


def _write(output: Output, names: list[str], source: ingest.Source, table: pa.Table) -> None:
    raise_failures(source, table)
    if names[0].endswith(".npy"):
        for name, column in zip(names, ("feature", "label"), strict=False):
            output.write_array(name, np.asarray(blocks.values_of(blocks.whole(table[column]))))
        return
    from pyarrow import parquet

    texts = [
        os.fsencode(source.name(i)).decode(errors="replace") for i in table["index"].to_pylist()
    ]
    table = table.drop_columns(blocks.FAILURE).append_column("name", [texts])
    parquet.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
    output.write(names[0], sink.getvalue())
