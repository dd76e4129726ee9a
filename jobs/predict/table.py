"""The file of predictions."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

import ingest
from ingest.tools import Output
from jobs.predict.progress import LIKELY

# A spreadsheet computes a cell that starts like this, even in quotes. A number is harmless.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")
_DECIMALS = 6
_COLUMNS = pa.schema({"name": pa.string(), "class": pa.string(), "score": pa.float64()})


@dataclass(frozen=True)
class TableFile:
    folder: Output
    name: str

    @classmethod
    def at(cls, place: Output) -> "TableFile":
        folder, name = posixpath.split(place.folder)
        if not name.lower().endswith((".csv", ".parquet")):
            raise ingest.ConfigError(f"the output must end in .csv or .parquet, not {place}")
        if place.filesystem.get_file_info(place.folder).type == pa.fs.FileType.Directory:
            raise ingest.ConfigError(f"the output {place} is a folder; name a file")
        return cls(replace(place, folder=folder), name)

    def __str__(self) -> str:
        return str(self.folder.below(self.name))

    @property
    def scratch(self) -> Output:
        return self.folder.below(f".{self.name}.progress")

    @property
    def _is_csv(self) -> bool:
        return self.name.lower().endswith(".csv")

    def require_replaceable(self, source: ingest.Source) -> None:
        """Refuses to replace a table of the user's.

        A table without a receipt counts as ours if it has our columns, names and encoding.
        """
        with suppress(ingest.SourceError, pa.ArrowException, OSError):
            content = self.folder.read(self.name)
            if self._is_csv:
                types = csv.ConvertOptions(column_types=_COLUMNS, strings_can_be_null=True)
                lines = csv.ParseOptions(newlines_in_values=True)
                table = csv.read_csv(pa.BufferReader(content), None, lines, types)
            else:
                table = parquet.read_table(pa.BufferReader(content))
            is_alike = table.schema == _COLUMNS and self._encoded(table) == content
            if is_alike and table["name"].combine_chunks() == self._names(source):
                self.folder.adopt(self.name)
        self.folder.require_replaceable(self.name)

    def write(self, source: ingest.Source, classes: list[str], rows: np.ndarray) -> None:
        is_bad = rows["class"] < 0

        def scores(values: np.ndarray) -> pa.Array:
            return pa.array(values.astype(float).round(_DECIMALS), mask=is_bad)

        tags = rows["tags"] if "tags" in (rows.dtype.names or ()) else None
        if tags is None:
            answers = pa.array(map(self._cell, classes)).take(pa.array(rows["class"], mask=is_bad))
        else:
            lists = ("|".join(classes[tag] for tag in np.flatnonzero(row)) for row in tags > LIKELY)
            answers = pa.array([*map(self._cell, lists)], pa.string(), is_bad)
        columns = [self._names(source), answers, scores(rows["score"])]
        table = pa.table(columns, schema=_COLUMNS)
        for name, values in () if tags is None else zip(classes, tags.T, strict=True):
            table = table.append_column(_as_unicode(f"score:{name}"), scores(values))
        self.folder.publish(self.name, self._encoded(table))

    def _cell(self, text: str) -> str:
        return _as_text(text) if self._is_csv else _as_unicode(text)

    def _names(self, source: ingest.Source) -> pa.Array:
        return pa.array(map(self._cell, map(source.name, range(len(source)))), pa.string())

    def _encoded(self, table: pa.Table) -> bytes:
        sink = pa.BufferOutputStream()
        if self._is_csv:
            quoting = "none" if table.schema == _COLUMNS else "needed"  # a tag may hold a comma
            csv.write_csv(table, sink, csv.WriteOptions(quoting_header=quoting))
        else:
            parquet.write_table(table, sink, write_page_checksum=True)
        return bytes(sink.getvalue())


def _as_unicode(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _as_text(text: str) -> str:
    return ("'" if _FORMULA.match(text) else "") + _as_unicode(text)
