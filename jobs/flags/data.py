"""The flags that say how the data is opened."""

import argparse
from pathlib import Path
from typing import Any

import ingest
from ingest.tools import BOX_FORMATS, Output, format_names, is_uri, match_split, open_without_videos
from jobs.flags.values import at_least

_SAME_NAMES = (
    *("image", "label", "tags", "root", "encoding", "exclude", "allow_incomplete"),
    *("label_maps", "label_orientation", "masks", "keypoints", "box_format", "fold", "nfolds"),
    *("cache_dir", "cache_limit", "retry_seconds", "lanes", "shuffle_memory", "media"),
)
DATA_FLAGS = {name: name for name in _SAME_NAMES} | {
    "format": "data_format",
    "classes": "class_names",
}
"""For each argument of `ingest.open`, the flag that sets it."""


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "reading the data",
        "By default the format and the columns are recognised, and none of these is needed.",
    ).add_argument
    formats = format_names()
    add("--data-format", choices=formats, metavar="NAME", help=f"one of {', '.join(formats)}")
    add("--media", choices=("images", "videos"), help="which to read, where there are both")
    add("--image", metavar="COLUMN", help="the column of images")
    add("--label", metavar="COLUMN", help="the column of labels")
    add("--no-labels", action="store_true", help="read the images alone")
    add("--class-names", nargs="+", metavar="NAME", help="the classes, in the order of their ids")
    add("--tags", metavar="SEPARATOR", help="what stands between several classes in one cell")
    add("--root", metavar="FOLDER", help="where a manifest's paths start")
    add("--encoding", help="that of a manifest that is not Unicode, such as cp1252")
    add("--masks", action="store_true", help="read the masks of objects, besides their boxes")
    add("--keypoints", action="store_true", help="read the keypoints of objects too")
    add("--box-format", choices=BOX_FORMATS, help="what the four numbers of a table's boxes mean")
    add("--label-maps", metavar="FOLDER", help="label maps, which pair with the images by name")
    add(
        "--palette",
        type=_palette_entry,
        nargs="+",
        metavar="VALUE[=CLASS]",
        help="each class's value or colour in the label maps, as in `0 255` or `0,0,0 128,64,128`",
    )
    add(
        "--label-orientation",
        choices=("stored", "upright"),
        help="what the label maps of images with an EXIF orientation were drawn on",
    )
    add(
        "--fold",
        type=at_least(0),
        help="the part of prepared volumes to validate on, or UCF101's fold (default: the first)",
    )
    add("--nfolds", type=at_least(2), help="the number of such parts (default: 5)")
    add("--exclude", metavar="FILE", help="leave out the samples that `ingest check --json` found")
    add("--allow-incomplete", action="store_true", help="go on if shards, files or rows are lost")
    add("--cache-dir", metavar="FOLDER", help="keep remote data in this folder of each machine")
    add("--cache-limit", metavar="SIZE", help="the most that it holds (default: 50GiB)")
    add("--shuffle-memory", metavar="SIZE", help="for shuffling compressed shards (default: 4GiB)")
    add("--lanes", type=at_least(1), metavar="N", help="the compressed shards to read side by side")
    add("--retry-seconds", type=float, help="how long to wait for a failing store (default: 300)")


def add_caption_and_video_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for captions and videos. A command without them reads neither."""
    parser.add_argument(
        "--trimmed",
        action=argparse.BooleanOptionalAction,
        help="whether a manifest's videos are cut to their times already (default: recognised)",
    )
    parser.add_argument(
        "--caption",
        nargs="?",
        const=True,
        metavar="NAME",
        help="insist on captions, perhaps of this column or file ending (default: recognised)",
    )
    parser.add_argument(
        "--no-caption", dest="caption", action="store_false", help="read no captions"
    )


def _palette_entry(text: str) -> tuple[str | tuple[int, ...], int | None]:
    value, _, index = text.partition("=")
    parsed = tuple(map(int, value.split(","))) if value[:1].isdecimal() else value
    return parsed, int(index) if index else None


def data_options(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `ingest.open` that the flags give."""
    cache = getattr(options, "cache_dir", None)
    # Mosaic Streaming's own folder may be both the data and the cache.
    if cache and not is_uri(options.data) and Path(cache).resolve() != Path(options.data).resolve():
        Output.at(cache).require_outside(options.data)
    given = {name: getattr(options, flag, None) for name, flag in DATA_FLAGS.items()}
    chosen = {
        name: value for name, value in given.items() if value is not None and value is not False
    }
    if getattr(options, "no_labels", False):
        if "label" in chosen:
            raise ingest.ConfigError("--label and --no-labels contradict each other")
        chosen["label"] = False
    if "caption" in vars(options):
        chosen |= {"caption": options.caption, "trimmed": options.trimmed}
    else:
        chosen["caption"] = False
    if palette := getattr(options, "palette", None):
        chosen["palette"] = {v: at if to is None else to for at, (v, to) in enumerate(palette)}
    return chosen


def open_data(options: argparse.Namespace, split: str | None, **more: Any) -> ingest.Source:
    opener = ingest.open if "caption" in vars(options) else open_without_videos
    return opener(options.data, split=split, **data_options(options) | more)


def main_split(options: argparse.Namespace) -> str | None:
    return options.split or ("train" if has_split(options, "train") else None)


def has_split(options: argparse.Namespace, split: str) -> bool:
    return bool(match_split(split, ingest.splits(options.data, **data_options(options))))
