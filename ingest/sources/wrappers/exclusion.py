"""`open(exclude=…)`: leaving samples out by name, also after the dataset has moved."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog
from ingest.sources.split_names import split_meant, summarise
from ingest.sources.wrappers.selection import Selection
from ingest.storage.documents import read_json
from ingest.storage.locations import path_in, storage_at

_WHOLE = re.compile(r"/|\w+://")
_log = logging.getLogger("ingest")


class Names(NamedTuple):
    """Names of samples to leave out. Each is whole, or is a name's end from any folder on."""

    splits: dict[str, str | None]
    """Each name, with its split if that is known."""
    location: str | None
    """Where the dataset lay when they were written down."""


class Excluded:
    """Matches names to samples. A name from another location means the sample with most of its end.

    That end must start at the dataset's location, or at a folder above it.
    """

    def __init__(self, names: Names, where: str, split: str | None) -> None:
        self._where = where
        self._ours = [n for n, own in names.splits.items() if not _are_other_splits(own, split)]
        self._names = {*self._ours}
        self._used: set[str] = set()
        self._moved: dict[str, list[str]] = {}
        """A map from the end of a name to the names that have it."""
        for name in self._ours:
            if _WHOLE.match(name) and not name.startswith(f"{where}/"):
                cuts = [*_cuts(name)]
                if names.location:
                    cuts = [cut for cut in cuts if f"{names.location}/".startswith(name[:cut])]
                for cut in cuts:
                    self._moved.setdefault(name[cut:], []).append(name)
        self._folders = [f"{where}/"[:cut] for cut in _cuts(f"{where}/")]

    def covers(self, name: str) -> bool:
        """Whether a file that lacks its partner, and so is no sample, is excluded."""
        self._used.update(earlier := [earlier for earlier, _ in self._earlier_names(name)])
        return self._is_named(name) or bool(earlier)

    def _is_named(self, name: str) -> bool:
        ends = [end for cut in (0, *_cuts(name)) if (end := name[cut:]) in self._names]
        self._used.update(ends)
        return bool(ends)

    def _earlier_names(self, name: str) -> Iterator[tuple[str, int]]:
        """Yields the names that may mean this one, with the length of the end that they share."""
        for folder in self._folders if self._moved else ():
            for earlier in self._moved.get(end := name.removeprefix(folder), ()):
                above = reversed(earlier.removesuffix(end).split("/"))
                then = next(filter(split_meant, above), None)
                now = folder.split("/")[-2]
                if name != end and not _are_other_splits(then, now):
                    yield earlier, len(end)

    def removed_from(self, source: Catalog) -> Catalog:
        is_kept = np.ones(len(source), bool)
        best = dict[str, tuple[int, int]]()
        for sample in range(len(source)):
            is_kept[sample] = not self._is_named(name := source.name(sample))
            for earlier, length in self._earlier_names(name):
                best[earlier] = max(best.get(earlier, (0, 0)), (length, sample))
        moved = [sample for earlier, (_, sample) in best.items() if earlier not in self._used]
        is_kept[moved] = False
        if self._ours and not (moved or self._used):
            _log.warning("%s: exclude= fits no sample: %s", self._where, summarise(self._ours, 3))
        elif not is_kept.all():
            how = f", {len(moved)} of them by their names at another location" if moved else ""
            _log.info("%s: exclude= leaves out %d samples%s", self._where, (~is_kept).sum(), how)
        return source if is_kept.all() else Selection(source, np.flatnonzero(is_kept))


def _cuts(name: str) -> Iterator[int]:
    at = 0
    while at := name.find("/", at) + 1:
        yield at


def _are_other_splits(first: str | None, second: str | None) -> bool:
    meant = {name and split_meant(name) for name in (first, second)}
    return len(meant) == 2 and all(meant)


def names_in(given: Any) -> Names | None:
    """Takes names, a loader's `errors`, or what `ingest check --json` printed, also as a file."""
    if isinstance(given, str | os.PathLike):
        storage = storage_at(os.fspath(given), None, None)
        given = read_json(storage, path_in(storage, os.fspath(given)))
    if given is None:
        return None
    report = given if isinstance(given, Mapping) else {"bad": given}
    entries = [*report["bad"]] if isinstance(report.get("bad"), Iterable) else [None]
    entries += report.get("leaked") or []
    names = [*map(_name_of, entries)]
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f"exclude must be names, or the result of `ingest check --json`, not {given!r:.80}"
        )
    splits = (entry.get("split") if isinstance(entry, Mapping) else None for entry in entries)
    return Names(dict(zip(names, splits, strict=True)), report.get("location")) if names else None


def _name_of(entry: Any) -> Any:
    if isinstance(entry, str | os.PathLike):
        return os.fspath(entry)
    return entry.get("name") if isinstance(entry, Mapping) else getattr(entry, "name", None)
