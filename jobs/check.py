"""Say how a dataset is read, decode every sample strictly, and report what is wrong with it."""

import argparse
import logging
from typing import Any

from ingest import tools
from ingest.tools import printable
from jobs.flags.data import add_caption_and_video_arguments, add_data_arguments, data_options
from jobs.flags.loading import (
    ANY_RECIPE,
    add_buckets_argument,
    any_recipe,
    buckets_from,
    make_recipe,
    usual_size,
)

USAGE = "DATA"
EXAMPLE = "ingest check data/imagenet --json > report.json"
_SHOWN = 10
_log = logging.getLogger("ingest")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", help="the only split to check (default: all)")
    parser.add_argument(
        "--recipe",
        type=any_recipe,
        help=f"also put every sample through this: {ANY_RECIPE} (default: none)",
    )
    add_buckets_argument(parser)
    add_caption_and_video_arguments(parser)
    add_data_arguments(parser)


def run(options: argparse.Namespace) -> dict[str, Any]:
    size = usual_size(options.recipe)
    return tools.check(
        options.data,
        split=options.split,
        recipe=options.recipe and make_recipe(options.recipe, size),
        buckets=buckets_from(options, size),
        on_opened=lambda *found: _log.info("%s", _printable(_heading(*found))),
        **data_options(options),
    )


def describe(result: dict[str, Any]) -> str:
    def counts(values: dict[str, int]) -> str:
        shown = ", ".join(f"{name}: {count:,}" for name, count in [*values.items()][:6])
        return shown + (f", and {len(values) - 6:,} others" if len(values) > 6 else "")

    lines = _heading(result["splits"], result["unpaired"], result["warnings"])
    for kind, names in result["unused"].items():
        lines.append(f"not used: {len(names):,} {kind}")
        lines += _some(names)
    for name, split in result["splits"].items():
        line = f"{name or 'all'}: {split['samples']:,} samples"
        sizes = split["classes"].values()
        line += f", {len(sizes):,} classes of {min(sizes):,} to {max(sizes):,}" if sizes else ""
        lines += [line, *map(_bucket, split.get("buckets", ()))]
    lines += [f"{name}: {counts(result[name])}" for name in ("formats", "modes", "sizes")]
    lines += [f"{count:,} {flaw}" for flaw, count in result["flaws"].items()]
    if result["results"]:
        lines.append(f"the recipe gives {counts(result['results'])}")
    groups = result["duplicates"]
    across = sum(len(group["splits"]) > 1 for group in groups)
    lines.append(f"{len(groups):,} sets of duplicates, {across:,} of them across splits")
    lines += _some([" = ".join(group["names"][:3]) for group in groups])
    if leaked := result["leaked"]:
        lines.append(f"{len(leaked):,} samples repeat one of another split, which spoils scores")
        lines += _some([f"{entry['name']}: {entry['reason']}" for entry in leaked])
    lines.append(f"{len(result['bad']):,} bad samples")
    lines += _some([f"{entry['name']}: {entry['reason']}" for entry in result["bad"]])
    return _printable(lines)


def _heading(splits: dict[str, Any], unpaired: list[str], warnings: list[str]) -> list[str]:
    """Returns how the dataset was read and why, what was left out, and what is in doubt."""
    readings = {name: f"as {s['format']}, because {s['reason']}" for name, s in splits.items()}
    if len(distinct := {*readings.values()}) == 1:
        lines = [f"read {distinct.pop()}"]
    else:
        lines = [f"read {name} {reading}" for name, reading in readings.items()]
    left_out = [
        f"left out{name and ' of '}{name}: " + ", ".join(f"{n:,} {why}" for why, n in found.items())
        for name, split in splits.items()
        if (found := split["ignored"])
    ]
    if unpaired:
        left_out.append(f"left out: {len(unpaired):,} without a partner")
    doubts = [f"{len(warnings):,} warnings", *_some(warnings)] if warnings else []
    return [*lines, *(left_out or ["left out nothing"]), *doubts]


def _bucket(bucket: dict[str, Any]) -> str:
    height, width = bucket["shape"]
    return (
        f"  {height} high, {width} wide: {bucket['samples']:,} samples, {bucket['cropped']:.0%} "
        f"cropped away ({bucket['most_cropped']:.0%} at most), {bucket['enlarged']:,} enlarged"
    )


def _some(lines: list[str]) -> list[str]:
    shown = [f"  {line}" for line in lines[:_SHOWN]]
    if len(lines) > _SHOWN:
        shown.append(f"  and {len(lines) - _SHOWN:,} more; --json lists all")
    return shown


def _printable(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))
