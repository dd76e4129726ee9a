"""Finds a dataset's shards or manifest by their names."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from itertools import islice

from braceexpand import braceexpand

from ingest.errors import ConfigError, SourceError
from ingest.sources.splits import find_split, is_split_name, match_split, summarise
from ingest.sources.walking import is_hidden
from ingest.storage import Storage

MANIFEST_NAME = re.compile(r"\.(csv|tsv|jsonl|ndjson)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*\D)(\d+)-of-(\d+)(\D*)")
_MOST_SHARDS = 1_000_000


def is_pattern(path: str) -> bool:
    return bool(re.search(r"\{.*\}|\*", path))


def expand(storage: Storage, pattern: str) -> list[str]:
    """Braces anywhere, and `*` in the file's name."""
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


def visible(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if not is_hidden(name)), key=os.fsencode)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def splits_named(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in _words(name) if is_split_name(word)}


def of_split(names: Collection[str], split: str | None, where: str) -> list[str]:
    """The files that have the split as a word of their name; none if no file does."""
    if split is None:
        if len(splits := splits_named(names)) > 1 and len(names) > 1:
            raise SourceError(
                f"{where} holds the splits {summarise(splits)}; choose one with split="
            )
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


def check_complete(storage: Storage, paths: Collection[str]) -> None:
    """Names like 00003-of-00008 say which shards must be there."""
    series: dict[tuple[str, str, str, int], set[int]] = {}
    for path in paths:
        if match := _NUMBERED.fullmatch(path):
            stem, number, count, ending = match.groups()
            series.setdefault((stem, count, ending, len(number)), set()).add(int(number))
    for (stem, count, ending, digits), numbers in series.items():
        first = int(int(count) in numbers)  # some writers count from 1
        for number in range(first, first + int(count)):
            if number not in numbers:
                missing = f"{stem}{number:0{digits}}-of-{count}{ending}"
                raise SourceError(f"the shard {storage.uri(missing)} is missing")


def sibling_splits(storage: Storage, path: str) -> list[str]:
    """The files whose names differ from this one's in the split alone."""

    def pattern(name: str) -> list[str]:
        return ["" if is_split_name(part) else part for part in re.split(r"([\W_])", name.lower())]

    folder, own = posixpath.split(path)
    if not splits_named([own]):
        return []
    names = (name for name in storage.list(folder).files if name != own)
    return [posixpath.join(folder, name) for name in names if pattern(name) == pattern(own)]
