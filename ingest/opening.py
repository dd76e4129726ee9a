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

from actors.kinds import Volume
from ingest import _pickling, arguments
from ingest.errors import ConfigError, SourceError
from ingest.runtime.spreading import spread
from ingest.sources import geometry, given, registry
from ingest.sources.objects_column import BOX_FORMATS
from ingest.sources.request import Request, Setup, Workshop
from ingest.sources.source import Source
from ingest.sources.splits import match_split
from ingest.sources.walking import is_unreadable
from ingest.sources.wrappers import ade20k, exclusion, recoding
from ingest.sources.wrappers.joining import Joined
from ingest.storage.cache import Cache
from ingest.storage.locations import path_in, storage_at
from ingest.storage.patience import RETRY_SECONDS

Location = str | os.PathLike[str]

_CACHE_VERSION = "ingest-v1"
_INDEX_CACHE_BYTES = 4 << 30
_MOST_LANES = 4096
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)
_NO_SAMPLES = {"hidden", "not an image", "not a sample", "lines above the header"}
"""What nobody misses if it is left out."""
_log = logging.getLogger("ingest")


def open(
    location: Location | Sequence[Location] | Any,
    *,
    split: str | None = None,
    format: str | None = None,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] = (),
    **options: Any,
) -> Source:
    """List a dataset: a folder, a manifest, or shards as a pattern or a list.

    It also takes a list of image files, with their `labels` if they have any, a Hugging Face
    dataset, or anything with `__len__` and `__getitem__`.

    Without `split`, `location` must hold only one split. `split="all"` joins those of a table.
    `format` is recognised if left out.
    `classes` gives the class names in label order. `columns` are passed on to the batch.

    Detection data has boxes, and with `masks=True` and `keypoints=True` also these. `box_format`
    says what the four numbers of a table's boxes mean.

    Options: `image` and `label` choose columns (also several, and `label` False); `filesystem`,
    `cache_dir` and `cache_limit` say how files are fetched; `shuffle_memory` and `lanes` shape the
    shuffle of compressed shards; `verify=False` skips MDS's hashes; `encoding` is a manifest's;
    `local` is a `cache_dir` in which Mosaic Streaming has left shards;
    `retry_seconds` is how long a store that is busy or down is waited for;
    `root` is where a manifest's paths start; `tags` separates several classes in one cell;
    `label_maps` is a folder that pairs with the images by stem; `skip_grey`, `outdoor_only` and
    `subset_labels` leave out pairs of ADE20K; `fold` and `nfolds` split prepared volumes;
    `palette` gives each class's value or colour in the label maps, as in `[0, 255]`;
    `label_orientation` says whether they were drawn on the "stored" or the "upright" images;
    `exclude` leaves out samples by name, such as those that `ingest check` found;
    `allow_incomplete=True` opens a dataset although some of its shards, files or rows are lost.

    >>> ingest.open("data/imagenet", split="val")
    <ingest.Source: 30 samples, 8 classes>
    """
    _pickling.allow_torch_classes()
    arguments.choice("format", format, (None, *registry.format_names()))
    subset = options.pop("subset_labels", None)
    names = exclusion.names_in(options.pop("exclude", None))
    recode = recoding.recoding_from(
        options.pop("palette", None), options.pop("label_orientation", None)
    )
    skip_grey = arguments.flag("skip_grey", options.pop("skip_grey", False))
    filtered = arguments.flag("outdoor_only", options.pop("outdoor_only", subset is not None))
    labels, images = options.pop("labels", None), options.get("image")
    images = _names("image", images) if isinstance(images, list | tuple) and images else (images,)
    options["image"], location = images[0], given.with_paths_as_list(location)
    place = os.curdir if given.is_dataset(location) else location
    request, paths = _request(place, split, classes, columns, format=format, **options)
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
            others = {n: replace(request, image=n, label=(), columns=()) for n in images[1:]}
            further = {n: registry.best_reading(r, paths).open() for n, r in others.items()}
            source = Joined(source, further)
    for field in ("masks", "keypoints"):
        if getattr(request, field) and not (source.schema.has_objects and field in source.schema):
            raise ConfigError(
                f"{field}=True is for detection data that has them, but {where} is read as "
                f"{reading.format!r}, because {reading.reason}"
            )
    if not request.allow_incomplete and (kind := next(filter(is_unreadable, source.ignored), None)):
        raise SourceError(
            f"{where} holds {source.ignored[kind]:,} {kind}. Convert them to PNG or JPEG, or pass "
            "allow_incomplete=True to leave them out"
        )
    geometry.mark_unmovable(source, request.label or ())
    if request.folds and not isinstance(source.schema.lead, Volume):
        raise ConfigError("fold= and nfolds= are for prepared volumes; use source.select")
    # MDS numbers each split from 1, so validation has a 1701 too.
    if skip_grey and not any(
        match_split(name, [split or os.path.basename(paths[0])]) for name in ("val", "test")
    ):
        with_uids = replace(request, columns=("uid",))
        source = ade20k.without_grey(source, lambda: registry.best_reading(with_uids, paths).open())
    if recode and request.label != ():
        source = recoding.Recoded(source, recode)
    if not (recode and recode.palette) and "_on_unpaired" not in options:  # `check` reads all
        recoding.glance_at_label_maps(source, where)
    if filtered:
        source = ade20k.with_any_of(source, subset)
    if excluded:
        source = excluded.removed_from(source)
    if source.ignored:
        counts = ", ".join(f"{count} {reason}" for reason, count in source.ignored.items())
        level = logging.INFO if source.ignored.keys() <= _NO_SAMPLES else logging.WARNING
        _log.log(level, "%s: %d images; ignored %s", where, len(source), counts)
    return Source(source, reading.format, reading.reason)


def split_names(location: Location, **options: Any) -> set[str]:
    """The splits that `open` finds at a location with these options, also in a table's rows."""
    request, (path,) = _request(location, None, None, (), **options)
    return registry.split_names(request, path)


def _request(
    location: Any,
    split: str | None,
    classes: Sequence[str] | None,
    columns: Sequence[str],
    *,
    format: str | None = None,
    label_maps: Location | None = None,
    root: Location | None = None,
    tags: str | None = None,
    masks: bool = False,
    keypoints: bool = False,
    box_format: str | None = None,
    image: str | None = None,
    label: str | Sequence[str] | Literal[False] | None = None,
    filesystem: Any = None,
    cache_dir: Location | None = None,
    cache_limit: int | str | None = None,
    local: Location | None = None,
    retry_seconds: float | None = None,
    shuffle_memory: int | str | None = None,
    lanes: int | None = None,
    verify: bool = True,
    allow_incomplete: bool = False,
    encoding: str | None = None,
    _on_unpaired: Callable[[str, str], bool] | None = None,
    fold: int | None = None,
    nfolds: int | None = None,
    **unknown: Any,
) -> tuple[Request, list[str]]:
    if unknown:
        raise ConfigError(f"open takes no option {', '.join(unknown)}")
    listed = location if isinstance(location, list | tuple) else [location]
    if not listed or not all(isinstance(one, str | os.PathLike) for one in listed):
        raise ConfigError(f"location must be a path, a URI or a list of them, not {location!r:.80}")
    locations = [os.fspath(one) for one in listed]
    if lanes is not None and arguments.integer("lanes", lanes, least=1) not in _powers_of_two():
        raise ConfigError(f"lanes must be a power of two up to {_MOST_LANES}, not {lanes}")
    if tags is not None and not (isinstance(tags, str) and tags):
        raise ConfigError(f"tags must be the text between two tags, such as ' ', not {tags!r}")
    if encoding is not None:
        try:
            codecs.lookup(encoding)
        except (LookupError, TypeError):
            raise ConfigError(f"there is no encoding {encoding!r}") from None
    cache_dir, local = cache_dir or local, local or cache_dir
    retry_seconds = RETRY_SECONDS if retry_seconds is None else retry_seconds
    data_cache, index_cache = _caches(cache_dir, cache_limit)
    storage = replace(
        storage_at(locations[0], filesystem, data_cache),
        retry_seconds=arguments.number("retry_seconds", retry_seconds, 0),
    )
    memory = _bytes("shuffle_memory", "4GiB" if shuffle_memory is None else shuffle_memory)
    request = Request(
        storage=storage,
        setup=Setup(Workshop(spread, index_cache), memory, lanes, spills=shuffle_memory is None),
        split=None if split is None else arguments.instance("split", split, str, "a name"),
        classes=None if classes is None else list(_names("classes", classes)),
        columns=_names("columns", [columns] if isinstance(columns, str) else columns),
        image=None if image is None else _names("image", [image])[0],
        label=_label(label),
        verify=arguments.flag("verify", verify),
        encoding=encoding,
        format=format if label_maps is None else "pairs",
        label_maps=None if label_maps is None else path_in(storage, os.fspath(label_maps)),
        root=None if root is None else path_in(storage, os.fspath(root)),
        tags=tags,
        local=None if local is None else os.path.abspath(os.path.expanduser(local)),
        masks=arguments.flag("masks", masks),
        keypoints=arguments.flag("keypoints", keypoints),
        box_format=arguments.choice("box_format", box_format, (None, *BOX_FORMATS)),
        folds=_folds(fold, nfolds),
        on_unpaired=_on_unpaired,
        allow_incomplete=arguments.flag("allow_incomplete", allow_incomplete),
    )
    return request, [path_in(storage, one) for one in locations]


def _folds(fold: int | None, nfolds: int | None) -> tuple[int, int] | None:
    if fold is None and nfolds is None:
        return None
    count = arguments.integer("nfolds", 5 if nfolds is None else nfolds, least=2)
    if (fold := arguments.integer("fold", 0 if fold is None else fold, least=0)) >= count:
        raise ConfigError(f"fold must lie between 0 and {count - 1}, not {fold}")
    return fold, count


def _powers_of_two() -> list[int]:
    return [1 << bits for bits in range(_MOST_LANES.bit_length())]


def _caches(folder: Location | None, limit: int | str | None) -> tuple[Cache | None, Cache]:
    """For data, and for indexes. Each has a folder of its own, since it deletes what is in it."""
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
