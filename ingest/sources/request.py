"""What `open` was asked for, checked, and what it may use to answer."""

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.split_names import summarise
from ingest.storage import File, Storage, reading
from ingest.storage.cache import Cache, key_of

# Below this, starting Ray takes longer than the work.
_LARGE_BYTES = 2 << 30
_MOST_FIELDS = 256
SHARD = "__shard"
OnUnpaired = Callable[[str, str], bool]
"""Takes a file without its partner and what it lacks, and says whether to leave it out."""


class ParallelMap(Protocol):
    def __call__(
        self,
        function: Callable[[Any], pa.Table],
        items: Sequence[Any],
        *,
        title: str,
        large: bool,
        decodes: bool = False,
        name: Callable[[Any], str] = ...,
        killed: Callable[[Any, dict[str, str]], pa.Table] | None = None,
    ) -> list[pa.Table]:
        """Returns the results in order: from workers if the work is large, else from threads.

        If it `decodes`, a core takes one item at a time, since more would only take memory.
        """


@dataclass(frozen=True)
class IndexCache:
    """Makes listings and indexes in parallel, and once for all processes of a node."""

    parallel_map: ParallelMap
    cache: Cache

    def remembered(self, key: str, make: Callable[[], pa.Table]) -> pa.Table:
        """Makes a table once, and keeps it. `key` must change whenever the result would."""
        with self.cache.alone(key):
            if (table := self._get(key)) is None:
                self._put(key, table := make())
            return table

    def shared(self, key: str, make: Callable[[], pa.Table]) -> pa.Table:
        """Makes a table that cannot be checked later, so only processes that waited reuse it."""
        asked = time.time()
        with self.cache.alone(key):
            table = self._get(key)
            if table is None or not asked < float(table.schema.metadata[b"made"]) < time.time():
                table = make()
                if time.time() - asked > 1:
                    stamps = {**(table.schema.metadata or {}), b"made": str(time.time())}
                    self._put(key, table.replace_schema_metadata(stamps))
            return table

    def index(
        self,
        storage: Storage,
        files: Sequence[File],
        scan: Callable[[Storage, File], pa.Table],
        *settings: object,
        light: bool = False,
    ) -> pa.Table:
        """Returns every shard's table end to end, with the shard's number in the column `SHARD`.

        A `light` scan reads little of each file.
        """

        def scan_one(file: File) -> pa.Table:
            with reading(storage.uri(file.path)):
                return scan(storage, file)

        def make() -> pa.Table:
            large = len(files) > 1 and sum(file.size for file in files) > _LARGE_BYTES
            tables = self.parallel_map(scan_one, files, title="indexing", large=large and not light)
            most = _MOST_FIELDS + tables[0].num_columns if tables else 0
            if len({name for table in tables for name in table.column_names}) > most:
                raise SourceError(
                    f"{storage.uri(files[0].path)} lacks more than the limit of {_MOST_FIELDS} "
                    "kinds of field that other shards have"
                )
            numbered = (
                table.append_column(SHARD, pa.repeat(pa.scalar(number, pa.int32()), len(table)))
                for number, table in enumerate(tables)
            )
            return pa.concat_tables(numbered, promote_options="permissive").combine_chunks()

        return self.remembered(key_of(settings, version_of(storage, files)), make)

    def _get(self, key: str) -> pa.Table | None:
        stored = self.cache.get(key)
        return None if stored is None else pa.ipc.open_stream(stored).read_all()

    def _put(self, key: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self.cache.put(key, memoryview(sink.getvalue()).cast("B"))


def version_of(storage: Storage, files: Iterable[File]) -> str:
    """Returns a digest that changes whenever one of some files does.

    Args:
        storage: Where the files lie.
        files: What `storage.files` returned.
    """
    digest = hashlib.sha256(storage.origin.encode())
    for file in files:
        digest.update(ascii(tuple(file)).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class SourceSettings:
    """What a source keeps of its request."""

    index_cache: IndexCache
    shuffle_memory: int
    lanes: int | None
    spills: bool = True
    """Whether most of `shuffle_memory` lies in temporary files."""


@dataclass(frozen=True)
class Request:
    storage: Storage
    setup: SourceSettings
    split: str | None
    classes: list[str] | None
    columns: tuple[str, ...]
    image: str | None
    label: tuple[str, ...] | None
    """The columns of the label. It is empty for no label, and None leaves it to the format."""
    encoding: str | None
    format: str | None = None
    media: str | None = None
    """Either "images" or "videos", if the user has said or a look has shown which."""
    label_maps: str | None = None
    root: str | None = None
    """The folder from which a manifest's paths start."""
    tags: str | None = None
    caption: str | bool | None = None
    """The column or the ending of the captions, or whether there must be any."""
    local: str | None = None
    """A folder that Mosaic Streaming may have filled."""
    masks: bool = False
    keypoints: bool = False
    box_format: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that belong to one format."""
    on_unpaired: OnUnpaired | None = None
    allow_incomplete: bool = False
    """Whether files and rows that cannot be used may be left out."""

    @property
    def index_cache(self) -> IndexCache:
        return self.setup.index_cache

    @property
    def names_columns(self) -> bool:
        return bool(self.columns or self.image or self.label)

    def require_no_columns(self, data: str) -> None:
        """Refuses the arguments that name columns. `data` says in the plural what has none."""
        if self.names_columns:
            raise ConfigError(f"{data} have no columns, so image=, label= and columns= do not fit")

    def leave_out(
        self, where: str, reason: str, names: Sequence[str], lack: str = "", remedy: str = ""
    ) -> dict[str, int]:
        """Counts files or rows for `Catalog.ignored`, if the user lets them be left out.

        `reason` says what they are, in the plural. With `lack`, which says what each of them
        lacks, `exclude=` may name them too. `remedy` is another way out, and ends in "or ".
        """
        if not self.allow_incomplete:
            excuse = self.on_unpaired if lack else None
            if refused := [name for name in names if not (excuse and excuse(name, lack))]:
                raise SourceError(
                    f"{where} has {reason}: {summarise(refused, 3)}. Mend that, or {remedy}"
                    "pass allow_incomplete=True to leave them out"
                )
        return {reason: len(names)} if names else {}
