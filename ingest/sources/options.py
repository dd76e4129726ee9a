"""Checks the arguments of `ingest.open`, and makes a request of them."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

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

_CACHE_VERSION = "ingest-v1"
_INDEX_CACHE_BYTES = 4 << 30
_MOST_LANES = 4096
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def request_from(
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
    """Returns the request, and the location's paths in the request's storage."""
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
        classes=None if classes is None else list(checked_names("classes", classes)),
        columns=checked_names("columns", [columns] if isinstance(columns, str) else columns),
        image=None if image is None else checked_names("image", [image])[0],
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
    return checked_names("label", [label] if isinstance(label, str) else label)


def checked_names(option: str, names: Any) -> tuple[str, ...]:
    is_list = hasattr(names, "__len__") and not isinstance(names, str | set)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{option} must be a list of names in order, not {names!r:.80}")
    if repeated := [name for name, count in Counter(list(names)).items() if count > 1]:
        raise ConfigError(f"{option} names {repeated[0]!r} more than once")
    return tuple(names)
