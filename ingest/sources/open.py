"""`ingest.open`: finds the format that a location holds, and lists its samples."""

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
from ingest.sources.options import PathOrUri, checked_names, request_from
from ingest.sources.request import Request
from ingest.sources.source import Source
from ingest.sources.split_names import match_split
from ingest.sources.unmovable import mark_unmovable
from ingest.sources.video.videos import Videos
from ingest.sources.wrappers import exclusion
from ingest.sources.wrappers.joined import Joined
from ingest.sources.wrappers.palette import Recoded, glance_at_label_maps, recoding_from

_NO_SAMPLES = {"hidden", "not an image", "not a sample", "lines above the header", "repeated lines"}
"""Files that are left out for these reasons are no samples."""
_AFTER_LISTING = {"classes", "columns", "labels", "exclude", "palette", "label_orientation"}
_AFTER_LISTING |= {"skip_grey", "outdoor_only", "subset_labels", "_refuses_videos"}
"""These options of `open` do not change which splits there are."""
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
    _pickling.allow_torch_classes()
    refuses_videos = format_options.pop("_refuses_videos", False)
    names, recode = exclusion.names_in(exclude), recoding_from(palette, label_orientation)
    arguments.flag("skip_grey", skip_grey)
    if arguments.flag("masks", masks):
        extras.require("masks", "reading masks")
    filtered = subset_labels is not None if outdoor_only is None else outdoor_only
    arguments.flag("outdoor_only", filtered)
    images = (
        checked_names("image", image) if isinstance(image, list | tuple) and image else (image,)
    )
    location, is_checking = given.with_paths_as_list(location), "_on_unpaired" in format_options
    request, paths = request_from(
        os.curdir if given.is_dataset(location) else location,
        split=split,
        format=format,
        media=media,
        classes=classes,
        columns=columns,
        image=images[0],
        label=label,
        caption=caption,
        tags=tags,
        root=root,
        encoding=encoding,
        label_maps=label_maps,
        masks=masks,
        keypoints=keypoints,
        box_format=box_format,
        allow_incomplete=allow_incomplete,
        filesystem=filesystem,
        cache_dir=cache_dir,
        cache_limit=cache_limit,
        local=local,
        retry_seconds=retry_seconds,
        shuffle_memory=shuffle_memory,
        lanes=lanes,
        **format_options,
    )
    where = request.storage.uri(paths[0])
    excluded = names and exclusion.Excluded(names, where, split or os.path.basename(paths[0]))
    if excluded and not request.on_unpaired:
        request = replace(request, on_unpaired=lambda name, _: excluded.covers(name))
    reading, source = _listed(request, location, paths, labels, images[1:])
    _require_as_asked(request, reading, source, where)
    mark_unmovable(source, request.label or ())
    # MDS numbers each split from 1, so validation has a 1701 too.
    if skip_grey and not any(
        match_split(name, [split or os.path.basename(paths[0])]) for name in ("val", "test")
    ):
        with_uids = replace(request, columns=("uid",))
        source = ade20k.without_grey(source, lambda: registry.best_reading(with_uids, paths).open())
    if recode and request.label != ():
        source = Recoded(source, recode)
    if not (recode and recode.palette) and not is_checking:  # `check` reads all
        glance_at_label_maps(source, where)
    if filtered:
        source = ade20k.with_any_of(source, subset_labels)
    if excluded:
        source = excluded.removed_from(source)
    if source.holds_videos and refuses_videos:  # before indexing, which may take hours
        raise ConfigError(f"{where} holds videos, but this command takes only images")
    if source.holds_videos:
        source = Videos(source)
    if source.ignored:
        counts = ", ".join(f"{count} {reason}" for reason, count in source.ignored.items())
        level = logging.INFO if source.ignored.keys() <= _NO_SAMPLES else logging.WARNING
        _log.log(
            level, "%s: %d %s; ignored %s", where, len(source), source.schema.lead.samples, counts
        )
    return Source(source, reading.format, reading.reason)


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
    own = {name: value for name, value in options.items() if name not in _AFTER_LISTING}
    request, (path,) = request_from(location, **own)
    return request, path


def chosen_splits(location: PathOrUri, split: str | None, **options: Any) -> list[str | None]:
    """Returns this split, or else all that there are, or else None for the location itself."""
    return [split] if split else [*splits(location, **options)] or [None]
