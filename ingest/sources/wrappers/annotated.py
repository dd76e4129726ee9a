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
from actors.kinds.schema import Schema, object_kinds
from actors.operations import Draw
from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.labels import annotations
from ingest.sources.labels.classes import ids_among, renumbering
from ingest.sources.request import Request
from ingest.sources.wrappers.selection import Selection

_MOST_LOST_SHARE = 0.1
_log = logging.getLogger("ingest")


class Annotated(Selection):
    def __init__(self, images: Catalog, table: pa.Table, where: str, request: Request) -> None:
        """Adds the objects in `table`, which is that of `Annotations`, to these images."""
        super().__init__(images, np.arange(len(images)))
        about, classes = annotations.about(table), request.classes
        self.classes = classes or about["classes"]
        ids = about["category_ids"]
        if classes and about["classes"]:
            used = np.unique(annotations.flat(table[BOX_LABELS], np.int32)[0])
            renumbering([about["classes"][label] for label in used], classes)  # only these must fit
            renumbered = ids_among(about["classes"], classes)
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
        self._check_flaws(where, about["unmasked"], request.allow_incomplete)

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

    def listed_sizes(self) -> np.ndarray | None:
        return np.column_stack(self._table[annotations.SIZES].flatten()[:2])

    def identify(self) -> Iterable[bytes | memoryview]:
        """Identifies the images alone, so that a run may resume on mended annotations."""
        return self._parent.identify()

    def version(self) -> str:
        digest = xxhash.xxh3_128(self._parent.version().encode())
        for column in self._table.columns:
            for buffer in filter(None, (b for chunk in column.chunks for b in chunk.buffers())):
                digest.update(buffer)
        return digest.hexdigest()

    def _check_flaws(self, where: str, unmasked: int, allow_incomplete: bool) -> None:
        """Refuses many boxes that enclose no pixel, which show a misreading.

        Published datasets have a few.
        """
        corners, counts = annotations.flat(self._table[BOXES], np.float32)
        heights, widths, is_relative = (
            c.to_numpy() for c in self._table[annotations.SIZES].flatten()
        )
        sizes = np.where(is_relative, 1, [widths, heights]).T
        limits = np.where(sizes > 0, sizes, np.inf).astype(np.float32).repeat(counts, 0)
        for flaw, found in annotations.box_flaws(corners.reshape(-1, 4), limits).items():
            if found.any():
                first = self.name(int(np.searchsorted(counts.cumsum(), found.argmax(), "right")))
                message = f"{where}: {found.sum()} boxes {flaw}; one is in {first}"
                is_loss = "left out" in flaw and found.mean() > _MOST_LOST_SHARE
                if is_loss and not allow_incomplete:
                    raise SourceError(
                        f"{message}. That is {found.mean():.0%} of all, so their numbers may mean "
                        "something else. Mend them, or pass allow_incomplete=True"
                    )
                _log.warning("%s", message)
        if unmasked and not allow_incomplete:
            raise SourceError(
                f"{where}: {unmasked} objects have no mask. Leave masks=True out, or pass "
                "allow_incomplete=True to give them empty ones"
            )


def _beside(table: pa.Table, more: pa.Table) -> pa.Table:
    return pa.table(table.columns + more.columns, table.column_names + more.column_names)


@dataclass(frozen=True)
class _Passing:
    read: Reader
    names: tuple[str, ...]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        return _beside(self.read(ticket.drop_columns([*self.names])), ticket.select(self.names))
