"""Copy a dataset into Arrow shards that load faster, with the same samples and pixels."""

import argparse
from typing import Any

from ingest import tools
from jobs.flags import (
    add_data_arguments,
    add_overwrite_argument,
    at_least,
    data_options,
)

EXAMPLE = "ingest pack data/imagenet data/imagenet-pack"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="a new folder, or one whose packing is to go on")
    parser.add_argument("--split", help="only this one; default: each, into a subfolder")
    parser.add_argument("--columns", nargs="+", default=[], help="to keep besides image and label")
    parser.add_argument(
        "--max-side", type=at_least(1), metavar="N", help="shrink larger images, which is lossy"
    )
    add_overwrite_argument(parser)
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return tools.pack(
        options.data,
        options.output,
        split=options.split,
        max_side=options.max_side,
        overwrite=options.overwrite,
        columns=options.columns,
        **data_options(options),
    )


def describe(result: dict[str, Any]) -> str:
    kept = result["shards"] - result["written"]
    return (
        f"{result['samples']:,} samples in {result['shards']:,} shards of "
        f"{result['bytes'] / 1e6:,.1f} MB in all, {'lossless' if result['lossless'] else 'lossy'}, "
        f"in {result['output']}" + (f"; {kept:,} shards were there already" if kept else "")
    )
