"""Copy a dataset into Arrow shards that load faster, with the same samples and pixels."""

import argparse
from typing import Any

from ingest import tools
from jobs.flags.data import add_caption_and_video_arguments, add_data_arguments, data_options
from jobs.flags.output import add_output_arguments
from jobs.flags.values import at_least

USAGE = "DATA --output FOLDER"
EXAMPLE = "ingest pack data/imagenet --output data/imagenet-pack"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_output_arguments(parser, "FOLDER", "a new folder, or one whose packing is to go on")
    add("--split", help="the only split to pack (default: each, into a subfolder)")
    add("--columns", nargs="+", default=[], help="further columns to keep (default: none)")
    add(
        "--max-side",
        type=at_least(1),
        metavar="N",
        help="shrink larger images, which changes their pixels (default: keep them as they are)",
    )
    add(
        "--reencode",
        action="store_true",
        help="re-encode videos so that clips decode faster, which changes their pixels",
    )
    add_caption_and_video_arguments(parser)
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    return tools.pack(
        options.data,
        options.output,
        split=options.split,
        max_side=options.max_side,
        reencode=options.reencode,
        overwrite=options.overwrite,
        columns=options.columns,
        **data_options(options),
    )


def describe(result: dict[str, Any]) -> str:
    kept = result["shards"] - result["written"]
    text = (
        f"{result['samples']:,} samples in {result['shards']:,} shards of "
        f"{result['bytes'] / 1e6:,.1f} MB in all, {'lossless' if result['lossless'] else 'lossy'}, "
        f"in {result['output']}" + (f"; {kept:,} shards were there already" if kept else "")
    )
    if psnr := result.get("psnr"):
        text += f"\nthe mean PSNR is {psnr['mean']:.1f} dB; the worst video has {psnr['least']:.1f}"
        text += f" dB: {tools.printable(psnr['worst'])}"
    return text
