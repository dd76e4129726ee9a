"""Finds a dataset's shards or manifest by their names."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from braceexpand import braceexpand

from ingest.errors import ConfigError, SourceError
from ingest.sources.discovery.walk import is_hidden
from ingest.sources.request import Request
from ingest.sources.split_names import (
    find_split,
    is_split_name,
    match_split,
    refuse_splits,
    split_meant,
)
from ingest.storage import Storage

MANIFEST_NAME = re.compile(r"\.(csv|tsv|jsonl|ndjson)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*\D)(\d+)([-_]of[-_])(\d+)([^/]*)")
# Kaggle's TFRecords end in their count of samples, as in train00-2071.tfrec.
_COUNTED = re.compile(r"(.*?)(\d+)(?:-\d+(?=\.tfrec$))?(\.[a-z_.]+|)", re.IGNORECASE)
_MOST_SHARDS = 1_000_000


def is_pattern(path: str) -> bool:
    return bool(re.search(r"\{.*\}|\*", path))


def expand(storage: Storage, pattern: str) -> list[str]:
    """Returns the paths that fit a pattern, with braces anywhere and `*` in the file's name."""
    try:
        paths = [*islice(braceexpand(pattern, escape=False), _MOST_SHARDS + 1)]
    except ValueError:
        raise ConfigError(f"the braces in {pattern} do not pair up") from None
    if len(paths) > _MOST_SHARDS:
        raise ConfigError(f"{pattern} names more than the limit of {_MOST_SHARDS:,} shards")
    found = []
    for path in paths:
        folder, name = posixpath.split(path)
        if "*" not in name:
            found.append(path)
        elif names := fnmatch.filter(visible(storage.list(folder).files), name):
            found += [posixpath.join(folder, match) for match in names]
        else:
            raise SourceError(f"no file matches {storage.uri(path)}")
    return found


def within_dataset(shard: str) -> str:
    """Returns the path that an index gives a shard. It raises `ValueError` if it leads outside."""
    if (path := posixpath.normpath(shard)).startswith(("/", "../")) or "\0" in path:
        raise ValueError(f"the shard {path!r} lies outside the dataset's folder")
    return path


def visible(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if not is_hidden(name)), key=os.fsencode)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def splits_named(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in _words(name) if is_split_name(word)}


def of_split(names: Collection[str], split: str | None, where: str) -> list[str]:
    """Returns the files that have the split as a word of their name; none if no file does."""
    if split is None:
        if len(splits := splits_named(names)) > 1 and len(names) > 1:
            refuse_splits(splits, where)
        return list(names)
    if "_" in split or "-" in split:
        whole = re.compile(rf"(^|[-_.]){re.escape(split)}[-_.]", re.IGNORECASE)
        return [name for name in names if whole.search(name)]
    # "train_extra-0.tar" is no part of "train", if there is a "train-0.tar".
    if leading := [name for name in names if re.match(rf"{re.escape(split)}[-.]", name)]:
        return leading
    words = {word for name in names for word in _words(name)}
    if not match_split(split, words):
        return []
    word = find_split(split, words, where)
    return [name for name in names if word in _words(name)]


def check_complete(request: Request, paths: Collection[str]) -> None:
    """Refuses numbered shards of which one is missing, unless the user allows that."""
    if not request.allow_incomplete and (missing := next(_missing_shards(paths), None)):
        raise SourceError(
            f"the shard {request.storage.uri(missing)} is missing. Fetch it, or pass "
            "allow_incomplete=True to open the others"
        )


def _missing_shards(paths: Collection[str]) -> Iterator[str]:
    """Yields the shards that are missing: by names like 00003-of-00008, or by gaps in numbers."""
    series: dict[tuple[str, str, int], dict[int, str]] = {}
    for path in paths:
        folder, name = posixpath.split(path)
        if match := _NUMBERED.fullmatch(path):
            stem, number, of, count, ending = match.groups()
            # Hugging Face ends each name in a hash.
            key = stem, of + count + re.sub(r"-[0-9a-f]{16}", "", ending), int(count)
            series.setdefault(key, {})[int(number)] = number
        elif match := _COUNTED.fullmatch(name):
            stem, number, ending = match.groups()
            series.setdefault((posixpath.join(folder, stem), ending, 0), {})[int(number)] = number
    for (stem, ending, total), numbers in series.items():
        digits = min(map(len, numbers.values()))
        if total:
            first = int(total in numbers)  # some writers count from 1
            wanted = range(first, first + total)
        elif _are_counted(numbers, digits):
            wanted = range(min(numbers), max(numbers))
        else:
            continue
        yield from (f"{stem}{n:0{digits}}{ending}" for n in wanted if n not in numbers)


def _are_counted(numbers: Collection[int], digits: int) -> bool:
    """Whether these are running numbers, unlike years, dates, WordNet's ids or 0, 1000 and 2000."""
    is_padded = len(str(min(numbers))) < digits <= 7
    are_offsets = all(number % 100 == 0 for number in numbers)
    return (min(numbers) <= 1 or is_padded) and not are_offsets


def split_of(path: str) -> str:
    """Returns the split that a file's name shows, or else its folder, or an empty string."""
    folder, name = posixpath.split(path)
    folder = posixpath.basename(folder)
    return min(splits_named([name]), default=folder if split_meant(folder) else "")


def sibling_splits(storage: Storage, path: str) -> list[str]:
    """Returns the files whose paths differ from this one's in the split alone."""

    def pattern(name: str) -> list[str]:
        return ["" if is_split_name(part) else part for part in re.split(r"([\W_])", name.lower())]

    folder, own = posixpath.split(path)
    if not split_of(path):
        return []
    folders = [folder]
    if split_meant(posixpath.basename(folder)):
        with suppress(SourceError):  # the folder above may be closed
            parent = posixpath.dirname(folder)
            names = filter(split_meant, storage.list(parent).folders)
            folders = [posixpath.join(parent, name) for name in sorted(names)]
    ending, wanted = posixpath.splitext(own)[1].lower(), pattern(own)
    found = (
        posixpath.join(folder, name)
        for folder in folders
        for name in storage.list(folder).files
        if name.lower().endswith(ending) and pattern(name) == wanted
    )
    return [sibling for sibling in found if sibling != path]
