"""`ingest.open`: checks its arguments, and hands them to the format that the location holds."""

import codecs
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ingest import _pickling, arguments, extras
from ingest.errors import ConfigError, SourceError
from ingest.runtime.parallel import parallel_map
from ingest.sources import given, registry
from ingest.sources.discovery.readings import Reading
from ingest.sources.discovery.walk import is_unreadable, remedy_for
from ingest.sources.formats.segmentation import ade20k
from ingest.sources.labels.annotations import BOX_FORMATS
from ingest.sources.labels.columns import CAPTION
from ingest.sources.request import IndexCache, Request, SourceSettings
from ingest.sources.source import Source
from ingest.sources.split_names import match_split
from ingest.sources.unmovable import mark_unmovable
from ingest.sources.video.videos import Videos
from ingest.sources.wrappers import exclusion
from ingest.sources.wrappers.joined import Joined
from ingest.sources.wrappers.palette import Recoded, glance_at_label_maps, recoding_from
from ingest.storage.cache import Cache
from ingest.storage.locations import path_in, storage_at
from ingest.storage.retries import RETRY_SECONDS

PathOrUri = str | os.PathLike[str]

_CACHE_VERSION = "ingest-v1"
_INDEX_CACHE_BYTES = 4 << 30
_MOST_LANES = 4096
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)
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
    images = _names("image", image) if isinstance(image, list | tuple) and image else (image,)
    location, is_checking = given.with_paths_as_list(location), "_on_unpaired" in format_options
    request, paths = _request(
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
    if reading := given.reading_of(request, location, paths, labels, images[1:]):
        source = reading.open()
    else:
        reading = registry.best_reading(request, paths)
        source = registry.with_shared_classes(request, paths, reading.open())
        if images[1:]:
            bare = replace(request, label=(), columns=(), caption=False)
            others = {n: replace(bare, image=n) for n in images[1:]}
            further = {n: registry.best_reading(r, paths).open() for n, r in others.items()}
            source = Joined(source, further)
    registry.require_own_options(request, reading)
    for field in ("masks", "keypoints"):
        if getattr(request, field) and not (source.schema.has_objects and field in source.schema):
            raise ConfigError(
                f"{field}=True is for detection data that has them, but {where} is read as "
                f"{reading.format!r}, because {reading.reason}"
            )
    if caption and CAPTION not in source.schema:
        raise ConfigError(
            f"caption={caption!r} finds no captions in {where}, which is read as "
            f"{reading.format!r}, because {reading.reason}"
        )
    if not request.allow_incomplete and (kind := next(filter(is_unreadable, source.ignored), None)):
        raise SourceError(
            f"{where} holds {source.ignored[kind]:,} {kind}. {remedy_for(kind)}, or pass "
            "allow_incomplete=True to leave them out"
        )
    is_unlabelled = request.label is None and not ({"label", "boxes"} & {*source.schema} or columns)
    if is_unlabelled and (box := next((n for n in source.field_names if "bbox" in n), None)):
        raise SourceError(
            f"{where} has objects in fields such as {box!r}, which cannot be read. Export them as "
            "COCO, or for the images alone pass label=False"
        )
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
    request, (path,) = _request(location, **own)
    return request, path


def chosen_splits(location: PathOrUri, split: str | None, **options: Any) -> list[str | None]:
    """Returns this split, or else all that there are, or else None for the location itself."""
    return [split] if split else [*splits(location, **options)] or [None]


def _request(
    location: Any,
    *,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] = (),
    format: str | None = None,
    media: str | None = None,
    label_maps: PathOrUri | None = None,
    root: PathOrUri | None = None,
    tags: str | None = None,
    masks: bool = False,
    keypoints: bool = False,
    box_format: str | None = None,
    image: Any = None,
    label: str | Sequence[str] | Literal[False] | None = None,
    caption: str | bool | None = None,
    filesystem: Any = None,
    cache_dir: PathOrUri | None = None,
    cache_limit: int | str | None = None,
    local: PathOrUri | None = None,
    retry_seconds: float | None = None,
    shuffle_memory: int | str | None = None,
    lanes: int | None = None,
    allow_incomplete: bool = False,
    encoding: str | None = None,
    _on_unpaired: Callable[[str, str], bool] | None = None,
    **format_options: Any,
) -> tuple[Request, list[str]]:
    arguments.choice("format", format, (None, *registry.format_names()))
    if unknown := [name for name in format_options if not registry.owners_of(name)]:
        raise ConfigError(f"open takes no option {', '.join(unknown)}")
    listed = location if isinstance(location, list | tuple) else [location]
    if not listed or not all(isinstance(one, str | os.PathLike) for one in listed):
        raise ConfigError(f"location must be a path, a URI or a list of them, not {location!r:.80}")
    locations = [os.fspath(one) for one in listed]
    if lanes is not None and arguments.integer("lanes", lanes, least=1) not in _powers_of_two():
        raise ConfigError(f"lanes must be a power of two up to {_MOST_LANES}, not {lanes}")
    if tags is not None and not (isinstance(tags, str) and tags):
        raise ConfigError(f"tags must be the text between two tags, such as ' ', not {tags!r}")
    if caption == "" or not isinstance(caption, str | bool | None):
        raise ConfigError(f"caption must be a name, True or False, not {caption!r:.80}")
    if encoding is not None:
        try:
            codecs.lookup(encoding)
        except (LookupError, TypeError):
            raise ConfigError(f"there is no encoding {encoding!r}") from None
    cache_dir, local = cache_dir or local, local or cache_dir
    retry_seconds = RETRY_SECONDS if retry_seconds is None else retry_seconds
    data_cache, index_cache = _caches(cache_dir, cache_limit)
    retry_seconds = arguments.number("retry_seconds", retry_seconds, 0)
    storage = storage_at(locations[0], filesystem, data_cache, retry_seconds)
    memory = _bytes("shuffle_memory", "4GiB" if shuffle_memory is None else shuffle_memory)
    request = Request(
        storage=storage,
        setup=SourceSettings(
            IndexCache(parallel_map, index_cache), memory, lanes, spills=shuffle_memory is None
        ),
        split=None if split is None else arguments.instance("split", split, str, "a name"),
        classes=None if classes is None else list(_names("classes", classes)),
        columns=_names("columns", [columns] if isinstance(columns, str) else columns),
        image=None if image is None else _names("image", [image])[0],
        label=_label(label),
        encoding=encoding,
        format=format if label_maps is None else "pairs",
        media=arguments.choice("media", media, (None, "images", "videos")),
        label_maps=None if label_maps is None else path_in(storage, os.fspath(label_maps)),
        root=None if root is None else path_in(storage, os.fspath(root)),
        tags=tags,
        caption=caption,
        local=None if local is None else os.path.abspath(os.path.expanduser(local)),
        masks=arguments.flag("masks", masks),
        keypoints=arguments.flag("keypoints", keypoints),
        box_format=arguments.choice("box_format", box_format, (None, *BOX_FORMATS)),
        options={name: value for name, value in format_options.items() if value is not None},
        on_unpaired=_on_unpaired,
        allow_incomplete=arguments.flag("allow_incomplete", allow_incomplete),
    )
    return request, [path_in(storage, one) for one in locations]


def _powers_of_two() -> list[int]:
    return [1 << bits for bits in range(_MOST_LANES.bit_length())]


def _caches(folder: PathOrUri | None, limit: int | str | None) -> tuple[Cache | None, Cache]:
    """Returns the caches for data and indexes.

    Each has its own folder, since it deletes what is in it.
    """
    if folder is None:
        if limit is not None:
            raise ConfigError("cache_limit needs cache_dir, where the cache goes")
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        return None, Cache(home / _CACHE_VERSION / "indexes", _INDEX_CACHE_BYTES)
    root = Path(folder).expanduser().absolute() / _CACHE_VERSION
    most = _bytes("cache_limit", "50GiB" if limit is None else limit)
    return Cache(root / "data", most), Cache(root / "indexes", _INDEX_CACHE_BYTES)


def _bytes(name: str, value: int | float | str) -> int:
    if not isinstance(value, str):
        return int(arguments.number(name, value, 1))
    if (match := _SIZE.fullmatch(value.strip())) is None:
        raise ConfigError(f"{name} must be bytes or a size such as '20GB', not {value!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return _bytes(name, float(number) * (1024 if binary else 1000) ** power)


def _label(label: Any) -> tuple[str, ...] | None:
    if label is None or label is False:
        return None if label is None else ()
    return _names("label", [label] if isinstance(label, str) else label)


def _names(option: str, names: Any) -> tuple[str, ...]:
    is_list = hasattr(names, "__len__") and not isinstance(names, str | set)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{option} must be a list of names in order, not {names!r:.80}")
    if repeated := [name for name, count in Counter(list(names)).items() if count > 1]:
        raise ConfigError(f"{option} names {repeated[0]!r} more than once")
    return tuple(names)
