"""`ingest.open`: finds the format that a location holds, and lists its samples."""

import inspect
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from ingest import _pickling, arguments, extras
from ingest.errors import ConfigError, SourceError
from ingest.sources import given, registry
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.readings import Reading
from ingest.sources.discovery.walk import is_unreadable, remedy_for
from ingest.sources.formats.segmentation import ade20k
from ingest.sources.labels.columns import CAPTION
from ingest.sources.options import Arguments, PathOrUri, image_columns, request_from
from ingest.sources.request import OnUnpaired, Request
from ingest.sources.source import Source
from ingest.sources.split_names import match_split
from ingest.sources.unmovable import mark_unmovable
from ingest.sources.video.videos import Videos
from ingest.sources.wrappers import exclusion
from ingest.sources.wrappers.joined import Joined
from ingest.sources.wrappers.palette import Recoded, glance_at_label_maps, recoding_from

_NO_SAMPLES = {"hidden", "not an image", "not a sample", "lines above the header", "repeated lines"}
"""Files that are left out for these reasons are no samples."""
_log = logging.getLogger("ingest")


def open(
    location: PathOrUri | Sequence[PathOrUri] | Any,
    *,
    split: str | None = None,
    format: str | None = None,
    media: Literal["images", "videos"] | None = None,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] = (),
    image: str | Sequence[str] | None = None,
    label: str | Sequence[str] | Literal[False] | None = None,
    labels: Any = None,
    caption: str | bool | None = None,
    tags: str | None = None,
    root: PathOrUri | None = None,
    encoding: str | None = None,
    label_maps: PathOrUri | None = None,
    palette: Any = None,
    label_orientation: Literal["stored", "upright"] | None = None,
    masks: bool = False,
    keypoints: bool = False,
    box_format: str | None = None,
    exclude: Any = None,
    allow_incomplete: bool = False,
    skip_grey: bool = False,
    outdoor_only: bool | None = None,
    subset_labels: Sequence[int] | None = None,
    filesystem: Any = None,
    cache_dir: PathOrUri | None = None,
    cache_limit: int | str | None = None,
    local: PathOrUri | None = None,
    retry_seconds: float | None = None,
    shuffle_memory: int | str | None = None,
    lanes: int | None = None,
    **format_options: Any,
) -> Source:
    """Lists a dataset's samples. No image is decoded, and videos are indexed the first time.

    Args:
        location: A folder, a manifest, shards as a pattern or a list, a list of image files, a
            Hugging Face dataset, or anything with `__len__` and `__getitem__`.
        split: The split to open. It is needed if there are several. "all" joins those of a table.
        format: The format's name, as in `source.format`. It is recognised if left out.
        media: Whether the samples are "images" or "videos". It is needed only where there are both.
        classes: The class names, in label order.
        columns: Further columns that batches are to hold.
        image: The column of images, or several.
        label: The column of labels, or several, or False for the images alone.
        labels: A label for each of a list of image files.
        caption: The column of captions, or the ending of their files. True insists on captions,
            and False reads none. By default they are read where they have a usual name.
        tags: What separates several classes in one cell.
        root: Where a manifest's paths start.
        encoding: The encoding of text files that are not Unicode.
        label_maps: A folder whose files pair with the images by their stems.
        palette: Each class's value or colour in the label maps, as in `[0, 255]`.
        label_orientation: Whether label maps were drawn on the "stored" or the "upright" images.
        masks: Whether to read the masks of objects too.
        keypoints: Whether to read the keypoints of objects too.
        box_format: What the four numbers of a table's boxes mean.
        exclude: Names of samples to leave out, or the file that `ingest check --json` printed.
        allow_incomplete: Whether to open a dataset some of whose shards, files or rows are lost.
        skip_grey: Whether to leave out the grey training images of ADE20K.
        outdoor_only: Whether to keep only the pairs of ADE20K that show one of `subset_labels`.
        subset_labels: The classes for `outdoor_only`. The default is 12 of landscape, such as sky.
        filesystem: A filesystem of pyarrow or fsspec to read through.
        cache_dir: A folder on each node that keeps remote data.
        cache_limit: The size of that cache. The default is "50GiB".
        local: A `cache_dir` in which Mosaic Streaming has left shards.
        retry_seconds: How long to wait for a store that is busy or down. The default is 300.
        shuffle_memory: The memory for shuffling compressed shards. The default is "4GiB".
        lanes: How many compressed shards are read side by side.
        **format_options: Options of one format: `verify` of MDS, `fold` and `nfolds` of prepared
            volumes, `fold` of UCF101, `trimmed` of a manifest whose videos are cut to their
            times already, and those of formats that were added through `ingest.extend`.

    Raises:
        SourceError: The data cannot be listed, or can be read in two ways.
        ConfigError: An argument is wrong, or does not fit the data.

    >>> ingest.open("data/imagenet", split="val")
    <ingest.Source: 30 samples, 8 classes>
    """
    return open_source(Arguments(**locals()))


def arguments_of(location: Any, **options: Any) -> Arguments:
    """Returns the arguments of `open(location, **options)`, with its defaults filled in."""
    bound = inspect.signature(open).bind(location, **options)
    bound.apply_defaults()
    return Arguments(**bound.arguments)


def open_without_videos(location: Any, **options: Any) -> Source:
    """Works like `ingest.open`, but refuses videos before they are indexed, which can take hours.

    Args:
        location: The dataset.
        **options: They go to `ingest.open`.

    Raises:
        ConfigError: The samples are videos.
    """
    return open_source(arguments_of(location, **options), takes_videos=False)


def open_source(
    asked: Arguments, *, on_unpaired: OnUnpaired | None = None, takes_videos: bool = True
) -> Source:
    """Does the work of `open`.

    A caller that gives `on_unpaired` is about to check every sample, so it is told of each file
    that lacks its partner, and no label maps are read here.
    """
    _pickling.allow_torch_classes()
    names = exclusion.names_in(asked.exclude)
    recode = recoding_from(asked.palette, asked.label_orientation)
    skips_grey = arguments.flag("skip_grey", asked.skip_grey)
    is_outdoor_only = asked.subset_labels is not None
    if asked.outdoor_only is not None:
        is_outdoor_only = arguments.flag("outdoor_only", asked.outdoor_only)
    if arguments.flag("masks", asked.masks):
        extras.require("masks", "reading masks")
    location = given.with_paths_as_list(asked.location)
    asked.location = os.curdir if given.is_dataset(location) else location
    request, paths = request_from(asked)
    where = request.storage.uri(paths[0])
    split = request.split or os.path.basename(paths[0])
    request = replace(request, on_unpaired=on_unpaired)
    if excluded := names and exclusion.Excluded(names, where, split):
        request = replace(request, on_unpaired=lambda name, _: excluded.covers(name))
    more_images = image_columns(asked.image)[1:]
    reading, source = _listed(request, location, paths, asked.labels, more_images)
    _require_as_asked(request, reading, source, where)
    mark_unmovable(source, request.label or ())
    # MDS numbers each split from 1, so validation has a 1701 too.
    if skips_grey and not any(match_split(name, [split]) for name in ("val", "test")):
        with_uids = replace(request, columns=("uid",))
        source = ade20k.without_grey(source, lambda: registry.best_reading(with_uids, paths).open())
    if recode and request.label != ():
        source = Recoded(source, recode)
    if not (recode and recode.palette) and not on_unpaired:
        glance_at_label_maps(source, where)
    if is_outdoor_only:
        source = ade20k.with_any_of(source, asked.subset_labels)
    if excluded:
        source = excluded.removed_from(source)
    if source.holds_videos and not takes_videos:
        raise ConfigError(f"{where} holds videos, but this command takes only images")
    if source.holds_videos:
        source = Videos(source)
    _log_ignored(source, where)
    return Source(source, reading.format, reading.reason)


def _log_ignored(source: Catalog, where: str) -> None:
    if counts := ", ".join(f"{count} {reason}" for reason, count in source.ignored.items()):
        level = logging.INFO if source.ignored.keys() <= _NO_SAMPLES else logging.WARNING
        samples = source.schema.lead.samples
        _log.log(level, "%s: %d %s; ignored %s", where, len(source), samples, counts)


def _listed(
    request: Request, location: Any, paths: list[str], labels: Any, more_images: Sequence[str]
) -> tuple[Reading, Catalog]:
    """Returns how the location is read, and its samples with the further columns of images."""
    if reading := given.reading_of(request, location, paths, labels, more_images):
        return reading, reading.open()
    reading = registry.best_reading(request, paths)
    source = registry.with_shared_classes(request, paths, reading.open())
    if not more_images:
        return reading, source
    bare = replace(request, label=(), columns=(), caption=False)
    further = {n: registry.best_reading(replace(bare, image=n), paths).open() for n in more_images}
    return reading, Joined(source, further)


def _require_as_asked(request: Request, reading: Reading, source: Catalog, where: str) -> None:
    """Refuses a source that lacks what was asked for, or that would silently lose something."""
    registry.require_own_options(request, reading)
    for field in ("masks", "keypoints"):
        if getattr(request, field) and not (source.schema.has_objects and field in source.schema):
            raise ConfigError(
                f"{field}=True is for detection data that has them, but {where} is read as "
                f"{reading.format!r}, because {reading.reason}"
            )
    if request.caption and CAPTION not in source.schema:
        raise ConfigError(
            f"caption={request.caption!r} finds no captions in {where}, which is read as "
            f"{reading.format!r}, because {reading.reason}"
        )
    if not request.allow_incomplete and (kind := next(filter(is_unreadable, source.ignored), None)):
        raise SourceError(
            f"{where} holds {source.ignored[kind]:,} {kind}. {remedy_for(kind)}, or pass "
            "allow_incomplete=True to leave them out"
        )
    has_targets = {"label", "boxes"} & {*source.schema} or request.columns
    is_unlabelled = request.label is None and not has_targets
    if is_unlabelled and (box := next((n for n in source.field_names if "bbox" in n), None)):
        raise SourceError(
            f"{where} has objects in fields such as {box!r}, which cannot be read. Export them as "
            "COCO, or for the images alone pass label=False"
        )


def splits(location: PathOrUri, **options: Any) -> list[str]:
    """Returns the splits that `open` finds at a location, also in a table's rows, in order.

    Args:
        location: The dataset.
        **options: The options that `open` will get.

    >>> ingest.splits("data/imagenet")
    ['train', 'val']
    """
    return sorted(registry.split_names(*_to_list(location, options)))


def readings(location: PathOrUri, **options: Any) -> list[Reading]:
    """Returns the ways in which `open` could read a location, best first."""
    return registry.readings_at(*_to_list(location, options))


def _to_list(location: PathOrUri, options: dict[str, Any]) -> tuple[Request, str]:
    asked = arguments_of(location, **options | {"classes": None, "columns": ()})
    request, (path,) = request_from(asked)
    return request, path


def chosen_splits(location: PathOrUri, split: str | None, **options: Any) -> list[str | None]:
    """Returns this split, or else all that there are, or else None for the location itself."""
    return [split] if split else [*splits(location, **options)] or [None]
