"""Another catalog's images, with their objects. Workers get only those of their tickets."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from actors import kinds
from actors.kinds.objects import BOX_LABELS, BOXES, KEYPOINTS
from actors.operations import Draw
from actors.schema import Schema, object_kinds
from ingest.errors import ConfigError
from ingest.sources import annotations
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.labels import renumbering
from ingest.sources.wrappers.selection import Selection

_log = logging.getLogger("ingest")


class Annotated(Selection):
    def __init__(
        self, images: Catalog, table: pa.Table, where: str, classes: list[str] | None
    ) -> None:
        """`table` is that of `Annotations`, and `classes` the order that the user wants."""
        super().__init__(images, np.arange(len(images)))
        about = annotations.about(table)
        self.classes, ids = classes or about["classes"], about["category_ids"]
        if classes and about["classes"]:
            renumbered = renumbering(about["classes"], classes)
            table = annotations.relabelled(table, renumbered)
            own = dict(zip(renumbered.tolist(), ids or (), strict=False))
            ids = ids and [own.get(label, -1) for label in range(len(classes))]
        elif classes:
            most = annotations.flat(table[BOX_LABELS], np.int32)[0].max(initial=0)
            if most >= len(classes):
                raise ConfigError(f"{where} has the class {most}, but classes= has {len(classes)}")
        self._kinds = {
            BOXES: kinds.Boxes(ids and tuple(ids)),
            KEYPOINTS: kinds.Keypoints(about["mirrored"] and tuple(about["mirrored"])),
        }
        taken = [name for name in table.column_names if name in images.schema]
        self._table = table.drop_columns(taken).replace_schema_metadata().combine_chunks()
        self._warn_of_flaws(where, about["unmasked"])

    @cached_property
    def schema(self) -> Schema:
        stated = {**self._parent.schema, **object_kinds(self._table.column_names), **self._kinds}
        return Schema.usual(self.read([]), **stated)

    @property
    def is_staged(self) -> bool:
        return self._parent.is_staged

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        return _beside(self._parent.locate(ids, load), self._table.take(ids))

    def reader(self) -> Reader:
        return _Passing(self._parent.reader(), tuple(self._table.column_names))

    def reader_for(self, draw: Draw) -> Reader:
        return self.reader()

    def identify(self) -> Iterable[bytes | memoryview]:
        """As the images alone: a run may resume on mended annotations, or with their masks."""
        return self._parent.identify()

    def version(self) -> str:
        digest = xxhash.xxh3_128(self._parent.version().encode())
        for column in self._table.columns:
            for buffer in filter(None, (b for chunk in column.chunks for b in chunk.buffers())):
                digest.update(buffer)
        return digest.hexdigest()

    def _warn_of_flaws(self, where: str, unmasked: int) -> None:
        corners, counts = annotations.flat(self._table[BOXES], np.float32)
        heights, widths, is_relative = (
            c.to_numpy() for c in self._table[annotations.SIZES].flatten()
        )
        sizes = np.where(is_relative, 1, [widths, heights]).T
        limits = np.where(sizes > 0, sizes, np.inf).astype(np.float32).repeat(counts, 0)
        for flaw, found in annotations.box_flaws(corners.reshape(-1, 4), limits).items():
            if found.any():
                first = self.name(int(np.searchsorted(counts.cumsum(), found.argmax(), "right")))
                _log.warning("%s: %d boxes %s; one is in %s", where, found.sum(), flaw, first)
        if unmasked:
            _log.warning("%s: %d objects have no mask, and get an empty one", where, unmasked)


def _beside(table: pa.Table, more: pa.Table) -> pa.Table:
    return pa.table(table.columns + more.columns, table.column_names + more.column_names)


@dataclass(frozen=True)
class _Passing:
    read: Reader
    names: tuple[str, ...]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        return _beside(self.read(ticket.drop_columns([*self.names])), ticket.select(self.names))
