"""Export a pretrained model's features of every image, in order."""

import argparse
import os
import re
from collections.abc import Generator
from contextlib import closing
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import chain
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
from jobs.contents import content_digest
from jobs.encoded import bad_sample, probe, raise_failures
from jobs.options import (
    add_data_arguments,
    add_overwrite_argument,
    at_least,
    connect,
    connect_to_scan,
    main_split,
    open_data,
    output_from,
)
from jobs.outputs import Output, digest_of, npy_of

EXAMPLE = "ingest features data/imagenet features/val --split val --model timm/resnet18.a1_in1k"
_KEPT_CHUNKS = 4
_OWN_FILE = re.compile(r"feature_\d+\.(npy|parquet)|label_\d+\.npy")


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
    if source.catalog.schema.followers:
        source = open_data(options, split, label=False)
    identity = probe(source, options.data).identity
    from jobs import backbones

    backbone = backbones.load(options.model, options.weights, options.size)
    recipe = backbone.recipe if options.preprocessing == "model" else _squeezing(backbone.recipe)
    settings = {
        "model": options.model,
        "weights": backbone.digest(),
        "source": identity,
        "preprocessing": options.preprocessing,
        "size": list(vars(recipe.steps[1])["size"]),
        "batch_size": options.batch_size,
        "format": options.format,
    }
    output.continued(features.INDEX, features.VERSION, settings)  # refuses before the long work
    width = backbones.width_of(backbone.network, settings["size"], options.model)
    labelled = "label" in source.catalog.schema
    size, count = options.batch_size, len(source)
    batches = [range(at, min(at + size, count)) for at in range(0, count, size)]
    names = [features.file_names(n, options.format, labelled) for n in range(len(batches))]
    record = {"version": features.VERSION, **settings, "width": width, "labelled": labelled}
    with output.claimed():
        connect_to_scan(options.data, source)
        record["content"] = content_digest(source)
        earlier = _earlier(output, settings, record["content"])
        if not earlier:
            _start_afresh(output, record, names)
        there = output.listing().files.keys()
        # An index without the content's digest does not say which images its files were made of.
        is_proven = "content" in (earlier or record)
        todo = [n for n, own in enumerate(names) if not (is_proven and there >= {*own})]
        embed = partial(backbones.Embed, backbone.network)
        with closing(_embedded(options, source, recipe, embed, [batches[n] for n in todo])) as made:
            bar = tqdm(made, "features", len(todo), leave=False, unit="batch", disable=None)
            for number, table in zip(todo, bar, strict=True):
                for name, content in zip(
                    names[number], _files(options, source, table), strict=True
                ):
                    if name not in there:
                        output.write(name, content)
                    elif not is_proven and output.digest(name) != digest_of(content):
                        output.below(name).require_overwrite("differs from what the data gives now")
        index = {**record, "classes": source.classes, **(earlier or {})}
        output.write_json(features.INDEX, {**index, "names": [*map(source.name, range(count))]})
    written = sum(not there >= {*own} for own in names)
    counts = {"samples": count, "batches": len(batches), "written": written, "width": width}
    return {"output": str(output), "model": options.model, **counts}


def describe(result: dict[str, Any]) -> str:
    kept = result["batches"] - result["written"]
    return f"{result['width']} features of {result['samples']:,} images in {result['output']}" + (
        f"; {kept:,} of {result['batches']:,} batches were there already" if kept else ""
    )


def _squeezing(own: ingest.Recipe) -> ingest.Recipe:
    """The imagenet recipe's resize, with the model's size, mean and deviation."""
    usual = ingest.recipes.imagenet(train=False, size=vars(own.steps[1])["size"])
    return ingest.Recipe([*usual.steps[:-1], own.steps[-1]], train=False)


def _earlier(output: Output, settings: dict[str, Any], content: str) -> dict[str, Any] | None:
    """The index of an export that can go on, or None."""
    earlier = output.continued(features.INDEX, features.VERSION, settings)
    if earlier and earlier.get("content") != content:
        if "content" in earlier:
            output.require_overwrite("was made from other images or labels")
        if output.overwrite:
            return None
    return earlier


def _start_afresh(output: Output, record: dict[str, Any], names: list[list[str]]) -> None:
    """Removes an earlier export's files, and any others that this one would replace."""
    earlier = output.record(features.INDEX, features.VERSION) or {}
    is_an_export, coming = earlier.keys() >= {"weights", "width"}, {*chain(*names)}
    for name in filter(_OWN_FILE.fullmatch, output.listing().files):
        if is_an_export or name in coming:
            output.remove(name)
    output.write_json(features.INDEX, record)


def _embedded(
    options: argparse.Namespace,
    source: ingest.Source,
    recipe: ingest.Recipe,
    embed: Any,
    batches: list[range],
) -> Generator[pa.Table, None, None]:
    from ingest.runtime import cluster

    if not batches:
        return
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


def _files(options: argparse.Namespace, source: ingest.Source, table: pa.Table) -> list[Any]:
    """The content of a batch's files."""
    raise_failures(source, table)
    if options.format == "npy":
        columns = (table[name] for name in ("feature", "label") if name in table.column_names)
        return [npy_of(np.asarray(blocks.values_of(blocks.whole(column)))) for column in columns]
    from pyarrow import parquet

    texts = [
        os.fsencode(source.name(i)).decode(errors="replace") for i in table["index"].to_pylist()
    ]
    table = table.drop_columns(blocks.FAILURE).append_column("name", [texts])
    parquet.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
    return [sink.getvalue()]
