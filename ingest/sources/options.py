"""Checks the arguments of `ingest.open`, and makes a request of them."""

import codecs
import os
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ingest import arguments
from ingest.errors import ConfigError
from ingest.runtime.parallel import parallel_map
from ingest.sources import registry
from ingest.sources.labels.annotations import BOX_FORMATS
from ingest.sources.request import IndexCache, Request, SourceSettings
from ingest.storage.cache import Cache
from ingest.storage.locations import path_in, storage_at
from ingest.storage.retries import RETRY_SECONDS

PathOrUri = str | os.PathLike[str]
Arguments = SimpleNamespace
"""The arguments of one call of `open`, by their names, before they are checked."""

_CACHE_VERSION = "ingest-v1"
_INDEX_CACHE_BYTES = 4 << 30
_LANES = [1 << bits for bits in range(13)]
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def request_from(given: Arguments) -> tuple[Request, list[str]]:
    """Returns the request, and the location's paths in the request's storage."""
    _check_reading_options(given)
    location = given.location
    listed = location if isinstance(location, list | tuple) else [location]
    if not listed or not all(isinstance(one, str | os.PathLike) for one in listed):
        raise ConfigError(f"location must be a path, a URI or a list of them, not {location!r:.80}")
    locations = [os.fspath(one) for one in listed]
    data_cache, index_cache = _caches(given.cache_dir or given.local, given.cache_limit)
    retry_seconds = RETRY_SECONDS if given.retry_seconds is None else given.retry_seconds
    retry_seconds = arguments.number("retry_seconds", retry_seconds, 0)
    storage = storage_at(locations[0], given.filesystem, data_cache, retry_seconds)
    split = given.split
    columns = given.columns
    local = given.local or given.cache_dir

    def path_of(folder: PathOrUri | None) -> str | None:
        return None if folder is None else path_in(storage, os.fspath(folder))

    request = Request(
        storage=storage,
        setup=_source_settings(given, index_cache),
        split=None if split is None else arguments.instance("split", split, str, "a name"),
        classes=None if given.classes is None else list(checked_names("classes", given.classes)),
        columns=checked_names("columns", [columns] if isinstance(columns, str) else columns),
        image=next(iter(image_columns(given.image)), None),
        label=_label(given.label),
        encoding=given.encoding,
        format=given.format if given.label_maps is None else "pairs",
        media=arguments.choice("media", given.media, (None, "images", "videos")),
        label_maps=path_of(given.label_maps),
        root=path_of(given.root),
        tags=given.tags,
        caption=given.caption,
        local=None if local is None else os.path.abspath(os.path.expanduser(local)),
        masks=arguments.flag("masks", given.masks),
        keypoints=arguments.flag("keypoints", given.keypoints),
        box_format=arguments.choice("box_format", given.box_format, (None, *BOX_FORMATS)),
        options={name: value for name, value in given.format_options.items() if value is not None},
        allow_incomplete=arguments.flag("allow_incomplete", given.allow_incomplete),
    )
    return request, [path_in(storage, one) for one in locations]


def image_columns(image: Any) -> tuple[str, ...]:
    """Returns the columns that `image=` names."""
    if image is None:
        return ()
    return checked_names("image", image if isinstance(image, list | tuple) and image else [image])


def _check_reading_options(given: Arguments) -> None:
    arguments.choice("format", given.format, (None, *registry.format_names()))
    if unknown := [name for name in given.format_options if not registry.owners_of(name)]:
        raise ConfigError(f"open takes no option {', '.join(unknown)}")
    if (tags := given.tags) is not None and not (isinstance(tags, str) and tags):
        raise ConfigError(f"tags must be the text between two tags, such as ' ', not {tags!r}")
    if (caption := given.caption) == "" or not isinstance(caption, str | bool | None):
        raise ConfigError(f"caption must be a name, True or False, not {caption!r:.80}")
    if given.encoding is not None:
        try:
            codecs.lookup(given.encoding)
        except (LookupError, TypeError):
            raise ConfigError(f"there is no encoding {given.encoding!r}") from None


def _source_settings(given: Arguments, index_cache: Cache) -> SourceSettings:
    lanes, memory = given.lanes, given.shuffle_memory
    if lanes is not None and arguments.integer("lanes", lanes, least=1) not in _LANES:
        raise ConfigError(f"lanes must be a power of two up to {_LANES[-1]}, not {lanes}")
    size = _bytes("shuffle_memory", "4GiB" if memory is None else memory)
    return SourceSettings(IndexCache(parallel_map, index_cache), size, lanes, spills=memory is None)


def _caches(folder: PathOrUri | None, limit: int | str | None) -> tuple[Cache | None, Cache]:
    """Returns the caches for data and indexes.

    Each has its own folder, since it deletes what is in it.
    """
    if folder is None:
        if limit is not None:
            raise ConfigError("the cache has no folder; pass cache_dir= along with cache_limit=")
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
    return checked_names("label", [label] if isinstance(label, str) else label)


def checked_names(option: str, names: Any) -> tuple[str, ...]:
    is_list = hasattr(names, "__len__") and not isinstance(names, str | set)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{option} must be a list of names in order, not {names!r:.80}")
    if repeated := [name for name, count in Counter(list(names)).items() if count > 1]:
        raise ConfigError(f"{option} names {repeated[0]!r} more than once")
    return tuple(names)
