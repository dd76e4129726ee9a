"""The evidence that all formats of shards share: files' names, and their first bytes."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ingest.errors import IngestError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import shard_lists, split_columns, split_fields
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading, refuse
from ingest.sources.request import Request
from ingest.sources.split_names import summarise
from ingest.storage import File

_NO_ENDING = re.compile(r"[^.]*\d-of-\d+(\.gz)?|.*\.\d+-of-\d+(\.gz)?")
_IN_A_SERIES = re.compile(r"\d-of-\d|(^|[-_.])\d{2,}\.")
_MOST_CONFIGURATIONS = 32


@dataclass(frozen=True)
class Sharded:
    name: str
    endings: str
    starts: Callable[[bytes], bool]
    """A function that says whether a file with these first bytes is of this format."""
    open: Callable[[Request, list[File]], Catalog]
    splits_of_rows: Callable[[Request, list[File]], list[str]] | None = None
    """Lists the splits in a table's rows. Such a format's `open` sees to `split=` itself."""
    describes: str = ""

    @property
    def format(self) -> Format:
        return Format((self.name,), self._recognise)

    def _recognise(self, location: Location) -> Iterator[Reading]:
        if not location.given:
            yield from self._in_folder(location) or self._in_configurations(location)
        elif location.request.format or self.starts(location.head(location.given)):
            opener = partial(self._open_files, location.request, [*location.given])
            splits = partial(self._splits_within, location, [file.path for file in location.given])
            yield Reading(self.name, Evidence.DESCRIPTION, "its first bytes say so", opener, splits)

    def _shards_in(self, location: Location) -> list[str]:
        named = re.compile(rf"\.({self.endings})(-\d+(-of-\d+)?)?(\.gz)?$", re.IGNORECASE)
        names = [
            name for name in shard_lists.visible(location.files) if not name.startswith("cache-")
        ]
        found = [name for name in names if named.search(name)]
        if self.describes and not location.request.format:
            present = set(names)
            found = [n for n in found if named.sub(self.describes, n) not in present]
        bare = [name for name in names if _NO_ENDING.fullmatch(name) and not named.search(name)]
        if bare and self.starts(
            location.head(location.storage.files(map(location.join, bare[:8])))
        ):
            found += bare
        return shard_lists.visible(found)

    def _in_folder(self, location: Location) -> list[Reading]:
        if not (names := self._shards_in(location)):
            return []
        split = location.request.split
        splits_in = partial(self._splits_in, location)
        chosen = names if split is None else shard_lists.of_split(names, split, location.where)
        if not chosen and location.of_split:
            return []
        is_series = any(map(_IN_A_SERIES.search, chosen))
        return [
            Reading(
                self.name,
                Evidence.SERIES if is_series else Evidence.ARCHIVE if chosen else Evidence.TABLE,
                f"it holds {summarise(chosen or names, 2)}",
                partial(self._open_named, location, names),
                lambda: location.split_folders or split_columns.splits_of_files(names, splits_in),
            )
        ]

    def _in_configurations(self, location: Location) -> list[Reading]:
        """Looks into a Hugging Face repository, which has a folder for each configuration."""
        if (
            location.of_split
            or location.split_folders
            or len(location.folders) > _MOST_CONFIGURATIONS
        ):
            return []
        if location.has_many_images and not (
            location.request.format or location.request.names_columns
        ):
            return []
        found = {}
        for inner in map(location.below, location.folders):
            if readings := self._in_folder(inner.of_split or inner) or self._in_folder(inner):
                found[inner.name] = readings[0]
        if len(found) < 2 or "data" in found:
            return [found["data"]] if "data" in found else [*found.values()]
        reason = f"it has shards in {summarise(found)}"
        message = f"{location.where} has shards in {summarise(found)}; open one of those folders"
        evidence = max(reading.evidence for reading in found.values())
        return [Reading(self.name, evidence, reason, partial(refuse, message))]

    def _splits_within(self, location: Location, paths: list[str]) -> list[str]:
        if not paths or (shard_lists.split_of(paths[0]) and not self.splits_of_rows):
            return []
        with suppress(IngestError):  # opening will say why
            request = location.request
            files = location.storage.files(paths)
            if self.splits_of_rows:
                return split_columns.shown(self.splits_of_rows(request, files))
            found = split_fields.splits_of_records(request, paths[0], self._opener(files))
            return split_columns.shown(found)
        return []

    def _opener(self, files: list[File]) -> split_fields.Open:
        return lambda request: self.open(request, files)

    def _splits_in(self, location: Location, names: list[str]) -> list[str]:
        return self._splits_within(location, [*map(location.join, names)])

    def _open_named(self, location: Location, names: list[str]) -> Catalog:
        request, chosen = split_columns.chosen_files(
            location.request, names, location.where, partial(self._splits_in, location)
        )
        storage = request.storage
        paths = [*map(location.join, chosen)]
        shard_lists.check_complete(request, paths)
        return self._open_files(request, storage.files(paths))

    def _open_files(self, request: Request, files: list[File]) -> Catalog:
        where = request.storage.uri(files[0].path)
        if self.splits_of_rows:
            catalog = self.open(request, files)
        else:
            catalog = split_fields.open_split(request, where, self._opener(files))
        if not len(catalog):
            raise SourceError(f"{where} holds no samples")
        return catalog
