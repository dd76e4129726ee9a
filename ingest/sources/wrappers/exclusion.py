"""`open(exclude=…)`: leaving samples out by name."""

import logging
import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog
from ingest.sources.wrappers.selection import Selection
from ingest.storage.documents import read_json
from ingest.storage.locations import path_in, storage_at

_log = logging.getLogger("ingest")


class Excluded:
    """A name may be whole, or its end from any folder on."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_last_part: dict[str, list[str]] = {}
        for name in names:
            self._by_last_part.setdefault(posixpath.basename(name), []).append(name)

    def covers(self, name: str) -> bool:
        given = self._by_last_part.get(name.rpartition("/")[2], ())
        return any(name == end or name.endswith(f"/{end}") for end in given)

    def removed_from(self, source: Catalog, where: str) -> Catalog:
        kept = [i for i in range(len(source)) if not self.covers(source.name(i))]
        _log.info("%s: exclude= leaves out %d samples", where, len(source) - len(kept))
        return source if len(kept) == len(source) else Selection(source, kept)


def names_in(given: Any) -> Excluded | None:
    """From names, a loader's `errors`, or what `ingest check --json` printed, also as a file."""
    if isinstance(given, str | os.PathLike):
        storage = storage_at(os.fspath(given), None, None)
        given = read_json(storage, path_in(storage, os.fspath(given)))
    if given is None:
        return None
    entries = given.get("bad") if isinstance(given, Mapping) else given
    names: list[Any] = [*map(_name_of, entries)] if isinstance(entries, Iterable) else [None]
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f"exclude must be names, or the result of `ingest check --json`, not {given!r:.80}"
        )
    return Excluded(names) if names else None


def _name_of(entry: Any) -> Any:
    if isinstance(entry, str | os.PathLike):
        return os.fspath(entry)
    return entry.get("name") if isinstance(entry, Mapping) else getattr(entry, "name", None)
